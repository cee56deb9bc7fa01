#include <numbers>

#include "cuda/common/backward/gradient.cuh"
#include "cuda/common/backward/steps.hpp"
#include "cuda/runtime/kernel.cuh"

namespace blocksieve::gpu {
namespace {

template <typename Element>
__device__ float dot_vectors(const uint4& a, const uint4& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 left = widen<Element>((&a.x)[i]);
    const float2 right = widen<Element>((&b.x)[i]);
    sum = fmaf(left.x, right.x, fmaf(left.y, right.y, sum));
  }
  return sum;
}

// A quad takes a query.
template <typename Element>
BLOCKSIEVE_DEVICE void find_statistics(const Backward& pass, const StatisticsTable& table) {
  for_each_group(int64_t{table.chunks.count()} * kChunk, kQuad, [&](int64_t item) {
    const int row = static_cast<int>(item % kChunk);
    const Tiling::Tile tile = table.chunks.tile(static_cast<int>(item / kChunk));
    const Sequence sequence(pass.visibility, tile.batch);
    const int token = sequence.queries.start + tile.first + row;
    float lse = -INFINITY;
    float delta = 0;
    if (row < tile.rows) {
      lse = *element_at<float>(pass.lse, sequence.slab, tile.head, token);
      const auto* out = reinterpret_cast<const uint4*>(element_at<Element>(
          pass.out, sequence.slab, tile.head, pass.chunks.order_of(sequence.slab, tile.head)[token]));
      const auto* d_out =
          reinterpret_cast<const uint4*>(element_at<Element>(pass.d_out, sequence.slab, tile.head, token));
      const int vectors = ceil_div(pass.dim, 8);
#pragma unroll 4
      for (int vector = lane_index() % kQuad; vector < vectors; vector += kQuad) {
        delta += dot_vectors<Element>(__ldg(out + vector), __ldg(d_out + vector));
      }
    }
    delta = sum_over(kQuad, delta);
    if (lane_index() % kQuad != 0) return;
    const bool sees_keys = lse != -INFINITY;
    if (sees_keys && is_given(pass.d_lse)) delta -= *element_at<float>(pass.d_lse, sequence.slab, tile.head, token);
    Statistics& statistics = table.entries[item / kChunk];
    const int place = table.pads_in_front ? (row + kChunk - tile.rows) % kChunk : row;
    statistics.lse[place] = sees_keys ? lse * std::numbers::log2e_v<float> : INFINITY;
    statistics.delta[place] = sees_keys ? delta : 0;
  });
}

// The first sum of any row of a chunk, in this lane's columns.
__device__ const float* row_sums(const Gradient& gradient, int chunk_number, int row) {
  const int holder = row % 8 * kQuad + lane_index() % kQuad;
  return band_sums(gradient, chunk_number, row / kWarpRows * kWarpRows, 0) + lane_offset(gradient.run, holder) +
         sum_offset(gradient.run, row / 8 % 2 * 2);
}

__device__ float2 load_pair(SumRun run, const float* sums) {
  if (run == SumRun::kFour) return __ldg(reinterpret_cast<const float2*>(sums));
  return {__ldg(sums), __ldg(sums + sum_offset(SumRun::kOne, 1))};
}

__device__ void store_floats(const Accumulator<16>& sums, const Gradient& gradient, const Run& run, int first_channel) {
#pragma unroll
  for (int i = 0; i < Accumulator<16>::kSize; ++i) {
    const int row = row_in_warp(Accumulator<16>::side(i));
    const int channel = first_channel + Accumulator<16>::column(i);
    if (row >= run.count || channel >= gradient.tensor.shape[3]) continue;
    *element_at<float>(gradient.tensor, run.slab, run.head, run.start + row, channel) = sums.at[i] * gradient.factor;
  }
}

// A warp takes 16 rows of a head's first part.
template <typename Element>
BLOCKSIEVE_DEVICE void round_gradient(const Gradient& gradient, Side side, const Visibility& rules) {
  const int per_head = gradient.chunks.per_head();
  const int64_t part_floats = int64_t{per_head} * kChunk * gradient.width;
  for_each_warp(int64_t{gradient.chunks.count()} / gradient.parts * kChunkBands, [&](int64_t band) {
    const auto chunk = static_cast<int>(band / kChunkBands);
    const int number = chunk / per_head * gradient.parts * per_head + chunk % per_head;
    const int row = static_cast<int>(band % kChunkBands) * kWarpRows;
    const Tiling::Tile tile = gradient.chunks.tile(number);
    if (row >= tile.rows) return;
    const Sequence sequence(rules, tile.batch);
    const int start = (side == Side::kKeys ? sequence.keys : sequence.queries).start + tile.first + row;
    const Run run{static_cast<int>(sequence.slab), tile.head / gradient.parts, start, tile.rows - row};
    const int padding = gradient.pads_in_front ? kChunk - tile.rows : 0;
    const float* rows[2];
#pragma unroll
    for (int own = 0; own < 2; ++own)
      rows[own] = row_sums(gradient, number, (row + row_in_warp(own) + padding) % kChunk);
#pragma unroll 4
    for (int channel = 0; channel < gradient.width; channel += 16) {
      Accumulator<16> total;
      total.clear();
      for (int part = 0; part < gradient.parts; ++part) {
#pragma unroll
        for (int i = 0; i < Accumulator<16>::kSize; i += 2) {
          const float2 pair = load_pair(gradient.run, rows[Accumulator<16>::side(i)] + part * part_floats +
                                                          channel * kWarpRows + sum_offset(gradient.run, i / 4 * 4));
          total.at[i] += pair.x;
          total.at[i + 1] += pair.y;
        }
      }
      if constexpr (std::is_same_v<Element, float>) {
        store_floats(total, gradient, run, channel);
      } else {
        store_rounded<Element>(total, gradient.factor, Tokens::of(gradient.tensor, run), channel);
      }
    }
  });
}

}  // namespace

