// The one thread that feeds a pipeline: it draws jobs, walks their keys and starts the loads.
#pragma once

#include "cuda/sm90/forward.hpp"
#include "cuda/sm90/pipeline.cuh"

namespace blocksieve::sm90 {

template <typename Config>
class Producer {
 public:
  BLOCKSIEVE_DEVICE Producer(const Arguments& arguments, ForwardMemory<Config>& shared, int pipeline)
      : args_(arguments), arena_(shared.arenas[pipeline]), signals_(shared.signals[pipeline]), pipeline_(pipeline) {}

  BLOCKSIEVE_DEVICE void run() {
    cudaGridDependencySynchronize();
    Progress& at = signals_.progress;
    at.jobs = args_.plan.queue->jobs;
    // One loop, so that `feed` is compiled once.
#pragma unroll 1
    for (at.source = kQueue; at.source <= kLongJobs; ++at.source) {
      for (at.job = first_job(at.source); at.job != kNoJob && at.job < at.jobs; at.job = next_job(at.source, at.job)) {
        if (at.source == kFailures || is_long(at.job) == (at.source == kLongJobs)) {
          feed(at.job, at.source == kFailures ? __ldcg(&args_.plan.failures[at.job].warps) : kAllWarps);
        }
      }
      if (at.source != kFailures) end_pass();
    }
  }

 private:
  // Where jobs come from: the first for the fast pass, and the others for the careful one.
  enum Source : uint8_t { kQueue, kFailures, kLongJobs };

  using Stage = sm90::Stage<Config::kStageChunks>;
  static constexpr int kStageChunks = Config::kStageChunks;
  static constexpr uint32_t kMatrixBytes = Config::kPanels * Arena<Config>::kPanelBytes;
  static constexpr uint32_t kAllWarps = ~0U;
  // In keys. The tensor cores round their running sums toward zero. That cancels only in part between the output and
  // its divisor; up to this length the rest stays under half a last place of the output.
  static constexpr int kLongestFastRow = gpu::kIsHalf<typename Config::Element> ? 81'920 : 655'360;

  BLOCKSIEVE_DEVICE int first_job(int source) {
    if (source == kQueue) return static_cast<int>(pipeline_ * gridDim.x + blockIdx.x);
    if (source == kLongJobs) return args_.plan.sweep.rules.kv_tokens > kLongestFastRow ? next_job(source, 0) : kNoJob;
    // Consumers release the end of the pass after they have listed their last failure.
    signals_.task.await_release(tasks_ % 2);
    return signals_.first_failed;
  }

