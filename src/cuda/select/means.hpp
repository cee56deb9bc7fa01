// The mean token of each block.
#pragma once

#include "core/backend.hpp"

namespace blocksieve::gpu {

// Contiguous [batch, heads, dim, blocks]: neighbouring threads of the scoring kernel read neighbouring blocks.
struct Means {
  float* data;
  int blocks;
  int block_tokens;
  bool without_strays;
};

// Tokens that `rules` puts past a sequence's length are not read. A block with no other token has the mean 0.
void find_means(const Tensor& tokens, const Visibility& rules, const Means& means, const Context& context);

}  // namespace blocksieve::gpu
