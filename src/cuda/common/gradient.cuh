// A warp's steps of the backward pass, other than its products. See backward.hpp for the formulas.
//
// On a tile of queries the matrices are as the formulas have them; on a tile of keys they are transposed.
#pragma once

#include "cuda/common/backward.hpp"
#include "cuda/common/softmax.cuh"
#include "cuda/common/tokens.cuh"

namespace blocksieve::gpu {

// A lane's values of lse or delta, one for each element of a fragment. The fragment's first query has the place
// `first`.
template <Side kSide>
class PerQuery;

template <>
class PerQuery<Side::kQueries> {
 public:
  PerQuery() = default;
  BLOCKSIEVE_DEVICE PerQuery(const float (&values)[kChunk], int first)
      : rows_{values[(first + row_in_warp(0)) & (kChunk - 1)], values[(first + row_in_warp(1)) & (kChunk - 1)]} {}
  // Of elements i and i + 1.
  [[nodiscard]] BLOCKSIEVE_DEVICE float2 pair(int i) const { return {rows_[i / 2 % 2], rows_[i / 2 % 2]}; }

 private:
  float rows_[2];
};

template <>
class PerQuery<Side::kKeys> {
 public:
  BLOCKSIEVE_DEVICE PerQuery(const float (&values)[kChunk], int first)
      : pairs_(reinterpret_cast<const float2*>(values + first) + lane_index() % kQuad) {}
  [[nodiscard]] BLOCKSIEVE_DEVICE float2 pair(int i) const { return pairs_[i / 4 * kQuad]; }

 private:
  const float2* pairs_;
};

// Turns scores into P. `scale` includes log2(e).
template <int kColumns, Side kSide>
BLOCKSIEVE_DEVICE void recall_weights(Sums<kColumns>& scores, float scale, const PerQuery<kSide>& lse) {
#pragma unroll
  for (int i = 0; i < scores.kSize; i += 2) {
    const float2 offset = lse.pair(i);
    scores.at[i] = fast_exp2(fmaf(scores.at[i], scale, -offset.x));
    scores.at[i + 1] = fast_exp2(fmaf(scores.at[i + 1], scale, -offset.y));
  }
}

// Turns P into dS.
template <int kColumns, Side kSide>
BLOCKSIEVE_DEVICE void differentiate(Sums<kColumns>& weights, const Sums<kColumns>& d_weights,
                                     const PerQuery<kSide>& delta) {
#pragma unroll
  for (int i = 0; i < weights.kSize; i += 2) {
    const float2 offset = delta.pair(i);
    weights.at[i] *= d_weights.at[i] - offset.x;
    weights.at[i + 1] *= d_weights.at[i + 1] - offset.y;
  }
}

// Likewise, once P has been rounded. Only bf16 has the range to hold dP - delta.
template <typename Element, int kColumns, Side kSide>
BLOCKSIEVE_DEVICE void differentiate(Operand<Element, kColumns>& weights, const Sums<kColumns>& d_weights,
                                     const PerQuery<kSide>& delta) {
#pragma unroll
  for (int i = 0; i < d_weights.kSize; i += 2) {
    const float2 offset = delta.pair(i);
    const float2 excess{d_weights.at[i] - offset.x, d_weights.at[i + 1] - offset.y};
    uint32_t& word = weights.at[i / 2];
    if constexpr (kIsHalf<Element>) {
      const float2 weight = widen<Element>(word);
      word = narrow<Element>(weight.x * excess.x, weight.y * excess.y);
    } else {
      const __nv_bfloat162 product =
          __hmul2(reinterpret_cast<const __nv_bfloat162&>(word), __float22bfloat162_rn(excess));
      word = reinterpret_cast<const uint32_t&>(product);
    }
  }
}

// The sums of 16 rows lie as a warp holds them: a run of elements from each lane, and then the next run. A run is what
// one atomic instruction can add.
#if __CUDA_ARCH__ >= 900
inline constexpr int kSumRun = 4;
#else
inline constexpr int kSumRun = 1;
#endif

// Of a lane's element `i`, from its first.
BLOCKSIEVE_DEVICE constexpr int sum_offset(int i) { return i / kSumRun * kSumRun * kWarp + i % kSumRun; }

// The first sum of the 16 rows from `row` on, counted from the start of a chunk.
BLOCKSIEVE_DEVICE float* band_sums(const Gradient& gradient, int chunk_number, int row, int channel) {
  return gradient.sums + (int64_t{chunk_number} * kChunk + row) * gradient.width + channel * kWarpRows;
}

// The lane's first of those.
BLOCKSIEVE_DEVICE float* lane_sums(const Gradient& gradient, int chunk_number, int row, int channel) {
  return band_sums(gradient, chunk_number, row, channel) + lane_index() * kSumRun;
}

// Adds a run of elements atomically.
BLOCKSIEVE_DEVICE void add_run(float* sums, const float* run) {
#if __CUDA_ARCH__ >= 900
  asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
               :
               : "l"(sums), "f"(run[0]), "f"(run[1]), "f"(run[2]), "f"(run[3]));
#else
  asm volatile("red.global.add.f32 [%0], %1;" : : "l"(sums), "f"(run[0]));
#endif
}

template <typename Element, int kColumns>
BLOCKSIEVE_DEVICE void store_rounded(Sums<kColumns>& sums, float factor, const Tokens& tokens, int first_channel = 0) {
  Operand<Element, kColumns> rows;
  sums.scale_rows({factor, factor});
  rows.round_from(sums);
  tokens.store(rows, first_channel);
}

// Stores the warp's 16 rows of a gradient, from `row` of the tile on.
template <typename Element, Side kSide, int kDim>
BLOCKSIEVE_DEVICE void store_gradient(const Gradient& gradient, const Tiling::Tile& tile, const Sequence& sequence,
                                      int row, Sums<kDim>& sums) {
  if (row >= tile.rows) return;
  const int start = (kSide == Side::kKeys ? sequence.keys : sequence.queries).start;
  if (kSide == Side::kQueries || gradient.sums == nullptr) {
    const Run run{static_cast<int>(sequence.slab), tile.head, start + tile.first + row, tile.rows - row};
    store_rounded<Element>(sums, gradient.factor, Tokens::of(gradient.tensor, run));
    return;
  }
  float* const part =
      lane_sums(gradient, gradient.chunks.first_tile(tile.batch, tile.head, start), tile.first + row, 0);
#pragma unroll
  for (int i = 0; i < sums.kSize; ++i) {
    if (2 * i / Gradient::kWidthUnit * Gradient::kWidthUnit < gradient.width) part[sum_offset(i)] = sums.at[i];
  }
}

}  // namespace blocksieve::gpu
