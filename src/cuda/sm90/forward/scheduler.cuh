// The one thread that finds a pipeline's work: it draws jobs and walks their keys, some stages ahead of the producer.
//
// From one job to the next it needs longer than the ring of keys and values lasts. It shares its issue slots with
// two busy warps, so a hundred instructions for each chunk are already enough to hold up the tensor cores.
#pragma once

#include "cuda/sm90/forward/forward.hpp"
#include "cuda/sm90/forward/pipeline.cuh"

namespace blocksieve::sm90 {

template <typename Config>
class TileScheduler {
 public:
  BLOCKSIEVE_DEVICE TileScheduler(const Arguments& arguments, ForwardMemory<Config>& shared, int pipeline)
      : args_(arguments), control_(shared.control[pipeline]), pipeline_(pipeline) {}

  BLOCKSIEVE_DEVICE void run() {
    cudaGridDependencySynchronize();
    SchedulerState& at = control_.scheduler;
    at.jobs = args_.plan.queue->jobs;
    // One loop, so that `follow` is compiled once.
#pragma unroll 1
    for (at.source = kQueue; at.source <= kLongJobs; ++at.source) {
      for (at.job = first_job(at.source); at.job != kNoJob && at.job < at.jobs; at.job = next_job(at.source, at.job)) {
        if (at.source == kFailures || is_long(at.job) == (at.source == kLongJobs)) {
          schedule(at.job, at.source == kFailures ? __ldcg(&args_.plan.failures[at.job].warps) : kAllWarps);
        }
      }
      if (at.source != kFailures) end_pass();
    }
  }

 private:
  // Where jobs come from: the first for the fast pass, and the others for the careful one.
  enum Source : uint8_t { kQueue, kFailures, kLongJobs };

  static constexpr int kStageChunks = Config::kStageChunks;
  static constexpr uint32_t kAllWarps = ~0U;
  // In keys. The tensor cores round their running sums toward zero. That cancels only in part between the output and
  // its divisor; up to this length the rest stays under half a last place of the output.
  static constexpr int kLongestFastRow = gpu::kIsHalf<typename Config::Element> ? 81'920 : 655'360;

  BLOCKSIEVE_DEVICE int first_job(int source) {
    if (source == kQueue) return static_cast<int>(pipeline_ * gridDim.x + blockIdx.x);
    if (source == kLongJobs) return args_.plan.sweep.rules.kv_tokens > kLongestFastRow ? next_job(source, 0) : kNoJob;
    // Consumers release the end of the pass after they have listed their last failure. Parity tells that release from
    // earlier ones only once the producer has published the end.
    control_.scheduled_tasks.wait_empty(task_state_);
    control_.task.wait_empty(task_state_.phase);
    return control_.first_failed;
  }

  BLOCKSIEVE_DEVICE int next_job(int source, int job) {
    if (source == kFailures) return __ldcg(&args_.plan.failures[job].next_job);
    return atomicAdd(source == kQueue ? &args_.plan.queue->next : &args_.plan.queue->next_careful, 1);
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE bool is_long(int job) const {
    return args_.plan.jobs[job].chunks() > kLongestFastRow / kChunk;
  }

  BLOCKSIEVE_DEVICE void schedule(int job_index, uint32_t warps) {
    const Job job = args_.plan.jobs[job_index];
    // Each part is stored as soon as it is known, to spare registers.
    auto& [task, range, all_keys] = control_.scheduled_tasks.wait_empty(task_state_);
    int& left = control_.scheduler.chunks_left;
    left = job.chunks();
    task.stages = ceil_div(job.chunks(), kStageChunks);
    task.job = job_index;
    task.warps = warps;
    const gpu::Sweep& sweep = args_.plan.sweep;
    const Tiling::Tile tile = sweep.tiling.tile(job.tile);
    const int skipped = job.part() == Part::kSecondHalf ? kConsumerRows : 0;
    const int rows = job.part() == Part::kFirstHalf ? std::min(tile.rows, int{kConsumerRows}) : tile.rows - skipped;
    if (rows <= 0) return;
    // A half walks as its whole tile would, so that the result does not depend on the plan.
    gpu::Route<Side::kQueries> route(sweep, tile);

    const gpu::Run keys = route.columns(0, kUnbounded);
    task.queries = route.rows(tile.first + skipped, rows);
    task.first_query = tile.first + skipped;
    range = route.range();
    all_keys = keys;
    const ChunkRules::Head& head = control_.scheduler.head = args_.chunks.head(keys.slab, keys.head);
    control_.scheduled_tasks.push(task_state_);

    Walk& walk = route.walk();
    walk.seek(first_chunk(tile, range, walk));
    for (; left > 0; left -= kStageChunks) {
      StageMask<kStageChunks>& mask = control_.scheduled_stages.wait_empty(stage_state_);
      uint32_t flags = 0;
#pragma unroll 1
      for (int i = 0; i < kStageChunks; ++i) {
        // The walk is not trusted to match the plan's count: a caller's race on the mask must not hang the GPU.
        int chunk = i < left ? walk.next() : walk.end();
        if (i < left && chunk == walk.end()) {
          walk.seek(0);
          chunk = walk.next();
        }
        const int first = chunk < walk.end() ? chunk * kChunk : keys.count;
        const int padding = std::max(first + kChunk - keys.count, 0);
        mask.chunks[i] = {first, padding};
        if (walk.is_edge(chunk)) flags |= mask.kOnEdge;
        // A stage's spare place has no chunk, and the range hides it.
        if (first < keys.count && args_.chunks.apply_to(head, chunk) &&
            mask.chunk_masks[i].set(args_.chunks, head, walk, chunk, padding)) {
          flags |= 1U << i | (args_.chunks.is_pooled(chunk) ? mask.kAllPooled << i : 0);
        }
      }
      mask.flags = flags;
      control_.scheduled_stages.push(stage_state_);
    }
  }

  // A walk starts here, and wraps round. The fast pass needs all rows to see a key of the first stage, so under a
  // window that is where the last row's keys begin.
  //
  // When a head's keys outgrow the L2 cache, all workers should be among the same keys at the same time. With tiles of
  // 128 rows they stay in step by themselves. Tiles of 64 are bound by loads and drift apart, until they start one
  // after another: so each starts a little further along its row. That must follow from its place in its head alone,
  // or the result would depend on the batch.
  [[nodiscard]] BLOCKSIEVE_DEVICE int first_chunk(const Tiling::Tile& tile, const KeyRange& range,
                                                  const Walk& walk) const {
    if (args_.staggered) return tile.first / Config::kRows % args_.most_workers * walk.end() / args_.most_workers;
    return range.first_key(tile.first + tile.rows - 1) / kChunk;
  }

  BLOCKSIEVE_DEVICE void end_pass() {
    control_.scheduled_tasks.wait_empty(task_state_).task = {.stages = Task::kEnd};
    control_.scheduled_tasks.push(task_state_);
  }

  const Arguments& args_;
  PipelineControl<Config>& control_;
  int pipeline_;
  PipelineState<1> task_state_;
  PipelineState<kScheduledStages> stage_state_;
};

}  // namespace blocksieve::sm90
