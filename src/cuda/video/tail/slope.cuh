// The product with the slope, for the term of core/slope.hpp and for its gradients.
#pragma once

#include "cuda/video/packed.cuh"
#include "video/stages/moments.hpp"

namespace blocksieve::gpu {

// Zero for padding. `head` is a key head.
template <typename Element>
BLOCKSIEVE_DEVICE float slope_entry(const Tilting& job, const RowIndex& head, int row, int column) {
  const bool exists = row < job.dim() && column < job.dim();
  return exists ? static_cast<float>(*element_at<Element>(job.slope.matrix, head.batch, head.head, row, column)) : 0.0F;
}

// The lane's columns of u in one tile, for its two queries. It is scale * query slope - probe slope, so that the query
// goes to the tensor cores as it is.
template <typename Element, int kSlabs>
BLOCKSIEVE_DEVICE void find_u(float (&u)[2][Piece::kChannels], const BandOperand<kSlabs>& queries, float scale,
                              const Packed& slopes, const float* of_probes, int64_t kv_head, int tile) {
  const TileAccumulator sums = queries.template times<Element>(tile_at(slopes, kv_head, tile));
  const Channels of_probe =
      *reinterpret_cast<const Channels*>(of_probes + kv_head * kMaxDim + tile * kPackedSide + own_eight());
#pragma unroll
  for (int i = 0; i < 2 * Piece::kChannels; ++i) {
    const int side = i / Piece::kChannels;
    const int column = i % Piece::kChannels;
    u[side][column] = fmaf(scale, sums.at(side, column), -of_probe.at[column]);
  }
}

}  // namespace blocksieve::gpu
