#pragma once

#include "core/backend.hpp"
#include "video/stages/ordering.hpp"

namespace blocksieve::gpu {

// q and k have 16 bits.
size_t order_workspace_bytes(const Ordering& ordering);
void order(const Ordering& ordering, const Context& context);

}  // namespace blocksieve::gpu