#define BACKWARD_STATISTICS(name, dtype)                                           \
  extern "C" __global__ void name(const __grid_constant__ Backward pass,           \
                                  const __grid_constant__ StatisticsTable table) { \
    find_statistics<ElementOf<dtype>>(pass, table);                                \
  }
BLOCKSIEVE_DEFINE_KERNELS(kBackwardStatistics, BLOCKSIEVE_BACKWARD_STATISTICS, BACKWARD_STATISTICS);

#define BACKWARD_ROUND_GRADIENT(name, dtype)                                            \
  extern "C" __global__ void name(const __grid_constant__ Gradient gradient, Side side, \
                                  const __grid_constant__ Visibility rules) {           \
    round_gradient<ElementOf<dtype>>(gradient, side, rules);                            \
  }
BLOCKSIEVE_DEFINE_KERNELS(kRoundGradient, BLOCKSIEVE_BACKWARD_ROUND_GRADIENT, BACKWARD_ROUND_GRADIENT);

// A warp takes a square of 32 rows and one word.
extern "C" __global__ void sieve_mask_transpose(const Mask mask, const Mask transposed) {
  for_each_warp(count_squares(mask, transposed), [&](int64_t square) {
    const auto [plane, row_word, word] = RowIndex::of(square, mask_words(transposed), mask_words(mask));
    const int64_t row = row_word * kWordBits + lane_index();
    const uint32_t bits = row < mask.shape[2] ? mask.bits[(plane * mask.shape[2] + row) * mask_words(mask) + word] : 0;
    uint32_t own = 0;
    for (int bit = 0; bit < kWordBits; ++bit) {
      const uint32_t column_bits = lanes_where((bits >> bit & 1) != 0);
      if (bit == lane_index()) own = column_bits;
    }
    if (const int column = word * kWordBits + lane_index(); column < mask.shape[3]) {
      transposed.bits[(plane * mask.shape[3] + column) * mask_words(transposed) + row_word] = own;
    }
  });
}
BLOCKSIEVE_CHECK_KERNEL(kMaskTranspose, sieve_mask_transpose);

}  // namespace blocksieve::gpu
