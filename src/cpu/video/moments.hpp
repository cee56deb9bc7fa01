#pragma once

#include "core/backend.hpp"
#include "video/stages/moments.hpp"

namespace blocksieve::cpu {

void find_moments(const Moments& moments, const Context& context);
void tilt(const Tilting& tilting, const Context& context);

}  // namespace blocksieve::cpu
