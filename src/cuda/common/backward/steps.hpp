// The small kernels before and after a backward pass's main ones.
#pragma once

#include "cuda/common/backward/backward.hpp"

namespace blocksieve::gpu {

void fill_statistics(const Backward& pass, const StatisticsTable& table, const Context& context);
void transpose_mask(const Mask& mask, const Mask& transposed, const Context& context);
// Adds a gradient's parts, in their order, and writes its tensor.
void round_sums(const Gradient& gradient, Side side, const Visibility& rules, const Context& context);

}  // namespace blocksieve::gpu
