// The one thread that feeds a pipeline: it starts the loads of what the scheduler has found.
//
// Keys and values come through one ring, in the order of their use, with the keys a stage ahead: K0 K1 V0 K2 V1 V2.
// When a task is chained to the one before, that lead carries over: K2 V1 K0' V2 K1' V0'. A video's tasks are
// not chained, and its slope comes as the keys of one more stage would: K2 V1 slope V2 K0'. With wide heads it follows
// V2.
#pragma once

#include "cuda/sm90/forward/config.cuh"

namespace blocksieve::sm90 {

template <typename Config>
class Producer {
 public:
  static constexpr int kPasses = Config::kHasCarefulPass ? 2 : 1;

  BLOCKSIEVE_DEVICE Producer(const Arguments& arguments, ForwardMemory<Config>& shared, int pipeline)
      : args_(arguments), state_(shared, pipeline) {}

  BLOCKSIEVE_DEVICE void run() {
#pragma unroll 1
    for (int passes = 0; passes < kPasses;) {
      const ScheduledTask& scheduled = state_.wait_task();
      const gpu::Run keys = scheduled.keys;
      const int stages = scheduled.task.stages;
      // Only tasks in which every consumer has work are chained: an idle one has no product to join them by.
      const bool occupies_all = stages > 0 && scheduled.task.queries.count > Config::kRows - kConsumerRows;
      if (!occupies_all) load_pending_values();
      Task task = scheduled.task;
      task.chained = has_pending_values_;
      state_.acquire_task();
      if constexpr (Config::kDrops) state_.set_dropout({args_.modifiers, scheduled.sequence, task.queries.head});
      state_.publish(task, scheduled.range, args_.q);
      state_.for_each_stage(stages, [&](const auto& mask, int slot) { load_stage(keys, mask, slot); });
      if (Config::kDim > kWidestKernel) load_pending_values();
      if (Config::kIsVideo && args_.slope.exists() && stages > 0) state_.load_slope(args_.slope_matrix, keys);
      if (!occupies_all || !Config::kChainsTasks) load_pending_values();
      if (stages == Task::kEnd) ++passes;
    }
  }

 private:
  static constexpr int kStageChunks = Config::kStageChunks;
  static constexpr uint32_t kMatrixBytes = Config::kPanels * Config::Tiles::kPanelBytes;

  // Where a stage's keys and values lie, along the tensors' token axis.
  struct StageSource {
    int starts[kStageChunks];
    int end;  // of what may be read
    int kv_head;
    int slab;
  };

  // Loads Kj, and then V(j-1).
  BLOCKSIEVE_DEVICE void load_stage(const gpu::Run& keys, const StageMask<kStageChunks>& mask, int slot) {
    StageSource stage{{}, keys.start + keys.count, keys.head, keys.slab};
#pragma unroll
    for (int i = 0; i < kStageChunks; ++i) stage.starts[i] = keys.start + mask.chunks[i].first;
    load(args_.k, stage, slot);
    load_pending_values();
    pending_ = stage;
    has_pending_values_ = true;
  }

  BLOCKSIEVE_DEVICE void load_pending_values() {
    if (has_pending_values_) load(args_.v, pending_, state_.acquire_slot());
    has_pending_values_ = false;
  }

  BLOCKSIEVE_DEVICE void load(const CUtensorMap& map, const StageSource stage, int slot) {
    const Matrix matrix = state_.tiles().slot(slot);
    uint64_t* const full = state_.expect_bytes(slot, kMatrixBytes);
#pragma unroll
    for (int i = 0; i < kStageChunks; ++i) {
      const gpu::Run chunk{stage.slab, stage.kv_head, stage.starts[i],
                           std::min(stage.end - stage.starts[i], int{kChunk})};
      matrix.start_loading_chunk<Config::kPanels>(i * kChunk, map, chunk, full);
    }
  }

  const Arguments& args_;
  ProducerState<Config> state_;
  StageSource pending_{};  // its keys are on their way, and its values are not
  bool has_pending_values_ = false;
};

}  // namespace blocksieve::sm90
