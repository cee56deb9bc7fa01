// The parts of the kernels that the forward pass needs.
#pragma once

// Each part uses those above it.
// clang-format off
#include "cpu/kernel/rows.hpp"
#include "cpu/kernel/exp2.hpp"
#include "cpu/kernel/lookahead.hpp"
#include "cpu/kernel/product.hpp"
#include "cpu/kernel/lines.hpp"
#include "cpu/kernel/sight.hpp"
#include "cpu/kernel/weights.hpp"
#include "cpu/kernel/modifier.hpp"
#include "cpu/kernel/float_products.hpp"
#include "cpu/kernel/panel.hpp"
#include "cpu/kernel/attend.hpp"
// clang-format on
