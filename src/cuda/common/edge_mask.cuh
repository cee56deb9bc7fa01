// Masking by token, for the chunks on an edge.
#pragma once

#include "core/range.hpp"
#include "cuda/warp/fragment.cuh"

namespace blocksieve::gpu {

// Which tokens of a sequence the columns of a product are.
struct Columns {
  int first;
  int padding = 0;  // columns of zeros before the first token
};

// Gives `hidden` to the padding, and to the pairs that the range rules out, among the warp's 16 rows and the kColumns
// columns of `sums` from kOffset on.
template <int kColumns, int kOffset = 0, int kAllColumns, typename Range>
BLOCKSIEVE_DEVICE void mask_edge(Accumulator<kAllColumns>& sums, const Range& range, int first_row, Columns columns,
                                 float hidden) {
  static_assert(kColumns <= kChunk);
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    // Counted from the lane's first column, so that the others are constants. A chunk that is all padding meets
    // nothing.
    const uint64_t met =
        range.meets(first_row + row_in_warp(side), columns.first) << columns.padding % kChunk >> sums.column(0);
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      float& sum = sums.at[kOffset / 2 + i];
      if (sums.side(i) == side) sum = (met >> (i / 4 * 8 + i % 2) & 1) != 0 ? sum : hidden;
    }
  }
}

}  // namespace blocksieve::gpu
