// The fragments of 8-bit products, and how floats become their bytes.
#pragma once

#include <cfloat>

#include "core/quantized.hpp"
#include "cuda/common/fast_math.cuh"
#include "cuda/common/tokens/token_rows.cuh"

namespace blocksieve::gpu {

// The left operand of an 8-bit product. Word i has four columns of the row of side i % 2.
template <int kColumns>
struct Bytes {
  static constexpr int kSize = kColumns / 8;
  uint32_t at[kSize];
};

// One product sums over this many bytes.
inline constexpr int kByteTerms = 32;

// The result of a product of bytes, laid out as an Accumulator.
template <int kColumns>
struct IntegerAccumulator {
  static constexpr int kSize = kColumns / 2;
  int at[kSize];
};

inline constexpr float kLargestInt8 = 127;
// Adding this leaves an integer in a float's lowest bits.
inline constexpr float kRounder = 0x1.8p23F;
// Of queries and keys. Their gains are then normal floats. What is larger counts as infinite.
inline constexpr float kLeastReach = 0x1p-100F;
inline constexpr float kLargestReach = 0x1p126F;
// The most that the largest of some keys, or values, may be over the least, if they are to share a reach.
inline constexpr float kMostRatio = 8;

BLOCKSIEVE_DEVICE float key_reach(Reaches reaches) { return __uint_as_float(reaches << 16); }
BLOCKSIEVE_DEVICE float value_reach(Reaches reaches) { return __uint_as_float(reaches & 0xFFFF0000); }

// Unlike fminf and fmaxf, these keep NaN.
BLOCKSIEVE_DEVICE float min_or_nan(float a, float b) {
  float result;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

BLOCKSIEVE_DEVICE float max_or_nan(float a, float b) {
  float result;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(a), "f"(b));
  return result;
}

// As `narrow`, but what is too large becomes the largest. NaN stays.
template <typename Element>
BLOCKSIEVE_DEVICE uint32_t narrow_to_finite(float first, float second) {
  uint32_t word;
  if constexpr (kIsHalf<Element>) {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
  } else {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
  }
  return word;
}

// As max_over, of two at once.
BLOCKSIEVE_DEVICE __nv_bfloat162 max_or_nan_over(int lanes, __nv_bfloat162 pair) {
#pragma unroll
  for (int distance = 1; distance < lanes; distance *= 2) {
    pair = __hmax2_nan(pair, __shfl_xor_sync(kAllLanes, pair, distance));
  }
  return pair;
}

template <int kCount>
BLOCKSIEVE_DEVICE float largest_magnitude(const float (&values)[kCount]) {
  float largest = fabsf(values[0]);
#pragma unroll
  for (int i = 1; i < kCount; ++i) largest = max_or_nan(largest, fabsf(values[i]));
  return largest;
}

// The lowest byte of each.
BLOCKSIEVE_DEVICE uint32_t join_bytes(float a, float b, float c, float d) {
  return __byte_perm(__byte_perm(__float_as_uint(a), __float_as_uint(b), 0x40),
                     __byte_perm(__float_as_uint(c), __float_as_uint(d), 0x40), 0x5410);
}

// Four values times `gain`, rounded.
BLOCKSIEVE_DEVICE uint32_t to_int8(const float* values, float gain) {
  const auto rounded = [&](int i) { return fmaf(values[i], gain, kRounder); };
  return join_bytes(rounded(0), rounded(1), rounded(2), rounded(3));
}

// Those of four int8.
BLOCKSIEVE_DEVICE int add_squares(int sum, uint32_t bytes) {
  return __dp4a(static_cast<int>(bytes), static_cast<int>(bytes), sum);
}

// A piece's part of one of the lists of ChannelFacts.
BLOCKSIEVE_DEVICE Channels facts_from(const float* list, int channel) {
  const float4 first = __ldg(reinterpret_cast<const float4*>(list + channel));
  const float4 last = __ldg(reinterpret_cast<const float4*>(list + channel) + 1);
  return {{first.x, first.y, first.z, first.w, last.x, last.y, last.z, last.w}};
}

// Hadamard's transform, which spreads a large channel over all of them, and multiplies squared lengths by kCount.
//
// Queries and keys are rotated within quarters: every fourth piece of eight channels, which a lane holds of a query.
// Piece t of each kByteTerms channels then has the columns of lane t of a quad: 4t to 4t + 3, and those 16 further.
template <int kCount>
BLOCKSIEVE_DEVICE void rotate(float (&values)[kCount]) {
#pragma unroll
  for (int distance = 1; distance < kCount; distance *= 2) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if ((i & distance) != 0) continue;
      const float sum = values[i] + values[i + distance];
      values[i + distance] = values[i] - values[i + distance];
      values[i] = sum;
    }
  }
}

}  // namespace blocksieve::gpu
