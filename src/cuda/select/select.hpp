#pragma once

#include "core/backend.hpp"
#include "select/selection.hpp"

namespace blocksieve::gpu {

size_t select_workspace_bytes(const Selection& selection);
void select(const Selection& selection, const Context& context);

}  // namespace blocksieve::gpu
