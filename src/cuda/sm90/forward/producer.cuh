// The one thread that feeds a pipeline: it starts the loads of what the scout has found.
#pragma once

#include "cuda/sm90/forward/forward.hpp"
#include "cuda/sm90/forward/pipeline.cuh"

namespace blocksieve::sm90 {

template <typename Config>
class Producer {
 public:
  BLOCKSIEVE_DEVICE Producer(const Arguments& arguments, ForwardMemory<Config>& shared, int pipeline)
      : args_(arguments), arena_(shared.arenas[pipeline]), signals_(shared.signals[pipeline]) {}

  BLOCKSIEVE_DEVICE void run() {
#pragma unroll 1
    for (int passes = 0; passes < kPasses;) {
      const auto& [task, range, all_keys] = signals_.next_task.await_message(task_place_);
      const gpu::Run keys = all_keys;
      const int stages = task.stages;
      const bool occupies_all = stages > 0 && task.queries.count > Config::kRows - kConsumerRows;
      if (!occupies_all) load_owed_values();
      publish(task, range);
      signals_.next_task.discard(task_place_);
#pragma unroll 1
      for (int stage = 0; stage < stages; ++stage) feed_stage(keys);
      if (!occupies_all) load_owed_values();
      if (stages == Task::kEnd) ++passes;
    }
  }

 private:
  using Stage = sm90::Stage<Config::kStageChunks>;
  static constexpr int kStageChunks = Config::kStageChunks;
  static constexpr uint32_t kMatrixBytes = Config::kPanels * Arena<Config>::kPanelBytes;
  static constexpr int kPasses = 2;

  BLOCKSIEVE_DEVICE void publish(Task task, const KeyRange& range) {
    const uint32_t parity = task_place_.parity;
    task.chained = owes_values_;
    signals_.task.await_release(parity);
    signals_.tasks[parity] = task;
    signals_.ranges[parity] = range;
    uint64_t* const filled = signals_.task.fill(task.stages > 0 ? kMatrixBytes : 0);
    if (task.stages > 0) arena_.rows().template start_loading_rows<Config::kPanels>(args_.q, task.queries, filled);
  }

  BLOCKSIEVE_DEVICE void feed_stage(const gpu::Run& keys) {
    const Edge<kStageChunks>& edge = signals_.next_stages.await_message(stage_place_);
    Stage stage{{}, keys.start + keys.count, keys.head, keys.slab};
#pragma unroll
    for (int i = 0; i < kStageChunks; ++i) stage.starts[i] = keys.start + edge.chunks[i].first;
    const uint32_t kinds = edge.kinds;
    const int slot = claim_slot();
    signals_.edges[slot].kinds = kinds;
    if (kinds != 0) signals_.edges[slot] = edge;
    load(args_.k, stage, slot);
    load_owed_values();
    signals_.next_stages.discard(stage_place_);
    owed_ = stage;
    owes_values_ = true;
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
  Cursor<1> task_place_;
  Cursor<kScoutedStages> stage_place_;
  Cursor<Arena<Config>::kSlots> ring_;
  Stage owed_{};  // its keys are on their way, and its values are not
  bool owes_values_ = false;
};

}  // namespace blocksieve::sm90
