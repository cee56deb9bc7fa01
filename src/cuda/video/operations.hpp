#pragma once

#include "video/operations.hpp"

namespace blocksieve::gpu {

const MaskOperations& mask_operations();
const TokenOperations& token_operations();

}  // namespace blocksieve::gpu
