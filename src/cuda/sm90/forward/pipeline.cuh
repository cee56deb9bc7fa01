// What a scheduler, a producer and their consumers share in the forward pass.
//
// Tasks come one at a time, each with its queries. Keys and values come through one ring, in the order of their use,
// with the keys a stage ahead: K0 K1 V0 K2 V1 V2. When a task is chained to the one before, that lead carries over:
// K2 V1 K0' V2 K1' V0'.
#pragma once

#include "cuda/common/chunk_mask.cuh"
#include "cuda/common/edge_mask.cuh"
#include "cuda/sm90/common/barriers.cuh"
#include "cuda/sm90/common/plan.hpp"

namespace blocksieve::sm90 {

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

// Where a stage's keys and values lie, along the tensors' token axis.
template <int kChunks>
struct StageSource {
  int starts[kChunks];
  int end;  // of what may be read
  int kv_head;
  int slab;
};

// How far the scheduler has come.
struct SchedulerState {
  int source;
  int job;
  int jobs;
  // Of the job.
  int chunks_left;
  ChunkRules::Head head;
};

// What is needed to hide single keys of a stage.
template <int kChunks>
struct StageMask {
  static constexpr uint32_t kOnEdge = 1U << kChunks;
  // The first chunk is pooled, and so all are; or only the last is.
  static constexpr uint32_t kAllPooled = 2 * kOnEdge;
  static constexpr uint32_t kLastPooled = 4 * kOnEdge;

  uint32_t flags;  // those, and a bit for each chunk mask that applies. What is not among them is stale.
  gpu::Columns chunks[kChunks];
  gpu::ChunkMask chunk_masks[kChunks];
};

// As the scheduler tells it to the producer. A StageMask follows for each stage.
struct ScheduledTask {
  Task task;  // but for `chained`
  KeyRange range;
  gpu::Run keys;  // all of the sequence
};

inline constexpr int kScheduledStages = 12;

// Where the matrices of a pipeline lie.
//
// Every slot of the ring is followed, at its own distance between panels, by a panel of ones. So the product of the
// weights and the values also gives the weights' sum, in its last columns. Two panels of ones serve all slots:
//
//   panel      0  1  2  3  4  5  6  7  8  9  10 11 12 13
//   dim 128    a  a  1  b  Q  c  Q  d  b  c  d  e  e  1       slots a to e; Q is the queries
//   dim 64     a  f  1  b  Q  c  .  d  g  h  i  e  j  1
template <typename Config>
class alignas(8 * kPanelRowBytes) SmemTiles {
 public:
  static constexpr int kSlots = 10 / Config::kPanels;
  static constexpr int kPanelBytes = Config::kRows * kPanelRowBytes;

  BLOCKSIEVE_DEVICE Matrix slot(int index) {
    constexpr uint64_t kFirstPanels = 0xCA981B7530;  // a hexadecimal digit for each slot
    const auto first = static_cast<int>(kFirstPanels >> 4 * index & 15);
    const int ones = first < kEarlyOnes ? kEarlyOnes : kLateOnes;
    return {&bytes_[first * kPanelBytes], (ones - first) * (kPanelBytes / Config::kPanels)};
  }

  // The queries come in here, and the output goes out.
  BLOCKSIEVE_DEVICE Matrix rows() { return {&bytes_[4 * kPanelBytes], 2 * kPanelBytes}; }

  // By all threads of the CTA.
  BLOCKSIEVE_DEVICE void fill_ones() {
    constexpr uint32_t kPair = gpu::kPairOfOnes<typename Config::Element>;
    for (int offset = static_cast<int>(threadIdx.x) * 16; offset < kPanelBytes; offset += kThreads * 16) {
      reinterpret_cast<uint4&>(bytes_[kEarlyOnes * kPanelBytes + offset]) = {kPair, kPair, kPair, kPair};
      reinterpret_cast<uint4&>(bytes_[kLateOnes * kPanelBytes + offset]) = {kPair, kPair, kPair, kPair};
    }
  }

