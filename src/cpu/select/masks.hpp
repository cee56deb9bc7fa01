// Converts between a mask's bits and its other forms, and counts them.
#pragma once

#include "core/backend.hpp"
#include "select/counting.hpp"

namespace blocksieve::cpu {

void from_dense(const Tensor& blocks, const Mask& mask, const Context& context);
void to_dense(const Mask& mask, const Tensor& blocks, const Context& context);
void from_indices(const Tensor& indices, const Tensor& counts, const Mask& mask, const Context& context);
void count_pairs(const Counting& counting, const Context& context);

}  // namespace blocksieve::cpu
