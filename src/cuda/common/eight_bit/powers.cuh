// Powers of two, read off the bits of 16-bit floats.
#pragma once

#include "cuda/common/eight_bit/bytes.cuh"
#include "cuda/common/softmax.cuh"

namespace blocksieve::gpu {

// The byte of the largest weight. It leaves room for rounding, and for the error of the powers.
inline constexpr float kTopWeight = 248;

// The least subnormal float. A small positive integer's bits, as a float, are that many units.
inline constexpr float kUnit = 0x1p-149F;

// Weights take no exponential: an fp16's bits are nearly its logarithm, so an exponent in units gives the power. That
// errs in a wave with a period of an octave.
inline constexpr float kHalfOctave = 1024;
inline constexpr float kHalfBias = 15;
inline constexpr float kExcessOctaves = 0.05755F;  // by which a float exceeds that power of two, in the mean

// a * b + c, and at least 0. In units, one instruction scales, rounds and clamps.
BLOCKSIEVE_DEVICE float add_units(float a, float b, float c) {
  float result;
  asm("fma.rn.sat.f32 %0, %1, %2, %3;" : "=f"(result) : "f"(a), "f"(b), "f"(c));
  return result;
}

// Two ways to a weight, from its distance to the row's best score. An octave is kOctave units of an exponent, and `top`
// that of the largest weight. `weigh` turns the bits of two exponents into subnormal fp16, whose bits are integers. It
// adds a dither to one, and takes it from the other.
//
// This one multiplies two square roots whose waves are opposite, and errs by 0.9%.
struct FinePowers {
  static constexpr float kOctave = kHalfOctave / 2;

  static BLOCKSIEVE_DEVICE float top() { return kTopBits * kUnit; }

  static BLOCKSIEVE_DEVICE __half2 weigh(uint32_t bits, float dither) {
    const uint32_t later = bits + 0x10001 * static_cast<uint32_t>(kHalfOctave / 2);
    const __half2 power = __hfma2(reinterpret_cast<const __half2&>(bits), reinterpret_cast<const __half2&>(later),
                                  __floats2half2_rn(dither / kFactor, -dither / kFactor));
    return __hmul2(power, __float2half2_rn(kFactor * 0x1p-24F));
  }

 private:
  // It puts the best keys where the error is nought in the mean.
  static constexpr float kFactor = 86;
  static constexpr float kTopBits = 15828;  // whose power, without the wave, is kTopWeight / kFactor
};

// This one errs by 1.8%. Each lane shifts the wave by another part of its period, or the best keys of all rows would
// err alike.
class LinearPowers {
 public:
  static constexpr float kOctave = kHalfOctave;

  BLOCKSIEVE_DEVICE LinearPowers() {
    const int part = lane_index() % kQuad * (kWarp / kQuad) + lane_index() / kQuad;
    const float factor = rintf(fast_exp2(6 + part * (1.0F / kWarp)));
    top_ = (kHalfBias - kExcessOctaves + fast_log2(kTopWeight * fast_inverse(factor))) * kOctave * kUnit;
    to_bytes_ = __float2half2_rn(factor * 0x1p-24F);
    step_ = __float2half2_rn(fast_inverse(factor));
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE float top() const { return top_; }

  [[nodiscard]] BLOCKSIEVE_DEVICE __half2 weigh(uint32_t bits, float dither) const {
    return __hmul2(__hfma2(__floats2half2_rn(dither, -dither), step_, reinterpret_cast<const __half2&>(bits)),
                   to_bytes_);
  }

 private:
  float top_;
  __half2 to_bytes_;
  __half2 step_;  // of a byte
};

// A third way, with the error of the second, for scores that are known to lie within the range of a bfloat16's
// exponent. The power needs no maximum then, and its bits are one integer multiply-add away from the product.
struct WidePowers {
  // Of a score. It leaves room for a pooled key's bias, a ratio of reaches, and `factors`.
  static constexpr float kMostOctaves = 104;
  static constexpr float kOctave = 0x1p23F;
  // The bias of the exponent, less the mean excess, and half of what `pair` cuts off.
  static constexpr float kOne = (127 - kExcessOctaves + 0x1p-8F) * kOctave;
  // 2^-118, twice: its factor is still finite.
  static constexpr uint32_t kLeastPair = 0x10001 * ((127 - 118) << 7);

  // Of a product's step. A subnormal float's bits round it to an integer, which moves a score by up to 2^-24 octaves
  // for each unit of its product: a weight by 0.1% as a rule, and by about 1% where the key is parallel to the query.
  static BLOCKSIEVE_DEVICE uint32_t slope(float step) { return __float_as_uint(step * (kOctave * kUnit)); }

  // For a product of zero, to which a finite `term` is added.
  static BLOCKSIEVE_DEVICE int start(float term) { return __float2int_rn(fmaf(term, kOctave, kOne)); }
  // A hidden key gets the sign bit.
  static BLOCKSIEVE_DEVICE int start_or_hide(float term) {
    return term == -INFINITY ? static_cast<int>(-kOne) : start(term);
  }

  static BLOCKSIEVE_DEVICE uint32_t pair(uint32_t first, uint32_t second) { return __byte_perm(first, second, 0x7632); }

  // They make each of two largest powers the largest weight. Neither may be under kLeastPair.
  static BLOCKSIEVE_DEVICE __nv_bfloat162 factors(uint32_t largest) {
    const float2 powers = widen<__nv_bfloat16>(largest);
    return __floats2bfloat162_rn(kTopWeight * fast_inverse(powers.x), kTopWeight * fast_inverse(powers.y));
  }

  // As above, into subnormal bfloat16.
  static BLOCKSIEVE_DEVICE __nv_bfloat162 weigh(uint32_t bits, const __nv_bfloat162& factor, float dither) {
    constexpr __nv_bfloat162_raw kLeast{1, 1};
    // A dither has few bits. Unlike a conversion, this is done by the compiler.
    const uint32_t dithers = __float_as_uint(dither) >> 16 | __float_as_uint(-dither);
    return __hmul2(__hfma2_relu(reinterpret_cast<const __nv_bfloat162&>(bits), factor,
                                reinterpret_cast<const __nv_bfloat162&>(dithers)),
                   kLeast);
  }
};

}  // namespace blocksieve::gpu
