// The one thread that fills an 8-bit pipeline's ring with the stages that the scout has found.
#pragma once

#include "cuda/sm90/eight_bit/pipeline.cuh"

namespace blocksieve::sm90::eight_bit {

template <typename Config>
BLOCKSIEVE_DEVICE void load_stage(const Quantized& from, const uint32_t (&chunks)[Config::kStageChunks],
                                  Pipeline<Config>& pipeline, int slot) {
  constexpr uint32_t kChunkBytes = Pipeline<Config>::kChunkBytes;
  constexpr uint32_t kStepBytes = kKeyGroups * sizeof(float);
  uint64_t* const filled = pipeline.handovers[slot].fill(Config::kStageChunks * (2 * kChunkBytes + kStepBytes));
#pragma unroll
  for (int i = 0; i < Config::kStageChunks; ++i) {
    const auto copy = [&, chunk = uint64_t{chunks[i]}](void* to, const void* all, uint32_t bytes) {
      ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, to, static_cast<const std::byte*>(all) + chunk * bytes,
                         bytes, filled);
    };
    copy(pipeline.slots[slot].keys[i], from.keys, kChunkBytes);
    copy(pipeline.slots[slot].values[i], from.values, kChunkBytes);
    copy(pipeline.key_steps[slot][i], from.key_steps, kStepBytes);
  }
}

template <typename Config>
BLOCKSIEVE_DEVICE void load_stages(const Quantized& from, Pipeline<Config>& pipeline) {
  Cursor<Pipeline<Config>::kSlots> ring;
#pragma unroll 1
  for (Cursor<Pipeline<Config>::kLegs> place;; pipeline.legs.discard(place)) {
    const auto& leg = pipeline.legs.await_message(place);
    const int stages = leg.stages;
    if (stages == 0) return;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      const auto [slot, parity] = ring.take();
      const uint32_t kinds = leg.edges[stage].kinds;
      pipeline.handovers[slot].await_release(parity);
      pipeline.edges[slot].kinds = kinds;
      if (kinds != 0) pipeline.edges[slot] = leg.edges[stage];
      load_stage(from, leg.chunks[stage], pipeline, slot);
    }
  }
}

}  // namespace blocksieve::sm90::eight_bit
