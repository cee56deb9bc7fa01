// The warp that draws an 8-bit pipeline's jobs, starts loading their queries, and tells the producer their stages.
// It runs a batch or two ahead, because setting up a tile takes longer than the ring lasts.
#pragma once

#include "cuda/sm90/forward_8bit/pipeline.cuh"

namespace blocksieve::sm90::eight_bit {

template <typename Config>
class TileScheduler {
  using Pipeline = eight_bit::Pipeline<Config>;
  static constexpr int kChunks = Config::kStageChunks;

 public:
  BLOCKSIEVE_DEVICE TileScheduler(const Arguments& arguments, Pipeline& pipeline)
      : args_(arguments), pipeline_(pipeline) {}

  BLOCKSIEVE_DEVICE void run(int first_job) {
    cudaGridDependencySynchronize();
    Queue& queue = *args_.plan.queue;
    const int jobs = gpu::uniform(queue.jobs);
#pragma unroll 1
    for (int job = first_job; job < jobs; job = gpu::uniform(gpu::lane_index() == 0 ? atomicAdd(&queue.next, 1) : 0)) {
      schedule(args_.plan.jobs[job]);
    }
    StageBatch<kChunks>& last = pipeline_.batches.wait_empty(batch_state_);
    if (gpu::lane_index() == 0) last.stages = 0;
    pipeline_.batches.push(batch_state_);
    pipeline_.task.wait_empty(tasks_ % 2);
    if (is_elected()) publish({.stages = Task::kEnd});
  }

 private:
  BLOCKSIEVE_DEVICE void schedule(const Job& job) {
    const gpu::Sweep& sweep = args_.plan.sweep;
    const Tiling::Tile tile = sweep.tiling.tile(gpu::uniform(job.tile));
    if (gpu::any_lane(tile.rows <= 0)) return;
    gpu::Route<Side::kQueries> route(sweep, tile);
    const gpu::Run keys = route.columns(0, kUnbounded);
    // The plan's count decides, whatever the walk finds: a caller's race on the mask must not hang the GPU.
    const int stages = gpu::uniform(keys.count > 0 ? ceil_div(job.chunks(), kChunks) : 0);

    pipeline_.task.wait_empty(tasks_ % 2);
    if (is_elected()) {
      pipeline_.ranges[tasks_ % 2] = route.range();
      pipeline_.heads[tasks_ % 2] = int64_t{tile.batch} * args_.kv_heads + keys.head;
      publish({.queries = route.rows(tile.first, tile.rows), .first_query = tile.first, .stages = stages});
    }
    ++tasks_;

    const int first_chunk = args_.key_chunks.first_tile(tile.batch, keys.head, keys.start);
    WarpChunkList list(route.walk(), pipeline_.listed);
#pragma unroll 1
    for (int left = stages; left > 0; left -= StageBatch<kChunks>::kStages) {
      const int found = list.next();
      // A stage's spare place gets the chunk before it again, and the range hides it.
      const bool exists = found < route.walk().end();
      const int before = __shfl_up_sync(gpu::kAllLanes, exists ? found : 0, 1);
      const int chunk = exists ? found : before;
      gpu::ChunkMask chunk_mask;
      const bool has_chunk_mask =
          chunk_mask.set(args_.chunks, args_.chunks.head(keys.slab, keys.head), route.walk(), chunk, 0);
      const uint32_t flags = (route.walk().is_edge(found) ? StageMask<kChunks>::kOnEdge : 0) | (has_chunk_mask ? 1 : 0);

      const int lane = gpu::lane_index();
      StageBatch<kChunks>& batch = pipeline_.batches.wait_empty(batch_state_);
      StageMask<kChunks>& mask = batch.masks[lane / kChunks];
      if (lane == 0) batch.stages = std::min(left, int{StageBatch<kChunks>::kStages});
      batch.chunks[lane / kChunks][lane % kChunks] = first_chunk + chunk;
      const uint32_t of_stage = flags | __shfl_xor_sync(gpu::kAllLanes, flags, kChunks - 1);
      if (lane % kChunks == 0) mask.flags = of_stage;
      mask.chunks[lane % kChunks] = {exists ? chunk * kChunk : keys.count};
      mask.chunk_masks[lane % kChunks] = chunk_mask;
      pipeline_.batches.push(batch_state_);
    }
  }

  // By one lane, once the task before has been released.
  BLOCKSIEVE_DEVICE void publish(const Task& task) {
    pipeline_.tasks[tasks_ % 2] = task;
    uint64_t* const full = pipeline_.task.expect_bytes(task.stages > 0 ? sizeof pipeline_.row_panels : 0);
    if (task.stages > 0) pipeline_.rows().template start_loading_rows<Config::kPanels>(args_.q, task.queries, full);
  }

  const Arguments& args_;
  Pipeline& pipeline_;
  PipelineState<Pipeline::kBatches> batch_state_;
  uint32_t tasks_ = 0;
};

}  // namespace blocksieve::sm90::eight_bit
