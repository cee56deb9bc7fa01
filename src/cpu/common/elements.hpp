// The element types of q, k, v and out, and their conversions one at a time. Narrowing rounds to nearest, ties to even.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace blocksieve::cpu {

enum class BFloat16 : uint16_t {};
enum class Float16 : uint16_t {};

inline constexpr uint32_t kFloatSign = 0x80000000;
inline constexpr uint32_t kFloatInfinity = 0x7F800000;
inline constexpr uint32_t kBFloatNan = 0x7FC0;
inline constexpr uint32_t kHalfSign = 0x8000;
inline constexpr uint32_t kHalfInfinity = 0x7C00;
inline constexpr uint32_t kHalfSmallestNormal = 0x0400;
// A float has this many more bits of mantissa than a Float16, and this much more bias in its exponent field.
inline constexpr int kExtraMantissaBits = 13;
inline constexpr uint32_t kExtraBias = (127U - 15U) << 23;

// Drops the `count` lowest bits.
inline uint32_t round_bits(uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1U)) >> count;
}

inline float widen(float value) { return value; }

inline float widen(BFloat16 value) { return std::bit_cast<float>(static_cast<uint32_t>(value) << 16); }

// Chooses by bit masks and not by branches, so that a loop over it vectorises.
inline float widen(Float16 value) {
  const auto bits = static_cast<uint32_t>(value);
  const uint32_t magnitude = bits & ~kHalfSign;
  const uint32_t is_special = 0U - static_cast<uint32_t>(magnitude >= kHalfInfinity);
  const uint32_t is_small = 0U - static_cast<uint32_t>(magnitude < kHalfSmallestNormal);
  const uint32_t normal = ((magnitude << kExtraMantissaBits) + kExtraBias) | (is_special & kFloatInfinity);
  const auto small = std::bit_cast<uint32_t>(static_cast<float>(static_cast<int32_t>(magnitude)) * 0x1p-24F);
  return std::bit_cast<float>((bits & kHalfSign) << 16 | (small & is_small) | (normal & ~is_small));
}

inline void narrow(float* to, float value) { *to = value; }

inline void narrow(BFloat16* to, float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  *to = static_cast<BFloat16>((bits & ~kFloatSign) > kFloatInfinity ? kBFloatNan : round_bits(bits, 16));
}

inline void narrow(Float16* to, float value) {
  constexpr uint32_t kNan = 0x7E00;
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t magnitude = bits & ~kFloatSign;
  uint32_t result = kNan;
  if (magnitude < std::bit_cast<uint32_t>(0x1p-14F)) {
    // The last place of 0.5 is the step of Float16's subnormals, so the addition does the rounding.
    result = std::bit_cast<uint32_t>(std::bit_cast<float>(magnitude) + 0.5F) - std::bit_cast<uint32_t>(0.5F);
  } else if (magnitude <= kFloatInfinity) {
    result = std::min(round_bits(magnitude - kExtraBias, kExtraMantissaBits), kHalfInfinity);
  }
  *to = static_cast<Float16>((bits & kFloatSign) >> 16 | result);
}

}  // namespace blocksieve::cpu
