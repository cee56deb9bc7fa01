// The results of tokens that no tile holds: those outside every packed sequence, and keys past a length.
#pragma once

#include <vector>

#include "cpu/common/route.hpp"

namespace blocksieve::cpu {

std::vector<Tokens> unused_tokens(const Pairs& pairs, Side side);

void write_zeros(const Tensor& tensor, const Tokens& tokens);

}  // namespace blocksieve::cpu
