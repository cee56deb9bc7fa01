// What a scheduler, a producer and their consumers share, in 16 bits and in 8. Each kernel's config.cuh adds the
// matrices.
#pragma once

#include "cuda/common/chunk_mask.cuh"
#include "cuda/common/edge_mask.cuh"
#include "cuda/sm90/common/barriers.cuh"
#include "cuda/sm90/forward/forward.hpp"

namespace blocksieve::sm90 {

template <typename Element, int kDim, int kRows>
struct ForwardShape : Shape<Element, kDim, kRows> {
  // A stage is the chunks of keys, adjacent or not, that go through one product: as many keys as a tile has rows.
  static constexpr int kStageChunks = kRows / kChunk;
  static constexpr int kStageKeys = kRows;
  static constexpr bool kDrops = false;
};

// Whether a wide head ends before a thread's element `i` of a row. Beside skipping padding, a branch on this keeps
// ptxas from starting on all elements at once, and spilling.
template <int kDim>
BLOCKSIEVE_DEVICE bool is_padding(const Arguments& args, int i) {
  return kDim > kWidestKernel && i % 16 == 0 && 2 * i >= args.out_rows.shape[3];
}

// A job, as the consumers get it.
struct Task {
  static constexpr int kEnd = -1;

  gpu::Run queries;
  int first_query;  // within the sequence
  int stages;       // kEnd: the pass is over
  int job;
  uint32_t warps;  // those that store their rows
  bool chained;    // its first keys come before the last values of the task before
};

// What is needed to hide single keys of a stage.
template <int kChunks>
struct StageMask {
  static constexpr uint32_t kOnEdge = 1U << kChunks;
  // The chunk has the pooled keys of a video's tail: see core/chunks.hpp. These two are neighbours, like the chunks.
  static constexpr uint32_t kFirstPooled = 2 * kOnEdge;
  static constexpr uint32_t kLastPooled = 4 * kOnEdge;

  uint32_t
      flags;  // those, above a bit for each chunk mask that applies. If it is 0, the rest is stale, but for dropout.
  gpu::Columns chunks[kChunks];
  gpu::ChunkMask chunk_masks[kChunks];
};

// As the scheduler tells it to the producer. Its stages follow in batches, of which only the last may be short.
struct ScheduledTask {
  Task task;  // but for `chained`
  KeyRange range;
  gpu::Run keys;  // all of the sequence
  int sequence;
};

template <typename Config>
struct StageBatch {
  StageMask<Config::kStageChunks> masks[Config::kBatchStages];
};

inline constexpr int kScheduledBatches = 2;

// How far the scheduler has come. It has too few registers for this, and its first lane tells the others through it.
struct SchedulerState {
  int source;
  int jobs;
  int job;  // kNoJob before a source's first
  // Of the job.
  int chunks;
  Walk walk;
  ChunkRules::Head head;
  int first_chunk;
  int keys;
};

// The barriers of one pipeline, and the messages that they guard. forward.cu says who waits on which.
template <typename Config>
struct PipelineControl {
  SmemQueue<ScheduledTask, 1> scheduled_tasks;
  SmemQueue<StageBatch<Config>, kScheduledBatches> scheduled_stages;

  StageBarriers slots[Config::Tiles::kSlots];
  StageMask<Config::kStageChunks> masks[Config::Tiles::kSlots];
  // Hands over a task and its queries. A warp releases it when it has read those and stored the task before, so that
  // two tasks are in use at a time.
  StageBarriers task;
  Task tasks[2];
  KeyRange ranges[2];   // of the tasks
  Dropout dropouts[2];  // likewise
  int first_failed;

  SchedulerState scheduler;
};

template <typename Config>
struct ForwardMemory {
  Config::Tiles tiles[Config::kPipelines];
  PipelineControl<Config> control[Config::kPipelines];
  int finished;

