// The one thread that fills an 8-bit pipeline's ring with the stages that the scout has found.
#pragma once

#include "cuda/sm90/forward_8bit/pipeline.cuh"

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

// Makes the sum columns of a slot that is free fit its next chunks. `marks` has a bit for each place whose last was
// pooled.
template <typename Config>
BLOCKSIEVE_DEVICE void mark_pooled(const Edge<Config::kStageChunks>& edge, Pipeline<Config>& pipeline, int slot,
                                   uint32_t& marks) {
#pragma unroll 1
  for (int i = 0; i < Config::kStageChunks; ++i) {
    const uint32_t mark = 1U << (slot * Config::kStageChunks + i);
    const bool is_pooled = edge.notes[i].biases != nullptr;
    if (is_pooled == ((marks & mark) != 0)) continue;
    marks ^= mark;
    const uint32_t word = is_pooled ? gpu::kFourOnes : 0;
#pragma unroll
    for (uint32_t byte = pipeline.kFirstPooledByte; byte < kAtomBytes; byte += sizeof(uint4)) {
      reinterpret_cast<uint4&>(pipeline.slots[slot].values[i][pipeline.kChunkBytes + byte]) = {word, word, word, word};
    }
    ptx::fence_proxy_async(ptx::space_shared);
  }
}

template <typename Config>
BLOCKSIEVE_DEVICE void load_stages(const Quantized& from, Pipeline<Config>& pipeline) {
  Cursor<Pipeline<Config>::kSlots> ring;
  uint32_t marks = 0;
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
      if ((kinds | marks) != 0) mark_pooled(leg.edges[stage], pipeline, slot, marks);
      load_stage(from, leg.chunks[stage], pipeline, slot);
    }
  }
}

}  // namespace blocksieve::sm90::eight_bit
