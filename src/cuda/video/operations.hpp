#pragma once

#include "video/operations.hpp"

namespace blocksieve::gpu {

const TokenOperations& token_operations();

}  // namespace blocksieve::gpu
