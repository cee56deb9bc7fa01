// What changes single weights: dropout and ALiBi.
#pragma once

#include <cstdint>

#include "core/tensor.hpp"

namespace blocksieve {

struct Modifiers {
  const uint64_t* seed = nullptr;  // null: no dropout
  uint32_t least_kept = 0;         // of a pair's draw
  float kept_factor = 1;
  Tensor slopes{};  // [batch, heads], if given

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool drops() const { return seed != nullptr; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool any() const { return drops() || is_given(slopes); }

  // Of a pair, from the codes that Dropout gives its tokens, in either order.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool keeps(uint32_t code, uint32_t other_code) const {
    return code * other_code >= least_kept;
  }

  // The score of query i and key j falls by this times |i + Sequence::shift - j|.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float slope(int64_t batch, int64_t head) const {
    return is_given(slopes) ? *element_at<float>(slopes, batch, head) : 0;
  }
};

// The codes of one head of one sequence.
//
// Each token gets a random odd code, and a pair's draw is the product of its two. That is one operation, whether a
// kernel runs along keys or along queries. Two tokens' draws are related only if their codes have a ratio of small
// numbers, modulo 2^32. The codes come from Chris Wellons's hash "lowbias32".
class Dropout {
 public:
  BLOCKSIEVE_HOST_DEVICE Dropout(const Modifiers& modifiers, int64_t batch, int64_t head)
      : query_salt_(salt(static_cast<uint32_t>(*modifiers.seed), batch, head)),
        key_salt_(salt(static_cast<uint32_t>(*modifiers.seed >> 32) ^ query_salt_, head, batch)) {}

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE uint32_t query_code(int query) const { return mix(query_salt_ + query) | 1; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE uint32_t key_code(int key) const { return mix(key_salt_ + key) | 1; }

 private:
  static BLOCKSIEVE_HOST_DEVICE uint32_t mix(uint32_t value) {
    value = (value ^ value >> 16) * 0x7FEB352DU;
    value = (value ^ value >> 15) * 0x846CA68BU;
    return value ^ value >> 16;
  }
  static BLOCKSIEVE_HOST_DEVICE uint32_t salt(uint32_t seed, int64_t first, int64_t second) {
    constexpr uint32_t kOdd = 0x9E3779B9U;  // keeps zeros from staying zeros
    return mix(mix(mix(seed + kOdd) + static_cast<uint32_t>(first)) + static_cast<uint32_t>(second));
  }

  uint32_t query_salt_;
  uint32_t key_salt_;
};

}  // namespace blocksieve
