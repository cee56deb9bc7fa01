// Dropout, ALiBi and the terms of pooled keys, on a warp's fragment of scores or weights. Only some shapes of the
// kernels have them.
#pragma once

#include <numbers>

#include "core/problem.hpp"
#include "cuda/common/chunk_mask.cuh"

namespace blocksieve::gpu {

// What a lane needs to tell which elements of a fragment dropout keeps, for up to a chunk of columns.
struct Draws {
  uint32_t rows[2];
  float columns[2];  // the bits of their codes, as `for_each_column` takes them

  // Clears the elements that are dropped, from column kOffset on, and multiplies the others.
  template <int kOffset = 0, int kColumns>
  BLOCKSIEVE_DEVICE void drop(Accumulator<kColumns>& weights, const Modifiers& modifiers, float factor = 1) const {
    for_each_column<kOffset, std::min(kColumns, int{kChunk})>(columns, [&](int i, float column) {
      weights.at[i] = modifiers.keeps(rows[weights.side(i)], __float_as_uint(column)) ? weights.at[i] * factor : 0;
    });
  }
};

// Where a fragment lies in its sequence and head. Its rows are of kSide.
template <Side kSide>
struct Place {
  static constexpr bool kOfKeys = kSide == Side::kKeys;

  int batch;
  int query_head;
  int first_row;     // the warp's
  int first_column;  // below the first token by the padding, if that is in front

  [[nodiscard]] BLOCKSIEVE_DEVICE int row(int side) const { return first_row + row_in_warp(side); }

  // scores = scale * scores + ALiBi's term, in base 2. `shift` is the sequence's.
  template <int kColumns>
  BLOCKSIEVE_DEVICE void add_bias(Accumulator<kColumns>& scores, float scale, const Modifiers& modifiers,
                                  int shift) const {
    const float slope = modifiers.slope(batch, query_head) * std::numbers::log2e_v<float>;
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      const int distance = abs(row(scores.side(i)) + (kOfKeys ? -shift : shift) - first_column - scores.column(i));
      scores.at[i] = fmaf(scores.at[i], scale, -slope * static_cast<float>(distance));
    }
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE Draws draws(const Dropout& dropout) const {
    const auto code = [&](bool of_key, int token) {
      return of_key ? dropout.key_code(token) : dropout.query_code(token);
    };
    const int lane = fresh_lane_index();
    const auto column = [&](int own) { return __uint_as_float(code(!kOfKeys, first_column + 2 * lane + own)); };
    return {{code(kOfKeys, first_row + lane / kQuad), code(kOfKeys, first_row + lane / kQuad + 8)},
            {column(0), column(1)}};
  }

  template <int kColumns>
  BLOCKSIEVE_DEVICE void drop(Accumulator<kColumns>& weights, float factor, const Modifiers& modifiers) const {
    draws(Dropout(modifiers, batch, query_head)).drop(weights, modifiers, factor);
  }

  // Of the lane's two rows if they are keys, and else of its two columns, as `for_each_column` takes them.
  // `query` is any of the fragment's block of queries.
  [[nodiscard]] BLOCKSIEVE_DEVICE float2 own_terms(const PooledKeys& pooled, int query) const {
    const PooledKeys::Row of_row = pooled.row(batch, query_head, query);
    const int first = kOfKeys ? row(0) : first_column + 2 * lane_index();
    return {of_row.term(first), of_row.term(first + (kOfKeys ? 8 : 1))};
  }

  // scores = scale * scores + those terms
  template <int kColumns>
  static BLOCKSIEVE_DEVICE void add_terms(Accumulator<kColumns>& scores, float scale, float2 terms) {
    const auto add = [&](int i, float term) { scores.at[i] = fmaf(scores.at[i], scale, term); };
    if constexpr (kOfKeys) {
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) add(i, scores.side(i) == 0 ? terms.x : terms.y);
    } else {
      for_each_column<0, kColumns>({terms.x, terms.y}, add);
    }
  }
};

}  // namespace blocksieve::gpu
