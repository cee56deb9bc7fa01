// The warp that finds a pipeline's work, in 16 bits and in 8: it draws jobs and lists their stages, a batch or two
// ahead of the producer, because setting up a tile takes longer than the ring of keys and values lasts.
//
// The first lane draws a job and sets it up. Then all lanes list its chunks, a lane for each.
#pragma once

#include "cuda/runtime/kernel.cuh"
#include "cuda/sm90/forward/chunk_list.cuh"
#include "cuda/sm90/forward/forward.hpp"
#include "cuda/sm90/forward/pipeline.cuh"

namespace blocksieve::sm90 {

template <typename Config>
class TileScheduler {
 public:
  BLOCKSIEVE_DEVICE TileScheduler(const Arguments& arguments, ForwardMemory<Config>& shared, int pipeline)
      : args_(arguments), control_(shared.control[pipeline]), pipeline_(pipeline) {}

  BLOCKSIEVE_DEVICE void run() {
    gpu::wait_for_earlier_kernels();
    SchedulerState& at = control_.scheduler;
    if (gpu::lane_index() == 0) {
      at.jobs = is_implicit() ? args_.plan.implicit_jobs : args_.plan.queue->jobs;
      at.source = kQueue;
      at.job = kNoJob;
    }
#pragma unroll 1
    for (;;) {
      // The barriers order the first lane's writes between the others' reads.
      __syncwarp();
      if (gpu::lane_index() == 0) advance();
      __syncwarp();
      const int chunks = gpu::uniform(at.chunks);
      if (chunks == kNoMoreJobs) return;
      if (chunks > 0) list_stages(chunks);
    }
  }

 private:
  // Where jobs come from: for the fast pass, and for the careful one.
  enum Source : uint8_t { kQueue, kFailures };

  using Mask = StageMask<Config::kStageChunks>;
  static constexpr int kStageChunks = Config::kStageChunks;
  static constexpr int kBatchChunks = Config::kBatchStages * kStageChunks;
  static_assert(kStageChunks <= 2 && kBatchChunks <= gpu::kWarp);
  static constexpr int kLastSource = Config::kHasCarefulPass ? kFailures : kQueue;
  static constexpr int kNoMoreJobs = -1;
  static constexpr uint32_t kAllWarps = ~0U;

  [[nodiscard]] BLOCKSIEVE_DEVICE bool is_implicit() const { return !Config::kIsVideo && args_.plan.is_implicit(); }

  // Goes on to the next job of the source, or else to the next source. Leaves how many chunks are to be listed.
  BLOCKSIEVE_DEVICE void advance() {
    SchedulerState& at = control_.scheduler;
    const int source = Config::kHasCarefulPass ? at.source : kQueue;
    const int job = at.job == kNoJob ? first_job(source) : next_job(source, at.job);
    at.chunks = 0;
    if (job != kNoJob && job < at.jobs) {
      at.job = job;
      push_task(source, job);
      return;
    }
    end_pass();
    if (source == kLastSource) at.chunks = kNoMoreJobs;
    at.source = source + 1;
    at.job = kNoJob;
  }

  BLOCKSIEVE_DEVICE int first_job(int source) {
    if (source == kQueue) return static_cast<int>(pipeline_ * gridDim.x + blockIdx.x);
    // Consumers release the end of the pass after they have listed their last failure. Parity tells that release from
    // earlier ones only once the producer has published the end.
    control_.scheduled_tasks.wait_empty(task_state_);
    control_.task.wait_empty(task_state_.phase);
    return control_.first_failed;
  }

  BLOCKSIEVE_DEVICE int next_job(int source, int job) {
    if (source == kFailures) return __ldcg(&args_.plan.failures[job].next_job);
    return is_implicit() ? job + args_.plan.workers : atomicAdd(&args_.plan.queue->next, 1);
  }

