#pragma once

#include "core/backend.hpp"
#include "video/stages/ordering.hpp"

namespace blocksieve::cpu {

void order(const Ordering& ordering, const Context& context);

}  // namespace blocksieve::cpu
