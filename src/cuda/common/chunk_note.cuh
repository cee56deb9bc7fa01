// What ChunkRules make of one chunk, for one tile. One thread takes the note, and the tile's warps apply it.
#pragma once

#include <cmath>

#include "core/chunks.hpp"
#include "core/walk.hpp"
#include "cuda/common/fragment.cuh"

namespace blocksieve::gpu {

struct ChunkNote {
  uint64_t present;  // by column of the product
  const float* biases;

  // `padding` is as in Columns; a pooled chunk has none. Gives whether the note changes any score.
  BLOCKSIEVE_DEVICE bool take(const ChunkRules& rules, int batch, int kv_head, const Walk& walk, int chunk,
                              int padding) {
    const uint64_t keys = rules.present(batch, kv_head, walk.row(), chunk);
    *this = {keys << padding % kChunk, rules.biases_of(batch, kv_head, chunk)};
    return rules.is_pooled(chunk) || ~keys != 0;
  }

  // To the chunk whose scores start at column kOffset.
  template <int kOffset = 0, int kAllColumns>
  BLOCKSIEVE_DEVICE void apply(Sums<kAllColumns>& scores, float inverse_scale) const {
    apply_half<kOffset, 0>(scores, inverse_scale);
    apply_half<kOffset, kHalf>(scores, inverse_scale);
  }

 private:
  static constexpr int kHalf = kChunk / 2;

  // A branch for each half of the columns keeps ptxas from starting more loads than it has registers for. Absent keys
  // have finite scores, so an addition hides them.
  template <int kOffset, int kFirst, int kAllColumns>
  BLOCKSIEVE_DEVICE void apply_half(Sums<kAllColumns>& scores, float inverse_scale) const {
    const auto keys = static_cast<uint32_t>(present >> kFirst);
    if (!any_lane(biases != nullptr || ~keys != 0)) return;
    const uint32_t own = keys >> scores.column(0);
#pragma unroll
    for (int step = 0; step < kHalf / 8; ++step) {
      const int column = kFirst + scores.column(4 * step);
      const float2 pair = biases == nullptr ? float2{} : __ldg(reinterpret_cast<const float2*>(biases + column));
      const float terms[2] = {(own >> 8 * step & 1) != 0 ? pair.x : -INFINITY,
                              (own >> 8 * step & 2) != 0 ? pair.y : -INFINITY};
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& score = scores.at[(kOffset + kFirst) / 2 + 4 * step + i];
        score = fmaf(terms[i % 2], inverse_scale, score);
      }
    }
  }
};

}  // namespace blocksieve::gpu
