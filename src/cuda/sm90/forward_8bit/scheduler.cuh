// The warp that draws an 8-bit pipeline's jobs, starts loading their queries, and tells the loader their stages.
// It runs a leg or two ahead, because setting up a tile takes longer than the ring lasts.
#pragma once

#include "cuda/sm90/forward_8bit/pipeline.cuh"

namespace blocksieve::sm90::eight_bit {

template <typename Config>
class Scout {
  using Pipeline = eight_bit::Pipeline<Config>;
  static constexpr int kChunks = Config::kStageChunks;

 public:
  BLOCKSIEVE_DEVICE Scout(const Arguments& arguments, Pipeline& pipeline) : args_(arguments), pipeline_(pipeline) {}

  BLOCKSIEVE_DEVICE void run(int first_job) {
    cudaGridDependencySynchronize();
    Queue& queue = *args_.plan.queue;
    const int jobs = gpu::uniform(queue.jobs);
#pragma unroll 1
    for (int job = first_job; job < jobs; job = gpu::uniform(gpu::lane_index() == 0 ? atomicAdd(&queue.next, 1) : 0)) {
      explore(args_.plan.jobs[job]);
    }
    Leg<kChunks>& last = pipeline_.legs.await_room(leg_);
    if (gpu::lane_index() == 0) last.stages = 0;
    pipeline_.legs.send(leg_);
    pipeline_.task.await_release(tasks_ % 2);
    if (is_elected()) publish({.stages = Task::kEnd});
  }

 private:
  BLOCKSIEVE_DEVICE void explore(const Job& job) {
    const gpu::Sweep& sweep = args_.plan.sweep;
    const Tiling::Tile tile = sweep.tiling.tile(gpu::uniform(job.tile));
    if (gpu::any_lane(tile.rows <= 0)) return;
    gpu::Route<Side::kQueries> route(sweep, tile);
    const gpu::Run keys = route.columns(0, kUnbounded);
    // The plan's count decides, whatever the walk finds: a caller's race on the mask must not hang the GPU.
    const int stages = gpu::uniform(keys.count > 0 ? ceil_div(job.chunks(), kChunks) : 0);

    pipeline_.task.await_release(tasks_ % 2);
    if (is_elected()) {
      pipeline_.ranges[tasks_ % 2] = route.range();
      pipeline_.heads[tasks_ % 2] = int64_t{tile.batch} * args_.kv_heads + keys.head;
      publish({.queries = route.rows(tile.first, tile.rows), .first_query = tile.first, .stages = stages});
    }
    ++tasks_;

    const int first_chunk = args_.key_chunks.first_tile(tile.batch, keys.head, keys.start);
    ChunkList list(route.walk(), pipeline_.listed);
#pragma unroll 1
    for (int left = stages; left > 0; left -= Leg<kChunks>::kStages) {
      const int found = list.next();
      // A stage's spare place gets the chunk before it again, and the range hides it.
      const bool exists = found < route.walk().end();
      const int before = __shfl_up_sync(gpu::kAllLanes, exists ? found : 0, 1);
      const int chunk = exists ? found : before;
      gpu::ChunkNote note;
      const bool has_note = note.take(args_.chunks, args_.chunks.head(keys.slab, keys.head), route.walk(), chunk, 0);
      const uint32_t kinds = (route.walk().is_edge(found) ? Edge<kChunks>::kOfRange : 0) | (has_note ? 1 : 0);

      const int lane = gpu::lane_index();
      Leg<kChunks>& leg = pipeline_.legs.await_room(leg_);
      Edge<kChunks>& edge = leg.edges[lane / kChunks];
      if (lane == 0) leg.stages = std::min(left, int{Leg<kChunks>::kStages});
      leg.chunks[lane / kChunks][lane % kChunks] = first_chunk + chunk;
      const uint32_t of_stage = kinds | __shfl_xor_sync(gpu::kAllLanes, kinds, kChunks - 1);
      if (lane % kChunks == 0) edge.kinds = of_stage;
      edge.chunks[lane % kChunks] = {exists ? chunk * kChunk : keys.count};
      edge.notes[lane % kChunks] = note;
      pipeline_.legs.send(leg_);
    }
  }

  // By one lane, once the task before has been released.
  BLOCKSIEVE_DEVICE void publish(const Task& task) {
    pipeline_.tasks[tasks_ % 2] = task;
    uint64_t* const filled = pipeline_.task.fill(task.stages > 0 ? sizeof pipeline_.row_panels : 0);
    if (task.stages > 0) pipeline_.rows().template start_loading_rows<Config::kPanels>(args_.q, task.queries, filled);
  }

  const Arguments& args_;
  Pipeline& pipeline_;
  Cursor<Pipeline::kLegs> leg_;
  uint32_t tasks_ = 0;
};

}  // namespace blocksieve::sm90::eight_bit
