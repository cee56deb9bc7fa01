// The GPU's table of operations on masks.
#pragma once

#include "select/operations.hpp"

namespace blocksieve::gpu {

const MaskOperations& mask_operations();

}  // namespace blocksieve::gpu
