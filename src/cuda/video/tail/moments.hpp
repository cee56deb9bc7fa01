#pragma once

#include "core/backend.hpp"
#include "video/stages/moments.hpp"

namespace blocksieve::gpu {

size_t moments_workspace_bytes(const Moments& moments);
void find_moments(const Moments& moments, const Context& context);

size_t tilt_workspace_bytes(const Tilting& tilting);
void tilt(const Tilting& tilting, const Context& context);

}  // namespace blocksieve::gpu