  // Tells the producer of the job, and sets up its walk.
  BLOCKSIEVE_DEVICE void push_task(int source, int job_index) {
    const Job job = is_implicit() ? args_.plan.implicit_job(job_index) : args_.plan.jobs[job_index];
    if (Config::kHasCarefulPass && source == kQueue) args_.plan.failures[job_index] = {0, kNoJob};
    const uint32_t warps = source == kFailures ? __ldcg(&args_.plan.failures[job_index].warps) : kAllWarps;
    // Each part is stored as soon as it is known, to spare registers.
    auto& [task, range, all_keys, sequence] = control_.scheduled_tasks.wait_empty(task_state_);
    SchedulerState& at = control_.scheduler;
    task.job = job_index;
    task.warps = warps;
    const gpu::Sweep& sweep = args_.plan.sweep;
    const Tiling::Tile tile = sweep.tiling.tile(job.tile);
    const int skipped = job.part() == Part::kSecondHalf ? kConsumerRows : 0;
    const int rows = job.part() == Part::kFirstHalf ? std::min(tile.rows, int{kConsumerRows}) : tile.rows - skipped;
    if (rows <= 0) return;
    // The plan's count decides, whatever the walk finds: a caller's race on the mask must not hang the GPU.
    at.chunks = job.chunks();
    sequence = tile.batch;
    task.first_query = tile.first + skipped;
    if constexpr (Config::kIsVideo) {
      // Only the mask hides whole chunks, and its short rows would wait for a Route.
      const Interval chunks{0, sweep.rules.kv_tokens / kChunk};
      const gpu::Run keys{tile.batch, tile.head / sweep.group, 0, sweep.rules.kv_tokens};
      task.stages = ceil_div(at.chunks, kStageChunks);
      task.queries = {tile.batch, tile.head, tile.first + skipped, rows};
      all_keys = keys;
      at.keys = keys.count;
      at.head = args_.chunks.head(keys.slab, keys.head);
      at.walk = Walk({.reached = chunks, .gap = {}, .whole = chunks, .frayed = {}}, sweep.rules.mask, tile.batch,
                     tile.head, tile.first);
      at.first_chunk = args_.staggered ? staggered_chunk(tile.first, at.walk) : 0;
      control_.scheduled_tasks.push(task_state_);
      return;
    }
    // A half walks as its whole tile would, so that the result does not depend on the plan.
    volatile int& last_query = at.first_chunk;  // there is no register for it
    last_query = tile.first + tile.rows - 1;
    gpu::Route<Side::kQueries> route(sweep, tile);

    const gpu::Run keys = route.columns(0, kUnbounded);
    task.queries = route.rows(tile.first + skipped, rows);
    range = route.range();
    all_keys = keys;
    at.keys = keys.count;
    at.walk = route.walk();
    at.head = args_.chunks.head(keys.slab, keys.head);
    // The other kernels take every stage's own maximum, so they start at the beginning.
    at.first_chunk = Config::kHasCarefulPass ? first_chunk(last_query, range, at.walk) : 0;
    if (is_implicit()) at.chunks = at.walk.count_unmasked();
    if (at.keys == 0) at.chunks = 0;
    task.stages = ceil_div(at.chunks, kStageChunks);
    control_.scheduled_tasks.push(task_state_);
  }

  BLOCKSIEVE_DEVICE void list_stages(int chunks) {
    WarpChunkList<Config::kIsVideo> list(control_.scheduler.walk, gpu::uniform(control_.scheduler.first_chunk));
#pragma unroll 1
    for (int left = chunks; left > 0; left -= kBatchChunks) push_batch(list.next(std::min(left, int{kBatchChunks})));
  }

  // Each lane writes its chunk's part of a stage's mask. A spare place has the walk's end, and the range hides it, or
  // in a video its chunk mask.
  BLOCKSIEVE_DEVICE void push_batch(int chunk) {
    const SchedulerState& task = control_.scheduler;
    const int place = gpu::lane_index() % kStageChunks;
    const int first = chunk < task.walk.end() ? chunk * kChunk : task.keys;
    const int padding = Config::kPadsInFront ? std::max(first + kChunk - task.keys, 0) : 0;
    uint32_t flags = !Config::kIsVideo && task.walk.is_edge(chunk) ? Mask::kOnEdge : 0;
    gpu::ChunkMask chunk_mask{.present = ~uint64_t{0}, .biases = nullptr};
    if (Config::kIsVideo && first >= task.keys) {
      chunk_mask.present = 0;
      flags = 1U << place;
    }
    if (first < task.keys && chunk_mask.set(args_.chunks, task.head, task.walk, chunk, padding)) {
      flags |= (args_.chunks.is_pooled(chunk) ? Mask::kFirstPooled | 1U : 1U) << place;
    }
    if constexpr (kStageChunks > 1) flags |= __shfl_xor_sync(gpu::kAllLanes, flags, 1);

    StageBatch<Config>& batch = control_.scheduled_stages.wait_empty(batch_state_);
    if (gpu::lane_index() < kBatchChunks) {
      Mask& mask = batch.masks[gpu::lane_index() / kStageChunks];
      if (place == 0) mask.flags = flags;
      mask.chunks[place] = {first, padding};
      mask.chunk_masks[place] = chunk_mask;
    }
    control_.scheduled_stages.push(batch_state_);
  }

  // In 16 bits a walk starts here, and wraps round. The fast pass needs all rows to see a key of the first stage, so
  // under a window that is where the last row's keys begin.
  //
  // When a head's keys outgrow the L2 cache, all workers should be among the same keys at the same time. Equally long
  // tiles of 128 rows stay in step by themselves. Tiles of 64, which are bound by loads, and a video's, which are
  // uneven, drift apart until they start one after another: so each starts a little further along its row. That must
  // follow from its place in its head alone, or the result would depend on the batch.
  [[nodiscard]] BLOCKSIEVE_DEVICE int first_chunk(int last_query, const KeyRange& range, const Walk& walk) const {
    return args_.staggered ? staggered_chunk(last_query, walk) : range.first_key(last_query) / kChunk;
  }

  // From any query of the tile.
  [[nodiscard]] BLOCKSIEVE_DEVICE int staggered_chunk(int query, const Walk& walk) const {
    return query / Config::kRows % args_.most_workers * walk.end() / args_.most_workers;
  }

  BLOCKSIEVE_DEVICE void end_pass() {
    control_.scheduled_tasks.wait_empty(task_state_).task = {.stages = Task::kEnd};
    control_.scheduled_tasks.push(task_state_);
  }

  const Arguments& args_;
  PipelineControl<Config>& control_;
  int pipeline_;
  PipelineState<1> task_state_;  // only the first lane uses this one
  PipelineState<kScheduledBatches> batch_state_;
};

}  // namespace blocksieve::sm90
