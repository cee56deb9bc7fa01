// The parts of the kernels that the forward pass needs.
#pragma once

// Each part uses those above it.
// clang-format off
#include "cpu/kernel/common/rows.hpp"
#include "cpu/kernel/common/exp2.hpp"
#include "cpu/kernel/common/prefetcher.hpp"
#include "cpu/kernel/common/product.hpp"
#include "cpu/kernel/common/lines.hpp"
#include "cpu/kernel/common/edge_mask.hpp"
#include "cpu/kernel/common/weights.hpp"
#include "cpu/kernel/common/modifier.hpp"
#include "cpu/kernel/forward/float_products.hpp"
#include "cpu/kernel/forward/panel.hpp"
#include "cpu/kernel/forward/forward.hpp"
// clang-format on