  // By all threads.
  BLOCKSIEVE_DEVICE void init() {
    constexpr uint32_t kGatheringThreads = Config::kIsVideo ? gpu::kWarp : 0;
    for (auto& own : tiles) own.fill_ones();
    if (threadIdx.x == 0) {
      for (PipelineControl<Config>& pipeline : control) {
        pipeline.scheduled_tasks.init(1, 1 + kGatheringThreads);
        pipeline.scheduled_stages.init(gpu::kWarp);
        for (StageBarriers& slot : pipeline.slots) slot.init(Config::kPipelineConsumers * kConsumerWarps);
        pipeline.task.init(Config::kPipelineConsumers * kConsumerWarps, kGatheringThreads);
        pipeline.first_failed = kNoJob;
      }
      finished = 0;
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();
  }
};

// The producer's end of a pipeline.
template <typename Config>
class ProducerState {
 public:
  using Mask = StageMask<Config::kStageChunks>;

  BLOCKSIEVE_DEVICE ProducerState(ForwardMemory<Config>& shared, int pipeline)
      : tiles_(shared.tiles[pipeline]), control_(shared.control[pipeline]) {}

  [[nodiscard]] BLOCKSIEVE_DEVICE Config::Tiles& tiles() const { return tiles_; }

  // The scheduler's next task. It may be read until it is published.
  BLOCKSIEVE_DEVICE const ScheduledTask& wait_task() { return control_.scheduled_tasks.wait_full(task_state_); }

  // Waits until the consumers have released the task before, and gives which of the two places this one gets.
  BLOCKSIEVE_DEVICE uint32_t acquire_task() {
    control_.task.wait_empty(task_state_.phase);
    return task_state_.phase;
  }

  BLOCKSIEVE_DEVICE void set_dropout(const Dropout& dropout) { control_.dropouts[task_state_.phase] = dropout; }

  // Hands the task to the consumers, and loads Q unless the gatherer does.
  BLOCKSIEVE_DEVICE void publish(const Task& task, const KeyRange& range, const CUtensorMap& q) {
    control_.tasks[task_state_.phase] = task;
    control_.ranges[task_state_.phase] = range;
    const bool loads = task.stages > 0 && !Config::kIsVideo;
    uint64_t* const full = control_.task.expect_bytes(loads ? kBoxBytes : 0);
    if (loads) tiles_.rows().template start_loading_rows<Config::kPanels>(q, task.queries, full);
    control_.scheduled_tasks.pop(task_state_);
  }

  // Calls `load(mask, slot)` for each of the task's stages, with a slot that is empty and has been given the mask.
  template <typename Load>
  BLOCKSIEVE_DEVICE void for_each_stage(int stages, const Load& load) {
#pragma unroll 1
    for (int left = stages; left > 0; left -= Config::kBatchStages) {
      const StageBatch<Config>& batch = control_.scheduled_stages.wait_full(batch_state_);
#pragma unroll 1
      for (int stage = 0; stage < std::min(left, int{Config::kBatchStages}); ++stage) {
        const Mask& mask = batch.masks[stage];
        const uint32_t flags = mask.flags;
        const int slot = acquire_slot();
        control_.masks[slot].flags = flags;
        if (flags != 0 || Config::kDrops) control_.masks[slot] = mask;
        load(mask, slot);
      }
      control_.scheduled_stages.pop(batch_state_);
    }
  }

  // Into the next slots, each of which takes as many of its rows as a stage has keys. Zeros follow its rows and
  // columns.
  BLOCKSIEVE_DEVICE void load_slope(const CUtensorMap& slope, const gpu::Run& keys) {
#pragma unroll 1
    for (int row = 0; row < Config::kDim; row += Config::kStageKeys) {
      const int slot = acquire_slot();
      tiles_.slot(slot).template start_loading_rows<Config::kPanels>(
          slope, {keys.slab, keys.head, row, 0},
          expect_bytes(slot, Config::kPanels * Config::kStageKeys * kPanelRowBytes));
    }
  }

  BLOCKSIEVE_DEVICE int acquire_slot() {
    const auto [slot, phase] = ring_.advance();
    control_.slots[slot].wait_empty(phase);
    return slot;
  }
  BLOCKSIEVE_DEVICE uint64_t* expect_bytes(int slot, uint32_t bytes) {
    return control_.slots[slot].expect_bytes(bytes);
  }

