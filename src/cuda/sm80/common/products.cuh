// A warp's matrix products, on mma.sync. A warp has kBands runs of 16 rows, which share each read of the right operand.
#pragma once

#include "core/mask.hpp"
#include "cuda/common/softmax.cuh"
#include "cuda/sm80/common/tile.cuh"
#include "cuda/warp/mma.cuh"

namespace blocksieve::sm80 {

using gpu::multiply_add;

// For 16 columns of `sums`, from `column` on.
template <typename Element, int kColumns>
BLOCKSIEVE_DEVICE void multiply_add_twice(gpu::Accumulator<kColumns>& sums, int column, const uint32_t* left,
                                          const uint32_t (&right)[4]) {
  multiply_add<Element>(&sums.at[column / 2], left, &right[0]);
  multiply_add<Element>(&sums.at[column / 2 + 4], left, &right[2]);
}

// Beside skipping padding, a branch on this keeps ptxas from starting on all columns at once, and spilling.
BLOCKSIEVE_DEVICE bool is_padding(int channel, int dim) { return channel % 32 == 0 && channel >= dim; }

// scores += rows of `left`, from `first_channel` on, times the transpose of `right`, which has kPanel channels. Both
// are a tile's Squares: by columns, and by rows.
template <typename Element, int kPanel, int kBands, int kColumns, typename Left, typename Right>
BLOCKSIEVE_DEVICE void add_gemm_nt(gpu::Accumulator<kColumns> (&scores)[kBands], Left left, int first_row,
                                   int first_channel, Right right) {
#pragma unroll
  for (int channel = 0; channel < kPanel; channel += 16) {
    uint32_t rows[kBands][4];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      left.template read<false>(first_row + band * gpu::kWarpRows, first_channel + channel, rows[band]);
    }
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      uint32_t columns[4];
      right.template read<false>(column, channel, columns);
#pragma unroll
      for (int band = 0; band < kBands; ++band) multiply_add_twice<Element>(scores[band], column, rows[band], columns);
    }
  }
}

// scores = rows of `left` times the transpose of `right`
template <typename Element, int kBands, int kRows, int kColumns, int kDim>
BLOCKSIEVE_DEVICE void gemm_nt(gpu::Accumulator<kColumns> (&scores)[kBands], const Tile<kRows, kDim>& left,
                               int first_row, const Tile<kColumns, kDim>& right) {
#pragma unroll
  for (int band = 0; band < kBands; ++band) scores[band].clear();
  add_gemm_nt<Element, kDim>(scores, left.by_columns(gpu::lane_index()), first_row, 0,
                             right.by_rows(gpu::lane_index()));
}

// sums += weights times `right`
template <typename Element, int kBands, int kTerms, int kDim>
BLOCKSIEVE_DEVICE void add_gemm_nn(gpu::Accumulator<kDim> (&sums)[kBands],
                                   const gpu::Operand<Element, kTerms> (&weights)[kBands],
                                   const Tile<kTerms, kDim>& right, int dim) {
#pragma unroll
  for (int channel = 0; channel < kDim; channel += 16) {
    if (is_padding(channel, dim)) break;
#pragma unroll
    for (int term = 0; term < kTerms; term += 16) {
      uint32_t columns[4];
      right.template read_by_columns<true>(term, channel, columns);
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        multiply_add_twice<Element>(sums[band], channel, &weights[band].at[term / 4], columns);
      }
    }
  }
}

// sums = the transpose of `left` times the columns of `right` from `first_channel` on
template <typename Element, int kBands, int kColumns, int kTerms, int kLeftColumns, int kDim>
BLOCKSIEVE_DEVICE void gemm_tn(gpu::Accumulator<kColumns> (&sums)[kBands], const Tile<kTerms, kLeftColumns>& left,
                               const Tile<kTerms, kDim>& right, int first_channel) {
#pragma unroll
  for (int band = 0; band < kBands; ++band) sums[band].clear();
#pragma unroll
  for (int term = 0; term < kTerms; term += 16) {
    uint32_t columns[kColumns / 16][4];
#pragma unroll
    for (int column = 0; column < kColumns; column += 16) {
      right.template read_by_columns<true>(term, first_channel + column, columns[column / 16]);
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      uint32_t rows[4];
      left.template read_by_rows<true>(term, band * gpu::kWarpRows, rows);
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        multiply_add_twice<Element>(sums[band], column, rows, columns[column / 16]);
      }
    }
  }
}

// out = out times factors + weights times a matrix, for kColumns of `out`, from `first_column` on. `read(key, words)`
// gives 16 rows of the right operand. A chunk is summed apart, because the tensor cores round toward zero and a long
// row would shrink.
template <int kColumns, typename Element, int kBands, int kAllColumns, typename Read>
BLOCKSIEVE_DEVICE void add_pv_columns(gpu::Accumulator<kAllColumns> (&out)[kBands], int first_column,
                                      const float (&factors)[kBands][2],
                                      const gpu::Operand<Element, kChunk> (&weights)[kBands], const Read& read) {
  float part[kBands][kColumns / 2] = {};
#pragma unroll
  for (int key = 0; key < kChunk; key += 16) {
    uint32_t right[4];
    read(key, right);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int column = 0; column < kColumns; column += 8) {
        multiply_add<Element>(&part[band][column / 2], &weights[band].at[key / 4], &right[column / 4]);
      }
    }
  }
#pragma unroll
  for (int band = 0; band < kBands; ++band) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      float& sum = out[band].at[first_column / 2 + i];
      sum = fmaf(sum, factors[band][out[band].side(i)], part[band][i]);
    }
  }
}

// For the columns that are a panel of the values, which starts at `first_channel` of `dim`.
template <typename Element, int kBands, int kColumns, int kPanel>
BLOCKSIEVE_DEVICE void add_pv(gpu::Accumulator<kColumns> (&out)[kBands], const float (&factors)[kBands][2],
                              const gpu::Operand<Element, kChunk> (&weights)[kBands],
                              const Tile<kChunk, kPanel>& values, int first_channel, int dim) {
  const auto squares = values.by_columns(fresh_lane_index());
#pragma unroll
  for (int channel = 0; channel < kPanel; channel += 16) {
    if (is_padding(first_channel + channel, dim)) break;
    add_pv_columns<16>(out, first_channel + channel, factors, weights,
                       [&](int key, uint32_t (&words)[4]) { squares.template read<true>(key, channel, words); });
  }
}

// For the columns of ones behind them.
template <typename Element, int kBands, int kColumns>
BLOCKSIEVE_DEVICE void sum_weights(gpu::Accumulator<kColumns> (&out)[kBands], const float (&factors)[kBands][2],
                                   const gpu::Operand<Element, kChunk> (&weights)[kBands], bool is_pooled) {
  const uint32_t word = gpu::sum_columns_word(gpu::kPairOfOnes<Element>, fresh_lane_index(), is_pooled);
  add_pv_columns<gpu::kSumColumns>(out, kColumns - gpu::kSumColumns, factors, weights,
                                   [word](int /*key*/, uint32_t (&words)[4]) { words[0] = words[1] = word; });
}

}  // namespace blocksieve::sm80
