// A checked request to choose blocks, and what a device offers to make masks.
#pragma once

#include <cstddef>

#include "core/backend.hpp"

namespace blocksieve {

struct Selection : Pairs {
  Mask result{};  // [batch, heads, q_blocks, kv_blocks]
  double budget = 1;
  bool by_top_p = false;
  bool spreads = false;
};

Selection make_selection(const blocksieve_select_args& args);

// Each is called only with checked arguments and a mask that has at least one block.
struct MaskOperations {
  size_t (*select_workspace_bytes)(const Selection&);
  void (*select)(const Selection&, const Context&);
  void (*from_dense)(const Tensor& blocks, const Mask&, const Context&);
  void (*to_dense)(const Mask&, const Tensor& blocks, const Context&);
  void (*from_indices)(const Tensor& indices, const Tensor& counts, const Mask&, const Context&);
};

}  // namespace blocksieve