 private:
  static constexpr uint32_t kBoxBytes = Config::kPanels * Config::kRows * kPanelRowBytes;

  Config::Tiles& tiles_;
  PipelineControl<Config>& control_;
  PipelineState<1> task_state_;
  PipelineState<kScheduledBatches> batch_state_;
  PipelineState<Config::Tiles::kSlots> ring_;
};

// A consumer warp's end of a pipeline.
template <typename Config>
class ConsumerState {
 public:
  // `warp` counts over both consumers.
  BLOCKSIEVE_DEVICE ConsumerState(ForwardMemory<Config>& shared, uint32_t warp)
      : shared_(shared),
        consumer_(warp / kConsumerWarps),
        pipeline_(Config::kPipelines == 1 ? 0 : consumer_),
        warp_(static_cast<int>(warp % (Config::kPipelineConsumers * kConsumerWarps))) {}

  [[nodiscard]] BLOCKSIEVE_DEVICE int consumer() const { return static_cast<int>(consumer_); }
  // The shuffle keeps ptxas from holding the addresses that follow from this in registers, across the main loop.
  [[nodiscard]] BLOCKSIEVE_DEVICE int warp_in_tile() const { return gpu::uniform(warp_); }
  [[nodiscard]] BLOCKSIEVE_DEVICE Config::Tiles& tiles() const { return shared_.tiles[pipeline_]; }
  [[nodiscard]] BLOCKSIEVE_DEVICE PipelineControl<Config>& control() const { return shared_.control[pipeline_]; }

  BLOCKSIEVE_DEVICE void wait_task() { control().task.wait_full(tasks_++ % 2); }
  [[nodiscard]] BLOCKSIEVE_DEVICE bool has_previous_task() const { return tasks_ > 1; }
  [[nodiscard]] BLOCKSIEVE_DEVICE uint32_t task_place() const { return (tasks_ - 1) % 2; }
  [[nodiscard]] BLOCKSIEVE_DEVICE const Task& task() const { return control().tasks[task_place()]; }
  [[nodiscard]] BLOCKSIEVE_DEVICE const Task& previous_task() const { return control().tasks[tasks_ % 2]; }
  BLOCKSIEVE_DEVICE void release_task() const { control().task.release(); }

  BLOCKSIEVE_DEVICE int wait_slot() {
    const auto [slot, phase] = ring_.advance();
    control().slots[slot].wait_full(phase);
    return slot;
  }
  [[nodiscard]] BLOCKSIEVE_DEVICE const StageMask<Config::kStageChunks>& mask(int slot) const {
    return control().masks[slot];
  }
  BLOCKSIEVE_DEVICE void release_slot(int slot) const { control().slots[slot].release(); }

  // Of the warp's first row, within the sequence.
  [[nodiscard]] BLOCKSIEVE_DEVICE int first_query() const {
    return task().first_query + warp_in_tile() * gpu::kWarpRows;
  }

  // Gives -inf to the scores that the task's range rules out.
  BLOCKSIEVE_DEVICE void mask_edges(gpu::Accumulator<Config::kStageKeys>& scores,
                                    const StageMask<Config::kStageChunks>& stage) const {
    const int first_row = first_query();
    const KeyRange range = control().ranges[task_place()];
    gpu::mask_edge<kChunk>(scores, range, first_row, stage.chunks[0], -INFINITY);
    if constexpr (Config::kStageChunks > 1) {
      gpu::mask_edge<kChunk, kChunk>(scores, range, first_row, stage.chunks[1], -INFINITY);
    }
  }

 private:
  ForwardMemory<Config>& shared_;
  uint32_t consumer_;
  uint32_t pipeline_;
  int warp_;
  PipelineState<Config::Tiles::kSlots> ring_;
  uint32_t tasks_ = 0;  // received so far
};

}  // namespace blocksieve::sm90
