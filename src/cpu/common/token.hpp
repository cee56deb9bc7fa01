// One token of a caller's tensor, as floats.
#pragma once

#include <array>
#include <numeric>

#include "core/problem.hpp"
#include "cpu/common/elements.hpp"

namespace blocksieve::cpu {

using Token = std::array<float, kMaxDim>;

// Calls `visit(element, channel)` along a token.
template <typename Visit>
void for_each_channel(const Tensor& tensor, const RowIndex& at, const Visit& visit) {
  const auto as = [&]<typename Element>(Element* first) {
    const auto dim = static_cast<int>(tensor.shape[3]);
    if (const int64_t stride = tensor.strides[3]; stride == 1) {  // apart, so that it vectorises
      for (int channel = 0; channel < dim; ++channel) visit(first[channel], channel);
    } else {
      for (int channel = 0; channel < dim; ++channel) visit(first[channel * stride], channel);
    }
  };
  if (tensor.dtype == BLOCKSIEVE_FLOAT32) {
    as(element_at<float>(tensor, at.batch, at.head, at.row));
  } else if (tensor.dtype == BLOCKSIEVE_BFLOAT16) {
    as(element_at<BFloat16>(tensor, at.batch, at.head, at.row));
  } else {
    as(element_at<Float16>(tensor, at.batch, at.head, at.row));
  }
}

inline void read_token(const Tensor& tensor, const RowIndex& at, Token& token) {
  for_each_channel(tensor, at, [&](auto element, int channel) { token[channel] = widen(element); });
}

inline void write_token(const Tensor& tensor, const RowIndex& at, const Token& token) {
  for_each_channel(tensor, at, [&](auto& element, int channel) { narrow(&element, token[channel]); });
}

// These two work on the first `count` elements.
template <size_t kSize>
float dot(const std::array<float, kSize>& first, const std::array<float, kSize>& second, int count) {
  return std::transform_reduce(first.begin(), first.begin() + count, second.begin(), 0.0F);
}

template <size_t kSize>
void add_multiple(std::array<float, kSize>& sum, const std::array<float, kSize>& term, float factor, int count) {
  for (int i = 0; i < count; ++i) sum[i] += term[i] * factor;
}

}  // namespace blocksieve::cpu
