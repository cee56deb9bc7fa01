#pragma once

#include "core/backend.hpp"
#include "video/stages/gathering.hpp"

namespace blocksieve::gpu {

inline constexpr int kMaxDimOfCosines = 128;

// Writes only the cosines of a gathering, on the current device.
void sum_cosines(const Gathering& gathering, const Context& context);

}  // namespace blocksieve::gpu
