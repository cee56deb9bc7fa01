// A small matrix for each head, stored as the tensor cores read it, which warps multiply by tokens from global memory.
//
// The order of a sum's terms is free, and so is that of a product's columns. So a lane feeds the tensor cores the
// neighbouring channels that it loads, and gets eight neighbouring columns back. No token passes through shared memory.
#pragma once

#include <functional>

#include "cuda/common/tokens/token_rows.cuh"
#include "cuda/video/packed.hpp"
#include "cuda/warp/mma.cuh"

namespace blocksieve::gpu {

// Keeps a token less the mean within the range of its dtype.
inline constexpr float kCentredFactor = 0.5F;

// The lane's first term of a slab, and its first column of a tile.
BLOCKSIEVE_DEVICE int own_eight() { return lane_index() % kQuad * Piece::kChannels; }

// Each of the eight quads gets one of the lane's eight values, joined over all quads.
template <typename Join>
BLOCKSIEVE_DEVICE float join_over_quads(float (&values)[Piece::kChannels], const Join& join) {
#pragma unroll
  for (int level = 1; level <= 3; ++level) {
    const int half = Piece::kChannels >> level;
    const bool is_upper = (lane_index() / kQuad & half) != 0;
#pragma unroll
    for (int i = 0; i < half; ++i) {
      const float lower = values[i];
      const float upper = values[half + i];
      values[i] =
          join(float{is_upper ? upper : lower}, __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, half * kQuad));
    }
  }
  return values[0];
}

BLOCKSIEVE_DEVICE float sum_over_quads(float (&values)[Piece::kChannels]) {
  return join_over_quads(values, std::plus<>());
}

// A lane's channels of its two rows of 16.
template <int kSlabs>
struct Band {
  Piece at[2][kSlabs];

  template <typename Rows>
  BLOCKSIEVE_DEVICE void read(int side, const Rows& rows, int token) {
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) at[side][slab] = rows.read(token, slab * kPackedSide + own_eight());
  }
};

// A lane's columns of a band times a tile.
struct TileAccumulator {
  float steps[kQuad][4];

  [[nodiscard]] BLOCKSIEVE_DEVICE float at(int side, int column) const {
    return steps[column / 2][2 * side + column % 2];
  }
};

// A band in the order in which the tensor cores take it.
template <int kSlabs>
class BandOperand {
 public:
  BLOCKSIEVE_DEVICE explicit BandOperand(const Band<kSlabs>& band) {
    // After a plain copy, ptxas keeps the words where they were loaded, and moves four of them for every product.
    const uint32_t opaque_zero = threadIdx.z;
#pragma unroll
    for (int i = 0; i < 8 * kSlabs; ++i) words_[i / 8][i % 8] = band.at[i % 2][i / 8].words[i / 2 % 4] ^ opaque_zero;
  }

  // `tile` is one of a Packed, or a copy of it. The product is added to `sums`.
  template <typename Element>
  [[nodiscard]] BLOCKSIEVE_DEVICE TileAccumulator times(const Piece* tile, TileAccumulator sums = {}) const {
#pragma unroll
    for (int index = 0; index < kSlabs * kQuad; ++index) {
      const Piece right = tile[index * kWarp + lane_index()];
      multiply_add<Element>(sums.steps[index % kQuad], &words_[index / kQuad][0], &right.words[0]);
      multiply_add<Element>(sums.steps[index % kQuad], &words_[index / kQuad][4], &right.words[2]);
    }
    return sums;
  }

  // Of each of the lane's two rows with the same row of another band. One lane of each quad gets them.
  template <typename Element>
  [[nodiscard]] BLOCKSIEVE_DEVICE float2 row_products(const Band<kSlabs>& other) const {
    float sums[2][4] = {};
#pragma unroll
    for (int i = 0; i < 4 * kSlabs; ++i) {
      multiply_add<Element>(sums[i % 2], &words_[i / 4][i / 2 % 2 * 4], &other.at[i % 2][i / 4].words[i / 2 % 2 * 2]);
    }
    return lane_index() / kQuad % 2 == 0 ? float2{sums[0][0], sums[1][2]} : float2{sums[0][1], sums[1][3]};
  }
  static BLOCKSIEVE_DEVICE bool has_row_products() { return lane_index() % kQuad == lane_index() / kQuad / 2; }

 private:
  uint32_t words_[kSlabs][8];
};

BLOCKSIEVE_DEVICE Piece* tile_at(const Packed& packed, int64_t head, int tile) {
  return static_cast<Piece*>(packed.pieces) + (head * packed.tiles + tile) * packed.slabs * kQuad * kWarp;
}

// By a CTA. `value(term, column)` is asked for padding too.
template <typename Element, typename Value>
BLOCKSIEVE_DEVICE void write_tile(const Packed& packed, int64_t head, int tile, const Value& value) {
  const int group = lane_index() / kQuad;
  const auto warps = static_cast<int>(blockDim.x / kWarp);
  for (auto index = static_cast<int>(threadIdx.x / kWarp); index < packed.slabs * kQuad; index += warps) {
    const int column = tile * kPackedSide + group / 2 * Piece::kChannels + index % kQuad * 2 + group % 2;
    float terms[Piece::kChannels];
#pragma unroll
    for (int i = 0; i < Piece::kChannels; ++i) terms[i] = value(index / kQuad * kPackedSide + own_eight() + i, column);
    tile_at(packed, head, tile)[index * kWarp + lane_index()] = Piece::of<Element>(terms);
  }
}

}  // namespace blocksieve::gpu
