// The one thread that feeds a pipeline: it starts the loads of what the scheduler has found.
#pragma once

#include "cuda/sm90/forward/forward.hpp"
#include "cuda/sm90/forward/pipeline.cuh"

namespace blocksieve::sm90 {

template <typename Config>
class Producer {
 public:
  BLOCKSIEVE_DEVICE Producer(const Arguments& arguments, ForwardMemory<Config>& shared, int pipeline)
      : args_(arguments), tiles_(shared.tiles[pipeline]), control_(shared.control[pipeline]) {}

  BLOCKSIEVE_DEVICE void run() {
#pragma unroll 1
    for (int passes = 0; passes < kPasses;) {
      const auto& [task, range, all_keys] = control_.scheduled_tasks.wait_full(task_state_);
      const gpu::Run keys = all_keys;
      const int stages = task.stages;
      // Only tasks in which every consumer has work are chained: an idle one has no product to join them by.
      const bool occupies_all = stages > 0 && task.queries.count > Config::kRows - kConsumerRows;
      if (!occupies_all) load_pending_values();
      publish(task, range);
      control_.scheduled_tasks.pop(task_state_);
#pragma unroll 1
      for (int stage = 0; stage < stages; ++stage) load_stage(keys);
      if (!occupies_all) load_pending_values();
      if (stages == Task::kEnd) ++passes;
    }
  }

 private:
  using StageSource = sm90::StageSource<Config::kStageChunks>;
  static constexpr int kStageChunks = Config::kStageChunks;
  static constexpr uint32_t kMatrixBytes = Config::kPanels * SmemTiles<Config>::kPanelBytes;
  static constexpr int kPasses = 2;

  // Hands the task to the consumers, and loads Q.
  BLOCKSIEVE_DEVICE void publish(Task task, const KeyRange& range) {
    const uint32_t phase = task_state_.phase;
    task.chained = has_pending_values_;
    control_.task.wait_empty(phase);
    control_.tasks[phase] = task;
    control_.ranges[phase] = range;
    uint64_t* const full = control_.task.expect_bytes(task.stages > 0 ? kMatrixBytes : 0);
    if (task.stages > 0) tiles_.rows().template start_loading_rows<Config::kPanels>(args_.q, task.queries, full);
  }

  // Loads Kj, and then V(j-1).
  BLOCKSIEVE_DEVICE void load_stage(const gpu::Run& keys) {
    const StageMask<kStageChunks>& mask = control_.scheduled_stages.wait_full(stage_state_);
    StageSource stage{{}, keys.start + keys.count, keys.head, keys.slab};
#pragma unroll
    for (int i = 0; i < kStageChunks; ++i) stage.starts[i] = keys.start + mask.chunks[i].first;
    const uint32_t flags = mask.flags;
    const int slot = acquire_slot();
    control_.masks[slot].flags = flags;
    if (flags != 0) control_.masks[slot] = mask;
    load(args_.k, stage, slot);
    load_pending_values();
    control_.scheduled_stages.pop(stage_state_);
    pending_ = stage;
    has_pending_values_ = true;
  }

  BLOCKSIEVE_DEVICE int acquire_slot() {
    const auto [slot, phase] = ring_.advance();
    control_.slots[slot].wait_empty(phase);
    return slot;
  }

  BLOCKSIEVE_DEVICE void load_pending_values() {
    if (has_pending_values_) load(args_.v, pending_, acquire_slot());
    has_pending_values_ = false;
  }

  BLOCKSIEVE_DEVICE void load(const CUtensorMap& map, const StageSource stage, int slot) {
    const Matrix matrix = tiles_.slot(slot);
    uint64_t* const full = control_.slots[slot].expect_bytes(kMatrixBytes);
#pragma unroll
    for (int i = 0; i < kStageChunks; ++i) {
      const gpu::Run chunk{stage.slab, stage.kv_head, stage.starts[i],
                           std::min(stage.end - stage.starts[i], int{kChunk})};
      matrix.start_loading_chunk<Config::kPanels>(i * kChunk, map, chunk, full);
    }
  }

  const Arguments& args_;
  SmemTiles<Config>& tiles_;
  PipelineControl<Config>& control_;
  PipelineState<1> task_state_;
  PipelineState<kScheduledStages> stage_state_;
  PipelineState<SmemTiles<Config>::kSlots> ring_;
  StageSource pending_{};  // its keys are on their way, and its values are not
  bool has_pending_values_ = false;
};

}  // namespace blocksieve::sm90
