// What ChunkRules make of one chunk, for one tile. One thread sets the mask, and the tile's warps apply it.
#pragma once

#include <cmath>

#include "core/chunks.hpp"
#include "core/walk.hpp"
#include "cuda/warp/fragment.cuh"

namespace blocksieve::gpu {

// The value of the lane that has this lane's place in another quad. The segment mask keeps that place, where
// __shfl_sync would need a register for each quad.
BLOCKSIEVE_DEVICE float from_quad(int quad, float value) {
  constexpr int kSegmentMaskAndLastLane = (kQuad - 1) << 8 | (kWarp - 1);
  asm volatile("shfl.sync.idx.b32 %0, %0, %1, %2, 0xffffffff;"
               : "+f"(value)
               : "r"(quad * kQuad), "n"(kSegmentMaskAndLastLane));
  return value;
}

// Calls `visit(i, term)` for each of the lane's scores of the chunk that starts at column kOffset, with its column's
// term.
//
// Each lane holds the terms of two columns, and shuffles spread them. Lanes that load their own 16 have registers for
// only one load at a time.
template <int kOffset, int kColumns = kChunk, typename Visit>
BLOCKSIEVE_DEVICE void for_each_column(const float (&held)[2], const Visit& visit) {
#pragma unroll
  for (int step = 0; step < kColumns / 8; ++step) {
    const float terms[2] = {from_quad(step, held[0]), from_quad(step, held[1])};
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(kOffset / 2 + 4 * step + i, terms[i % 2]);
  }
}

struct ChunkMask {
  uint64_t present;  // by column of the product
  const float* biases;

  // `padding` is as in Columns; a pooled chunk has none. Gives whether the mask changes any score.
  BLOCKSIEVE_DEVICE bool set(const ChunkRules& rules, const ChunkRules::Head& head, const Walk& walk, int chunk,
                             int padding) {
    const uint64_t keys = rules.present(head, walk.row(), chunk);
    *this = {keys << padding % kChunk, rules.biases_of(head, chunk)};
    return rules.is_pooled(chunk) || ~keys != 0;
  }

  // To the chunk whose scores start at column kOffset. Absent keys have finite scores, so an addition hides them.
  template <int kOffset = 0, int kAllColumns>
  BLOCKSIEVE_DEVICE void apply(Accumulator<kAllColumns>& scores, float inverse_scale) const {
    if (!any_lane(biases != nullptr || ~present != 0)) return;
    for_each_term<kOffset>([&](int i, float term) { scores.at[i] = fmaf(term, inverse_scale, scores.at[i]); });
  }

  // Calls `visit(i, term)` with what is to be added, in base 2, to each of the lane's scores of that chunk.
  template <int kOffset, typename Visit>
  BLOCKSIEVE_DEVICE void for_each_term(const Visit& visit) const {
    const float2 own = own_terms();
    for_each_column<kOffset>({own.x, own.y}, visit);
  }

  // Of the lane's two columns, as `for_each_column` takes them.
  [[nodiscard]] BLOCKSIEVE_DEVICE float2 own_terms() const {
    const float2 pair = biases == nullptr ? float2{} : __ldg(reinterpret_cast<const float2*>(biases) + lane_index());
    const auto own = static_cast<uint32_t>(present >> 2 * lane_index());
    return {(own & 1) != 0 ? pair.x : -INFINITY, (own & 2) != 0 ? pair.y : -INFINITY};
  }
};

}  // namespace blocksieve::gpu
