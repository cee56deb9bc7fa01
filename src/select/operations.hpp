// What a device offers to make and read masks. Each is called only with checked arguments that have work.
#pragma once

#include <cstddef>

#include "core/backend.hpp"
#include "select/counting.hpp"
#include "select/selection.hpp"

namespace blocksieve {

struct MaskOperations {
  size_t (*select_workspace_bytes)(const Selection&);
  void (*select)(const Selection&, const Context&);
  void (*from_dense)(const Tensor& blocks, const Mask&, const Context&);
  void (*to_dense)(const Mask&, const Tensor& blocks, const Context&);
  void (*from_indices)(const Tensor& indices, const Tensor& counts, const Mask&, const Context&);
  void (*count_pairs)(const Counting&, const Context&);
};

}  // namespace blocksieve
