#pragma once

#include "select/selection.hpp"

namespace blocksieve::gpu {

const MaskOperations& mask_operations();

}  // namespace blocksieve::gpu
