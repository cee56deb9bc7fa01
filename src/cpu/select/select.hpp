// Chooses blocks by the rules of select/rules.hpp.
#pragma once

#include <cstddef>
#include <vector>

#include "core/backend.hpp"
#include "cpu/select/mask_row.hpp"
#include "select/rules.hpp"

namespace blocksieve::cpu {

size_t select_workspace_bytes(const Selection& selection);
void select(const Selection& selection, const Context& context);

// From the products of the row's candidates. `spreading` is null unless the density is to be spread.
void choose_row(MaskRow& row, const RowRule& rule, std::vector<float> products, const Selection* spreading = nullptr,
                int q_block = 0);

}  // namespace blocksieve::cpu
