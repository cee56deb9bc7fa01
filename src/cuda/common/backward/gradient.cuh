// A warp's steps of the backward pass, other than its products. See backward.hpp for the formulas.
//
// On a tile of queries the matrices are as the formulas have them; on a tile of keys they are transposed.
#pragma once

#include "cuda/common/backward/backward.hpp"
#include "cuda/common/softmax.cuh"
#include "cuda/common/tokens/tokens.cuh"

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
BLOCKSIEVE_DEVICE void recompute_weights(Accumulator<kColumns>& scores, float scale, const PerQuery<kSide>& lse) {
#pragma unroll
  for (int i = 0; i < scores.kSize; i += 2) {
    const float2 offset = lse.pair(i);
    scores.at[i] = fast_exp2(fmaf(scores.at[i], scale, -offset.x));
    scores.at[i + 1] = fast_exp2(fmaf(scores.at[i + 1], scale, -offset.y));
  }
}

// Turns P into dS.
template <int kColumns, Side kSide>
BLOCKSIEVE_DEVICE void softmax_backward(Accumulator<kColumns>& weights, const Accumulator<kColumns>& d_weights,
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
BLOCKSIEVE_DEVICE void softmax_backward(Operand<Element, kColumns>& weights, const Accumulator<kColumns>& d_weights,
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

// Of a lane's element `i`, from its first.
BLOCKSIEVE_DEVICE constexpr int sum_offset(SumRun run, int i) {
  return i / 4 * 4 * kWarp + i % 4 * (run == SumRun::kFour ? 1 : kWarp);
}

// The first sum of the 16 rows from `row` on, counted from the start of a chunk.
BLOCKSIEVE_DEVICE float* band_sums(const Gradient& gradient, int chunk_number, int row, int channel) {
  return gradient.sums + (int64_t{chunk_number} * kChunk + row) * gradient.width + channel * kWarpRows;
}

// Of a lane's first sum, from the first of its 16 rows.
BLOCKSIEVE_DEVICE int lane_offset(SumRun run, int lane) { return lane * static_cast<int>(run); }

// Adds four of a lane's elements atomically. `sums` is the place of the first.
// NOLINTNEXTLINE(readability-non-const-parameter): the instruction writes `sums`
BLOCKSIEVE_DEVICE void add_four(SumRun run, float* sums, const float* terms) {
#if __CUDA_ARCH__ >= 900
  // Predicates, because ptxas spills registers around a branch.
  asm volatile(
      "{ .reg .pred four; setp.eq.u32 four, %5, 4; @four red.global.add.v4.f32 [%0], {%1, %2, %3, %4};"
      " @!four red.global.add.f32 [%0], %1; @!four red.global.add.f32 [%0 + 128], %2;"
      " @!four red.global.add.f32 [%0 + 256], %3; @!four red.global.add.f32 [%0 + 384], %4; }"
      :
      : "l"(sums), "f"(terms[0]), "f"(terms[1]), "f"(terms[2]), "f"(terms[3]), "r"(static_cast<int>(run)));
#else
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    asm volatile("red.global.add.f32 [%0], %1;" : : "l"(sums + sum_offset(run, i)), "f"(terms[i]));
  }
#endif
}

template <typename Element, int kColumns>
BLOCKSIEVE_DEVICE void store_rounded(Accumulator<kColumns>& sums, float factor, const Tokens& tokens,
                                     int first_channel = 0) {
  Operand<Element, kColumns> rows;
  sums.scale_rows({factor, factor});
  rows.round_from(sums);
  tokens.store(rows, first_channel);
}

// Stores the warp's 16 rows of a gradient, from `row` of the tile on.
template <typename Element, Side kSide, int kDim>
BLOCKSIEVE_DEVICE void store_gradient(const Gradient& gradient, const Tiling::Tile& tile, const Sequence& sequence,
                                      int row, Accumulator<kDim>& sums) {
  if (row >= tile.rows) return;
  const int start = (kSide == Side::kKeys ? sequence.keys : sequence.queries).start;
  if (kSide == Side::kQueries || gradient.sums == nullptr) {
    const Run run{static_cast<int>(sequence.slab), tile.head, start + tile.first + row, tile.rows - row};
    store_rounded<Element>(sums, gradient.factor, Tokens::of(gradient.tensor, run));
    return;
  }
  float* const part =
      band_sums(gradient, gradient.chunks.first_tile(tile.batch, tile.head, start), tile.first + row, 0) +
      lane_offset(kRunOfKeys, fresh_lane_index());
#pragma unroll
  for (int i = 0; i < sums.kSize; ++i) {
    if (2 * i / Gradient::kWidthUnit * Gradient::kWidthUnit < gradient.width)
      part[sum_offset(kRunOfKeys, i)] = sums.at[i];
  }
}

// Likewise for the biases of pooled keys, from the lane's part of each row's sum of dS.
template <typename Element>
BLOCKSIEVE_DEVICE void store_d_biases(const Gradient& gradient, const Tiling::Tile& tile, const Sequence& sequence,
                                      int row, const float (&sums)[2]) {
  using Column = Accumulator<Gradient::kWidthUnit>;
  Column column;
  const float totals[2] = {sum_over(kQuad, sums[0]), sum_over(kQuad, sums[1])};
#pragma unroll
  for (int i = 0; i < Column::kSize; ++i) column.at[i] = totals[Column::side(i)];
  store_gradient<Element, Side::kKeys>(gradient, tile, sequence, row, column);
}

}  // namespace blocksieve::gpu
