// Chooses blocks by the rules of select/rules.hpp.
#pragma once

#include <cstddef>

#include "core/backend.hpp"
#include "select/selection.hpp"

namespace blocksieve::cpu {

size_t select_workspace_bytes(const Selection& selection);
void select(const Selection& selection, const Context& context);

}  // namespace blocksieve::cpu
