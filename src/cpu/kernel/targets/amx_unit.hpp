// Multiplies pairs of bfloat16 on AMX's matrix registers. paired_products.hpp says what a unit does.
#pragma once

#if defined(__MINGW32__) && !defined(__clang__)
// GCC's own pass the stride as a long, whose 32 bits on Windows the assembler refuses.
#undef _tile_loadd
#undef _tile_stored
#define _tile_loadd(tile, from, stride) asm volatile("tileloadd (%0,%1,1), %%tmm" #tile : : "r"(from), "r"(stride))
#define _tile_stored(tile, to, stride) \
  asm volatile("tilestored %%tmm" #tile ", (%0,%1,1)" : : "r"(to), "r"(stride) : "memory")
#endif

// Of its eight registers of 16 rows by 16 words, 0 to 3 hold sums, 4 and 5 factors, and 6 and 7 the panel's words.
class AmxUnit {
 public:
  // The registers' shapes are a state of the thread, which other libraries set too.
  struct Registers {
    Registers() { _tile_loadconfig(&kShapes); }
    Registers(const Registers&) = delete;
    Registers& operator=(const Registers&) = delete;
    ~Registers() { _tile_release(); }
  };

  template <typename Rows, typename Merge>
  BLOCKSIEVE_NEVER_INLINE static void multiply(const Rows& factors, Interval rows, const Line* words, Interval terms,
                                               Line* results, const Merge& merge, Prefetcher& prefetcher) {
    static_assert(kPanelVectors == 2);
    // GCC's intrinsics do not tell the optimiser that they read memory.
    std::atomic_signal_fence(std::memory_order_seq_cst);
    for (int first = rows.begin; first < rows.end; first += kPairedStep) {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
      for (int term = terms.begin; term < terms.end; term += kPairedStep) {
        _tile_loadd(4, &factors[first][term], sizeof(factors[0]));
        _tile_loadd(6, words[term / 2].data(), sizeof(Line));
        _tile_dpbf16ps(0, 4, 6);
        _tile_loadd(7, &words[term / 2][1], sizeof(Line));
        _tile_dpbf16ps(1, 4, 7);
        _tile_loadd(5, &factors[first + kLanes][term], sizeof(factors[0]));
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
      for (int row = 0; row < kPairedStep; row += kPairedRows) prefetcher.step();
      if constexpr (std::is_same_v<Merge, Replace>) {
        store_sums(results + first);
      } else {
        std::array<Line, kPairedStep> sums;
        store_sums(sums.data());
        merge_lines(sums, results + first, merge);
      }
    }
  }

 private:
  BLOCKSIEVE_ALWAYS_INLINE static void store_sums(Line* to) {
    _tile_stored(0, to[0].data(), sizeof(Line));
    _tile_stored(1, &to[0][1], sizeof(Line));
    _tile_stored(2, to[kLanes].data(), sizeof(Line));
    _tile_stored(3, &to[kLanes][1], sizeof(Line));
  }

  // The operand of LDTILECFG.
  struct alignas(kCacheLine) Shapes {
    uint8_t palette;
    std::array<uint8_t, 15> zeros;
    std::array<uint16_t, 16> row_bytes;
    std::array<uint8_t, 16> rows;
  };
  static constexpr Shapes kShapes{.palette = 1,
                                  .zeros = {},
                                  .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                  .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
};