 private:
  static constexpr int kEarlyOnes = 2;
  static constexpr int kLateOnes = 13;

  std::byte bytes_[(kLateOnes + 1) * kPanelBytes];
};

// The barriers of one pipeline, and the messages that they guard. forward.cu says who waits on which.
template <typename Config>
struct PipelineControl {
  SmemQueue<ScheduledTask, 1> scheduled_tasks;
  SmemQueue<StageMask<Config::kStageChunks>, kScheduledStages> scheduled_stages;

  StageBarriers slots[SmemTiles<Config>::kSlots];
  StageMask<Config::kStageChunks> masks[SmemTiles<Config>::kSlots];
  // Hands over a task and its queries. A warp releases it when it has read those and stored the task before, so that
  // two tasks are in use at a time.
  StageBarriers task;
  Task tasks[2];
  KeyRange ranges[2];  // of the tasks
  int first_failed;

  SchedulerState scheduler;  // only the scheduler's, who is short of registers
};

template <typename Config>
struct ForwardMemory {
  SmemTiles<Config> tiles[Config::kPipelines];
  PipelineControl<Config> control[Config::kPipelines];
  int finished;

  // By all threads.
  BLOCKSIEVE_DEVICE void init() {
    for (SmemTiles<Config>& own : tiles) own.fill_ones();
    if (threadIdx.x == 0) {
      for (PipelineControl<Config>& pipeline : control) {
        pipeline.scheduled_tasks.init();
        pipeline.scheduled_stages.init();
        for (StageBarriers& slot : pipeline.slots) slot.init(Config::kPipelineConsumers * kConsumerWarps);
        pipeline.task.init(Config::kPipelineConsumers * kConsumerWarps);
        pipeline.first_failed = kNoJob;
      }
      finished = 0;
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();
  }
};

template <typename Element, int kDim, int kRows>
struct ForwardConfig : Shape<Element, kDim, kRows> {
  // A stage is the chunks of keys, adjacent or not, that go through one product: as many keys as a tile has rows.
  static constexpr int kStageChunks = kRows / kChunk;
  static constexpr int kStageKeys = kRows;
  using SharedMemory = ForwardMemory<ForwardConfig>;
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
  [[nodiscard]] BLOCKSIEVE_DEVICE Matrix rows() const { return shared_.tiles[pipeline_].rows(); }
  [[nodiscard]] BLOCKSIEVE_DEVICE PipelineControl<Config>& control() const { return shared_.control[pipeline_]; }

  BLOCKSIEVE_DEVICE void wait_task() { control().task.wait_full(tasks_++ % 2); }
  [[nodiscard]] BLOCKSIEVE_DEVICE const Task& task() const { return control().tasks[(tasks_ - 1) % 2]; }
  [[nodiscard]] BLOCKSIEVE_DEVICE const KeyRange& range() const { return control().ranges[(tasks_ - 1) % 2]; }
  [[nodiscard]] BLOCKSIEVE_DEVICE const Task& previous_task() const { return control().tasks[tasks_ % 2]; }
  BLOCKSIEVE_DEVICE void release_task() const { control().task.release(); }

  BLOCKSIEVE_DEVICE int wait_slot() {
    const auto [slot, phase] = ring_.advance();
    control().slots[slot].wait_full(phase);
    return slot;
  }
  [[nodiscard]] BLOCKSIEVE_DEVICE Matrix matrix(int slot) const { return shared_.tiles[pipeline_].slot(slot); }
  [[nodiscard]] BLOCKSIEVE_DEVICE const StageMask<Config::kStageChunks>& mask(int slot) const {
    return control().masks[slot];
  }
  BLOCKSIEVE_DEVICE void release_slot(int slot) const { control().slots[slot].release(); }

 private:
  ForwardMemory<Config>& shared_;
  uint32_t consumer_;
  uint32_t pipeline_;
  int warp_;
  PipelineState<SmemTiles<Config>::kSlots> ring_;
  uint32_t tasks_ = 0;  // received so far
};

}  // namespace blocksieve::sm90
