// Multiplies pairs of bfloat16 on the vector registers. paired_products.hpp says what a unit does.
#pragma once

inline __m512bh as_pairs(Vec words) { return __builtin_bit_cast(__m512bh, words.lanes); }

// sums + a.low * b.low + a.high * b.high
inline Vec multiply_add_pairs(Vec a, Vec b, Vec sums) {
  return {_mm512_dpbf16_ps(sums.lanes, as_pairs(a), as_pairs(b))};
}

struct DotUnit {
  struct Registers {};

  template <typename Rows, typename Merge>
  BLOCKSIEVE_NEVER_INLINE static void multiply(const Rows& factors, Interval rows, const Line* words, Interval terms,
                                               Line* results, const Merge& merge, Prefetcher& prefetcher) {
    for (int first = rows.begin; first < rows.end; first += kPairedRows) {
      prefetcher.step();
      std::array<Line, kPairedRows> sums{};
      for (int term = terms.begin; term < terms.end; term += 2) {
        BLOCKSIEVE_UNROLL
        for (int row = 0; row < kPairedRows; ++row) {
          float word = 0;
          std::memcpy(&word, &factors[first + row][term], sizeof(word));
          BLOCKSIEVE_UNROLL
          for (int vector = 0; vector < kPanelVectors; ++vector) {
            sums[row][vector] = multiply_add_pairs(broadcast(word), words[term / 2][vector], sums[row][vector]);
          }
        }
      }
      merge_lines(sums, results + first, merge);
    }
  }
};
