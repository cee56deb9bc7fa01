#pragma once

#include "core/backend.hpp"
#include "select/ordering.hpp"

namespace blocksieve::cpu {

void order(const Ordering& ordering, const Context& context);

}  // namespace blocksieve::cpu
