// Dropout and ALiBi, on a warp's fragment of scores or weights. Only the shapes with registers to spare have them.
#pragma once

#include <numbers>

#include "cuda/common/tokens/route.hpp"
#include "cuda/warp/fragment.cuh"

namespace blocksieve::sm80 {

// Where a fragment lies in its sequence and head.
template <Side kSide>
struct Place {
  const gpu::Route<kSide>& route;
  int query_head;
  int row_in_tile;
  int first_column;

  [[nodiscard]] BLOCKSIEVE_DEVICE int row(int side) const {
    return route.tile().first + row_in_tile + gpu::row_in_warp(side);
  }

  // scores = scale * scores + ALiBi's term, in base 2
  template <int kColumns>
  BLOCKSIEVE_DEVICE void add_bias(gpu::Accumulator<kColumns>& scores, float scale, const Modifiers& modifiers) const {
    const float slope = modifiers.slope(route.tile().batch, query_head) * std::numbers::log2e_v<float>;
    const int shift = kSide == Side::kQueries ? route.sequence().shift() : -route.sequence().shift();
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const int distance = abs(row(scores.side(i)) + shift - first_column - scores.column(i));
      scores.at[i] = fmaf(scores.at[i], scale, -slope * static_cast<float>(distance));
    }
  }

  // Clears the elements that are dropped, and multiplies the others.
  template <int kColumns>
  BLOCKSIEVE_DEVICE void drop(gpu::Accumulator<kColumns>& weights, float factor, const Modifiers& modifiers) const {
    const Dropout dropout(modifiers, route.tile().batch, query_head);
    const auto code = [&](bool of_query, int token) {
      return of_query ? dropout.query_code(token) : dropout.key_code(token);
    };
    const uint32_t rows[2] = {code(kSide == Side::kQueries, row(0)), code(kSide == Side::kQueries, row(1))};
#pragma unroll
    for (int i = 0; i < weights.kSize; ++i) {
      const uint32_t column = code(kSide == Side::kKeys, first_column + weights.column(i));
      weights.at[i] = dropout.keeps(rows[weights.side(i)], column) ? weights.at[i] * factor : 0;
    }
  }
};

}  // namespace blocksieve::sm80
