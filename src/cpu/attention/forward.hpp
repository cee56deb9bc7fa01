// The CPU's forward pass.
#pragma once

#include "core/backend.hpp"

namespace blocksieve::cpu {

void forward(const Problem& problem, const Context& context);

}  // namespace blocksieve::cpu
