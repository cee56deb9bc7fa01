// The one thread that fills an 8-bit pipeline's ring with the stages that the scheduler has found.
#pragma once

#include "cuda/sm90/forward_8bit/pipeline.cuh"

namespace blocksieve::sm90::eight_bit {

template <typename Config>
BLOCKSIEVE_DEVICE void load_stage(const Quantized& from, const uint32_t (&chunks)[Config::kStageChunks],
                                  Pipeline<Config>& pipeline, int slot) {
  constexpr uint32_t kChunkBytes = Pipeline<Config>::kChunkBytes;
  constexpr uint32_t kStepBytes = kKeyGroups * sizeof(float);
  uint64_t* const full =
      pipeline.slot_barriers[slot].expect_bytes(Config::kStageChunks * (2 * kChunkBytes + kStepBytes));
#pragma unroll
  for (int i = 0; i < Config::kStageChunks; ++i) {
    const auto copy = [&, chunk = uint64_t{chunks[i]}](void* to, const void* all, uint32_t bytes) {
      ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, to, static_cast<const std::byte*>(all) + chunk * bytes,
                         bytes, full);
    };
    copy(pipeline.slots[slot].keys[i], from.keys, kChunkBytes);
    copy(pipeline.slots[slot].values[i], from.values, kChunkBytes);
    copy(pipeline.key_steps[slot][i], from.key_steps, kStepBytes);
  }
}

// Makes the sum columns of a slot that is free fit its next chunks. `marks` has a bit for each place whose last was
// pooled.
template <typename Config>
BLOCKSIEVE_DEVICE void mark_pooled(const StageMask<Config::kStageChunks>& mask, Pipeline<Config>& pipeline, int slot,
                                   uint32_t& marks) {
#pragma unroll 1
  for (int i = 0; i < Config::kStageChunks; ++i) {
    const uint32_t mark = 1U << (slot * Config::kStageChunks + i);
    const bool is_pooled = mask.chunk_masks[i].biases != nullptr;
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
BLOCKSIEVE_DEVICE void produce(const Quantized& from, Pipeline<Config>& pipeline) {
  PipelineState<Pipeline<Config>::kSlots> ring;
  uint32_t marks = 0;
#pragma unroll 1
  for (PipelineState<Pipeline<Config>::kBatches> place;; pipeline.batches.pop(place)) {
    const auto& batch = pipeline.batches.wait_full(place);
    const int stages = batch.stages;
    if (stages == 0) return;
#pragma unroll 1
    for (int stage = 0; stage < stages; ++stage) {
      const auto [slot, phase] = ring.advance();
      const uint32_t flags = batch.masks[stage].flags;
      pipeline.slot_barriers[slot].wait_empty(phase);
      pipeline.masks[slot].flags = flags;
      if (flags != 0) pipeline.masks[slot] = batch.masks[stage];
      if ((flags | marks) != 0) mark_pooled(batch.masks[stage], pipeline, slot, marks);
      load_stage(from, batch.chunks[stage], pipeline, slot);
    }
  }
}

}  // namespace blocksieve::sm90::eight_bit
