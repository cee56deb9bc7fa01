// The one thread that feeds a pipeline: it draws jobs, walks their keys and starts the loads.
#pragma once

#include "cuda/sm90/forward.hpp"
#include "cuda/sm90/pipeline.cuh"

namespace blocksieve::sm90 {

template <typename Config>
class Producer {
 public:
  BLOCKSIEVE_DEVICE Producer(const Arguments& arguments, SharedMemory<Config>& shared, int pipeline)
      : args_(arguments), arena_(shared.arenas[pipeline]), signals_(shared.signals[pipeline]), pipeline_(pipeline) {}

  BLOCKSIEVE_DEVICE void run() {
    const Plan& plan = args_.plan;
    cudaGridDependencySynchronize();
    const int jobs = plan.queue->jobs;
    for (int job = static_cast<int>(pipeline_ * gridDim.x + blockIdx.x); job < jobs;
         job = atomicAdd(&plan.queue->next, 1)) {
      if (!is_long(job)) feed(job, kAllWarps);
    }
    end_pass();

    // Consumers release the end of the pass after they have listed their last failure.
    signals_.task.await_release(tasks_ % 2);
    for (int job = signals_.first_failed; job != kNoJob; job = __ldcg(&plan.failures[job].next_job)) {
      feed(job, __ldcg(&plan.failures[job].warps));
    }
    if (args_.rules.kv_tokens > kLongestFastRow) {
      for (int job = 0; (job = atomicAdd(&plan.queue->next_careful, 1)) < jobs;) {
        if (is_long(job)) feed(job, kAllWarps);
      }
    }
    end_pass();
  }

 private:
  static constexpr int kStageChunks = Config::kStageChunks;
  static constexpr uint32_t kMatrixBytes = Config::kPanels * Arena<Config>::kPanelBytes;
  static constexpr uint32_t kAllWarps = ~0U;
  // In keys. The tensor cores round their running sums toward zero. That cancels only in part between the output and
  // its divisor; up to this length the rest stays under half a last place of the output.
  static constexpr int kLongestFastRow = gpu::kIsHalf<typename Config::Element> ? 81'920 : 655'360;

  // Where a stage's keys and values lie.
  struct Stage {
    int first_key[kStageChunks];
    int length;
    int kv_head;
    int batch;
  };

  [[nodiscard]] BLOCKSIEVE_DEVICE bool is_long(int job) const {
    return args_.plan.jobs[job].chunks() > kLongestFastRow / kChunk;
  }

  BLOCKSIEVE_DEVICE void feed(int job_index, uint32_t warps) {
    const Job job = args_.plan.jobs[job_index];
    Tiling::Tile tile = args_.plan.tiling.tile(job.tile, args_.rules.q_tokens);
    // A half walks as its whole tile would, so that the result does not depend on the plan.
    Walk walk = tile.walk(args_.rules);
    if (job.part() == Part::kFirstHalf) tile.rows = std::min(tile.rows, int{kConsumerRows});
    if (job.part() == Part::kSecondHalf) {
      tile.first_query += kConsumerRows;
      tile.rows -= kConsumerRows;
      if (tile.rows <= 0) return;
    }

    const bool occupies_all = job.chunks() > 0 && tile.rows > Config::kRows - kConsumerRows;
    if (!occupies_all) load_owed_values();
    publish({tile, ceil_div(job.chunks(), kStageChunks), job_index, warps, owes_values_});

    Stage stage{{}, walk.range().length(), tile.head / args_.heads_per_kv_head, tile.batch};
    if (args_.staggered) walk.restart_near(first_chunk(job, walk));
    for (int left = job.chunks(); left > 0; left -= kStageChunks) {
      bool on_edge = false;
#pragma unroll
      for (int i = 0; i < kStageChunks; ++i) {
        // The walk is not trusted to match the plan's count: a caller's race on the mask must not hang the GPU.
        int chunk = i < left ? walk.next() : walk.end();
        if (args_.staggered && i < left && chunk == walk.end()) {
          walk.restart_near(0);
          chunk = walk.next();
        }
        stage.first_key[i] = chunk < walk.end() ? chunk * kChunk : stage.length;
        on_edge |= walk.is_edge(chunk);
      }
      const int slot = claim_slot();
      Edge<kStageChunks>& edge = signals_.edges[slot];
      edge.present = on_edge;
      if (on_edge) {
        edge.first_query = tile.first_query;
        edge.range = walk.range();
        for (int i = 0; i < kStageChunks; ++i) edge.first_key[i] = stage.first_key[i];
      }
      load(args_.k, stage, slot);
      load_owed_values();
      owed_ = stage;
      owes_values_ = true;
    }
    if (!occupies_all) load_owed_values();
  }

  // When a head's keys outgrow the L2 cache, all workers should be among the same keys at the same time. With tiles of
  // 128 rows they stay in step by themselves. Tiles of 64 are bound by loads and drift apart, until they start one
  // after another: so each starts a little further along its row, and wraps round.
  [[nodiscard]] BLOCKSIEVE_DEVICE int first_chunk(const Job& job, const Walk& walk) const {
    return job.tile % args_.plan.workers * walk.end() / args_.plan.workers;
  }

  BLOCKSIEVE_DEVICE void end_pass() {
    load_owed_values();
    publish({.stages = Task::kEnd});
  }

  BLOCKSIEVE_DEVICE void publish(const Task& task) {
    signals_.task.await_release(tasks_ % 2);
    signals_.tasks[tasks_++ % 2] = task;
    uint64_t* const filled = signals_.task.fill(task.stages > 0 ? kMatrixBytes : 0);
    if (task.stages <= 0) return;
#pragma unroll
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      const int32_t at[] = {panel * kPanelChannels, task.tile.first_query, task.tile.head, task.tile.batch};
      ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, arena_.rows().at(panel, 0), &args_.q, at,
                                filled);
    }
  }

  BLOCKSIEVE_DEVICE int claim_slot() {
    const auto [slot, parity] = ring_.take();
    signals_.slots[slot].await_release(parity);
    return slot;
  }

  BLOCKSIEVE_DEVICE void load_owed_values() {
    if (owes_values_) load(args_.v, owed_, claim_slot());
    owes_values_ = false;
  }

  BLOCKSIEVE_DEVICE void load(const CUtensorMap& map, const Stage& stage, int slot) {
    const Matrix matrix = arena_.slot(slot);
    uint64_t* const filled = signals_.slots[slot].fill(kMatrixBytes);
#pragma unroll
    for (int i = 0; i < kStageChunks; ++i) {
      const int first_row = std::min(stage.length - stage.first_key[i] - kChunk, 0);
#pragma unroll
      for (int panel = 0; panel < Config::kPanels; ++panel) {
        const int32_t at[] = {panel * kPanelChannels, first_row, stage.first_key[i], stage.kv_head, stage.batch};
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, matrix.at(panel, i * kChunk), &map, at,
                                  filled);
      }
    }
  }

  const Arguments& args_;
  Arena<Config>& arena_;
  Signals<Config>& signals_;
  int pipeline_;
  Cursor<Arena<Config>::kSlots> ring_;
  uint32_t tasks_ = 0;
  // The stage whose keys are on their way and whose values are not.
  Stage owed_{};
  bool owes_values_ = false;
};

}  // namespace blocksieve::sm90
