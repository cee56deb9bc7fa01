// A warp's 16 rows of a matrix, spread over its registers as the tensor cores want them.
//
// Four neighbouring lanes, a quad, share two rows that lie 8 apart. Of every 8 columns each lane holds two neighbours.
// Loop over a fragment by index: a range-for, or assigning {}, may not unroll, and then it moves to local memory.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "blocksieve.h"
#include "cuda/warp/warp.cuh"

namespace blocksieve::gpu {

template <int32_t kDtype>
using ElementOf = std::conditional_t<kDtype == BLOCKSIEVE_FLOAT32, float,
                                     std::conditional_t<kDtype == BLOCKSIEVE_FLOAT16, __half, __nv_bfloat16>>;

BLOCKSIEVE_DEVICE int row_in_warp(int side) { return lane_index() / kQuad + side * 8; }

// The result of a product.
template <int kColumns>
struct Accumulator {
  static constexpr int kSize = kColumns / 2;
  float at[kSize];

  // Which of the lane's two rows holds element `i`.
  static BLOCKSIEVE_DEVICE constexpr int side(int i) { return i / 2 % 2; }
  static BLOCKSIEVE_DEVICE int column(int i) { return i / 4 * 8 + i % 2 + lane_index() % kQuad * 2; }

  BLOCKSIEVE_DEVICE void clear() {
#pragma unroll
    for (int i = 0; i < kSize; ++i) at[i] = 0;
  }

  // Clears all but the first rows.
  BLOCKSIEVE_DEVICE void keep_rows(int rows) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) at[i] = row_in_warp(side(i)) < rows ? at[i] : 0;
  }

  BLOCKSIEVE_DEVICE void add(const Accumulator& other) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) at[i] += other.at[i];
  }

  // Adds this lane's part of each row, as one term: a long row's sum would swallow single elements. If the
  // columns are cut in two at kCut, either part may be left out.
  template <int kCut = 0>
  BLOCKSIEVE_DEVICE void add_rows_to(float (&sum)[2], bool has_first = true, bool has_last = true) const {
    float part[2] = {at[0] + at[1], at[2] + at[3]};
#pragma unroll
    for (int i = 4; i < kSize; ++i) {
      if (i == kCut / 2 && !has_last) break;
      if (i == kCut / 2 && !has_first) part[0] = part[1] = 0;
      part[side(i)] += at[i];
    }
    sum[0] += part[0];
    sum[1] += part[1];
  }

  BLOCKSIEVE_DEVICE void scale_rows(const float (&factor)[2]) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) at[i] *= factor[side(i)];
  }
};

template <typename Element>
inline constexpr bool kIsHalf = std::is_same_v<Element, __half>;

template <typename Element>
inline constexpr uint32_t kPairOfOnes = kIsHalf<Element> ? 0x3C003C00 : 0x3F803F80;

// These two convert between a word of two 16-bit elements and their values.
template <typename Element>
BLOCKSIEVE_DEVICE uint32_t narrow(float first, float second) {
  if constexpr (kIsHalf<Element>) {
    const __half2 pair = __floats2half2_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(first, second);
    return reinterpret_cast<const uint32_t&>(pair);
  }
}

template <typename Element>
BLOCKSIEVE_DEVICE float2 widen(uint32_t word) {
  if constexpr (kIsHalf<Element>) {
    return __half22float2(reinterpret_cast<const __half2&>(word));
  } else {
    return __bfloat1622float2(reinterpret_cast<const __nv_bfloat162&>(word));
  }
}

// The left operand of a product: the same layout, with two 16-bit elements to a word.
template <typename Element, int kColumns>
struct Operand {
  using Pair = std::conditional_t<kIsHalf<Element>, __half2, __nv_bfloat162>;
  static constexpr int kSize = kColumns / 4;
  uint32_t at[kSize];

  // From the first columns.
  template <int kAllColumns>
  BLOCKSIEVE_DEVICE void round_from(const Accumulator<kAllColumns>& sums) {
    static_assert(kAllColumns >= kColumns);
#pragma unroll
    for (int i = 0; i < kSize; ++i) at[i] = narrow<Element>(sums.at[2 * i], sums.at[2 * i + 1]);
  }

  // Adds this lane's part of each row, as one term.
  BLOCKSIEVE_DEVICE void add_rows_to(float (&sum)[2]) const {
    float part[2] = {};
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const float2 pair = widen<Element>(at[i]);
      part[i % 2] += pair.x + pair.y;
    }
    sum[0] += part[0];
    sum[1] += part[1];
  }

  // The bits of this lane's largest element. None is negative, so that their bits have their order.
  [[nodiscard]] BLOCKSIEVE_DEVICE uint32_t largest_bits() const {
    uint32_t pair = 0;
#pragma unroll
    for (int i = 0; i < kSize; i += 2) pair = __vimax3_u16x2(pair, at[i], at[i + 1]);
    return max(pair >> 16, pair & 0xffff);
  }

  // Of this lane's elements.
  [[nodiscard]] BLOCKSIEVE_DEVICE bool is_finite() const {
    const uint32_t zero_bits = 0;
    const Pair zero = reinterpret_cast<const Pair&>(zero_bits);
    Pair zero_or_nan[2] = {zero, zero};
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      zero_or_nan[i % 2] = __hfma2(reinterpret_cast<const Pair&>(at[i]), zero, zero_or_nan[i % 2]);
    }
    return __hbeq2(zero_or_nan[0], zero_or_nan[1]);
  }
};

}  // namespace blocksieve::gpu