  BLOCKSIEVE_DEVICE int next_job(int source, int job) {
    if (source == kFailures) return __ldcg(&args_.plan.failures[job].next_job);
    return atomicAdd(source == kQueue ? &args_.plan.queue->next : &args_.plan.queue->next_careful, 1);
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE bool is_long(int job) const {
    return args_.plan.jobs[job].chunks() > kLongestFastRow / kChunk;
  }

  BLOCKSIEVE_DEVICE void feed(int job_index, uint32_t warps) {
    const Job job = args_.plan.jobs[job_index];
    const gpu::Sweep& sweep = args_.plan.sweep;
    const Tiling::Tile tile = sweep.tiling.tile(job.tile);
    const int skipped = job.part() == Part::kSecondHalf ? kConsumerRows : 0;
    const int rows = job.part() == Part::kFirstHalf ? std::min(tile.rows, int{kConsumerRows}) : tile.rows - skipped;
    if (rows <= 0) return;
    // A half walks as its whole tile would, so that the result does not depend on the plan.
    gpu::Route<Side::kQueries> route(sweep, tile);

    const bool occupies_all = job.chunks() > 0 && rows > Config::kRows - kConsumerRows;
    if (!occupies_all) load_owed_values();
    signals_.task.await_release(tasks_ % 2);
    signals_.ranges[tasks_ % 2] = route.range();
    publish({route.rows(tile.first + skipped, rows), tile.first + skipped, ceil_div(job.chunks(), kStageChunks),
             job_index, warps, owes_values_});

    const gpu::Run keys = route.columns(0, kUnbounded);
    Stage stage{{}, keys.start + keys.count, keys.head, keys.slab};
    Walk& walk = route.walk();
    walk.seek(first_chunk(job, route));
    for (int left = job.chunks(); left > 0; left -= kStageChunks) {
      bool on_edge = false;
#pragma unroll
      for (int i = 0; i < kStageChunks; ++i) {
        // The walk is not trusted to match the plan's count: a caller's race on the mask must not hang the GPU.
        int chunk = i < left ? walk.next() : walk.end();
        if (i < left && chunk == walk.end()) {
          walk.seek(0);
          chunk = walk.next();
        }
        stage.starts[i] = chunk < walk.end() ? keys.start + chunk * kChunk : stage.end;
        on_edge |= walk.is_edge(chunk);
      }
      const int slot = claim_slot();
      describe_edge(signals_.edges[slot], on_edge, stage, keys.start, walk);
      load(args_.k, stage, slot);
      load_owed_values();
      signals_.owed = stage;
      owes_values_ = true;
    }
    if (!occupies_all) load_owed_values();
  }

  BLOCKSIEVE_DEVICE void describe_edge(Edge<kStageChunks>& edge, bool on_edge_of_range, const Stage& stage,
                                       int first_key, const Walk& walk) const {
    uint32_t kinds = on_edge_of_range ? edge.kOfRange : 0;
    if (on_edge_of_range || args_.chunks.any()) {
#pragma unroll
      for (int i = 0; i < kStageChunks; ++i) {
        const gpu::Columns columns{stage.starts[i] - first_key, std::max(stage.starts[i] + kChunk - stage.end, 0)};
        edge.chunks[i] = columns;
        // A stage's spare place has no chunk. The range hides it, whatever its note says.
        const int chunk = stage.starts[i] < stage.end ? columns.first / kChunk : 0;
        if (edge.notes[i].take(args_.chunks, stage.slab, stage.kv_head, walk, chunk, columns.padding)) kinds |= 1U << i;
      }
    }
    edge.kinds = kinds;
  }

  // A walk starts here, and wraps round. The fast pass needs all rows to see a key of the first stage, so under a
  // window that is where the last row's keys begin.
  //
  // When a head's keys outgrow the L2 cache, all workers should be among the same keys at the same time. With tiles of
  // 128 rows they stay in step by themselves. Tiles of 64 are bound by loads and drift apart, until they start one
  // after another: so each starts a little further along its row.
  [[nodiscard]] BLOCKSIEVE_DEVICE int first_chunk(const Job& job, gpu::Route<Side::kQueries>& route) const {
    if (args_.staggered) return job.tile % args_.plan.workers * route.walk().end() / args_.plan.workers;
    return route.range().first_key(route.tile().first + route.tile().rows - 1) / kChunk;
  }

  BLOCKSIEVE_DEVICE void end_pass() {
    load_owed_values();
    signals_.task.await_release(tasks_ % 2);
    publish({.stages = Task::kEnd});
  }

  // Once the task before has been released.
  BLOCKSIEVE_DEVICE void publish(const Task& task) {
    signals_.tasks[tasks_++ % 2] = task;
    uint64_t* const filled = signals_.task.fill(task.stages > 0 ? kMatrixBytes : 0);
    if (task.stages > 0) arena_.rows().template start_loading_rows<Config::kPanels>(args_.q, task.queries, filled);
  }

  BLOCKSIEVE_DEVICE int claim_slot() {
    const auto [slot, parity] = ring_.take();
    signals_.slots[slot].await_release(parity);
    return slot;
  }

  BLOCKSIEVE_DEVICE void load_owed_values() {
    if (owes_values_) load(args_.v, signals_.owed, claim_slot());
    owes_values_ = false;
  }

  BLOCKSIEVE_DEVICE void load(const CUtensorMap& map, const Stage stage, int slot) {
    const Matrix matrix = arena_.slot(slot);
    uint64_t* const filled = signals_.slots[slot].fill(kMatrixBytes);
#pragma unroll
    for (int i = 0; i < kStageChunks; ++i) {
      const gpu::Run chunk{stage.slab, stage.kv_head, stage.starts[i],
                           std::min(stage.end - stage.starts[i], int{kChunk})};
      matrix.start_loading_chunk<Config::kPanels>(i * kChunk, map, chunk, filled);
    }
  }

  const Arguments& args_;
  Arena<Config>& arena_;
  Signals<Config>& signals_;
  int pipeline_;
  Cursor<Arena<Config>::kSlots> ring_;
  uint32_t tasks_ = 0;
  bool owes_values_ = false;
};

}  // namespace blocksieve::sm90
