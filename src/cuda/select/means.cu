#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "cuda/common/launch.cuh"
#include "cuda/common/staging.hpp"
#include "cuda/select/means.hpp"

namespace blocksieve::gpu {
namespace {

template <typename Element, int kWidth>
struct alignas(sizeof(Element) * kWidth) Vector {
  Element at[kWidth];
};

BLOCKSIEVE_HOST_DEVICE int64_t vector_count(const Tensor& tokens, const Means& means, int width) {
  return tokens.shape[0] * tokens.shape[1] * means.blocks * (tokens.shape[3] / width);
}

// A thread sums kWidth channels down one block.
template <typename Element, int kWidth>
__global__ void pool_blocks(const Tensor tokens, const Visibility rules, const Means means) {
  const int64_t dim = tokens.shape[3];
  for_each_thread(vector_count(tokens, means, kWidth), [&](int64_t flat) {
    const int64_t channel = flat * kWidth % dim;
    const auto [batch, head, block] = RowIndex::of(flat * kWidth / dim, tokens.shape[1], means.blocks);
    const int first_token = block * means.block_tokens;
    const int count = Sequence(rules, batch).readable(first_token, means.block_tokens);
    const Element* first = element_at<Element>(tokens, batch, head, first_token, channel);
    const float share = 1.0F / static_cast<float>(count);
    float mean[kWidth] = {};
#pragma unroll 8
    for (int token = 0; token < count; ++token) {
      const auto vector = *reinterpret_cast<const Vector<Element, kWidth>*>(first + token * tokens.strides[2]);
#pragma unroll
      for (int i = 0; i < kWidth; ++i) mean[i] = fmaf(static_cast<float>(vector.at[i]), share, mean[i]);
    }
    float* to = means.data + ((batch * tokens.shape[1] + head) * dim + channel) * means.blocks + block;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) to[i * means.blocks] = mean[i];
  });
}

template <typename Element>
void pool_as(const Tensor& tokens, const Visibility& rules, const Means& means, const Context& context) {
  constexpr int kWidth = kVectorBytes / sizeof(Element);
  const bool wide = has_vector_rows(tokens);
  launch(wide ? pool_blocks<Element, kWidth> : pool_blocks<Element, 1>,
         Grid::covering(vector_count(tokens, means, wide ? kWidth : 1)), context, tokens, rules, means);
}

}  // namespace

void find_means(const Tensor& tokens, const Visibility& rules, const Means& means, const Context& context) {
  auto run = pool_as<float>;
  if (tokens.dtype == BLOCKSIEVE_BFLOAT16) run = pool_as<__nv_bfloat16>;
  if (tokens.dtype == BLOCKSIEVE_FLOAT16) run = pool_as<__half>;
  run(tokens, rules, means, context);
}

}  // namespace blocksieve::gpu
