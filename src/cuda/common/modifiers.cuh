// Dropout, ALiBi and the terms of pooled keys, on a warp's fragment of scores or weights. Only some shapes of the
// kernels have them.
#pragma once

#include <numbers>

#include "core/problem.hpp"
#include "cuda/common/chunk_mask.cuh"

namespace blocksieve::gpu {

// Clears the elements of up to a chunk, from column kOffset on, whose bits are not set, and multiplies the others.
template <int kOffset = 0, int kColumns>
BLOCKSIEVE_DEVICE void keep_only(Accumulator<kColumns>& weights, uint32_t kept, float factor = 1) {
#pragma unroll
  for (int i = 0; i < std::min(kColumns, int{kChunk}) / 2; ++i) {
    float& weight = weights.at[kOffset / 2 + i];
    weight = (kept >> i & 1) != 0 ? weight * factor : 0;
  }
}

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

  // Bit i tells whether dropout keeps the lane's element i of so many columns. It needs no scores, and so can run under
  // their product.
  template <int kColumns>
  [[nodiscard]] BLOCKSIEVE_DEVICE uint32_t draw(const Dropout& dropout) const {
    static_assert(kColumns <= kChunk);
    const auto code = [&](bool of_key, int token) {
      return of_key ? dropout.key_code(token) : dropout.query_code(token);
    };
    const int lane = fresh_lane_index();
    const uint32_t rows[2] = {code(kOfKeys, first_row + lane / kQuad), code(kOfKeys, first_row + lane / kQuad + 8)};
    // As in for_each_column, but not unrolled: ptxas would start on all draws at once, and spill.
    const float held[2] = {__uint_as_float(code(!kOfKeys, first_column + 2 * lane)),
                           __uint_as_float(code(!kOfKeys, first_column + 2 * lane + 1))};
    constexpr int kSteps = std::min(kColumns / 8, 4);
    uint32_t kept = 0;
#pragma unroll 1
    for (int first = 0; first < kColumns / 8; first += kSteps) {
      uint32_t bits = 0;
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const float columns[2] = {from_quad(first + step, held[0]), from_quad(first + step, held[1])};
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          if (dropout.keeps(rows[i / 2], __float_as_uint(columns[i % 2]))) bits |= 1U << (4 * step + i);
        }
      }
      kept |= bits << 4 * first;
    }
    return kept;
  }

  // Clears the elements that are dropped, and multiplies the others.
  template <int kColumns>
  BLOCKSIEVE_DEVICE void drop(Accumulator<kColumns>& weights, float factor, const Modifiers& modifiers) const {
    keep_only(weights, draw<kColumns>(Dropout(modifiers, batch, query_head)), factor);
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
