// A consumer warp's end of a pipeline.
#pragma once

#include "cuda/sm90/forward/pipeline.cuh"

namespace blocksieve::sm90 {

template <typename Config>
class Intake {
 public:
  // `warp` counts over both consumers.
  BLOCKSIEVE_DEVICE Intake(ForwardMemory<Config>& shared, uint32_t warp)
      : shared_(shared),
        consumer_(warp / kConsumerWarps),
        pipeline_(Config::kPipelines == 1 ? 0 : consumer_),
        warp_(static_cast<int>(warp % (Config::kSharers * kConsumerWarps))) {}

  [[nodiscard]] BLOCKSIEVE_DEVICE int consumer() const { return static_cast<int>(consumer_); }
  // The shuffle keeps ptxas from holding the addresses that follow from this in registers, across the main loop.
  [[nodiscard]] BLOCKSIEVE_DEVICE int warp_in_tile() const { return gpu::uniform(warp_); }
  [[nodiscard]] BLOCKSIEVE_DEVICE Matrix rows() const { return shared_.arenas[pipeline_].rows(); }
  [[nodiscard]] BLOCKSIEVE_DEVICE Signals<Config>& signals() const { return shared_.signals[pipeline_]; }

  BLOCKSIEVE_DEVICE void await_task() { signals().task.await_fill(tasks_++ % 2); }
  [[nodiscard]] BLOCKSIEVE_DEVICE const Task& task() const { return signals().tasks[(tasks_ - 1) % 2]; }
  [[nodiscard]] BLOCKSIEVE_DEVICE const KeyRange& range() const { return signals().ranges[(tasks_ - 1) % 2]; }
  [[nodiscard]] BLOCKSIEVE_DEVICE const Task& task_before() const { return signals().tasks[tasks_ % 2]; }
  BLOCKSIEVE_DEVICE void release_task() const { signals().task.release(); }

  BLOCKSIEVE_DEVICE int await_slot() {
    const auto [slot, parity] = ring_.take();
    signals().slots[slot].await_fill(parity);
    return slot;
  }
  [[nodiscard]] BLOCKSIEVE_DEVICE Matrix matrix(int slot) const { return shared_.arenas[pipeline_].slot(slot); }
  [[nodiscard]] BLOCKSIEVE_DEVICE const Edge<Config::kStageChunks>& edge(int slot) const {
    return signals().edges[slot];
  }
  BLOCKSIEVE_DEVICE void release_slot(int slot) const { signals().slots[slot].release(); }

 private:
  ForwardMemory<Config>& shared_;
  uint32_t consumer_;
  uint32_t pipeline_;
  int warp_;
  Cursor<Arena<Config>::kSlots> ring_;
  uint32_t tasks_ = 0;  // received so far
};

}  // namespace blocksieve::sm90
