// The kernels, written once over a vector type. prelude.hpp says how they are compiled.
#pragma once

// Each part uses those above it.
// clang-format off
#include "cpu/kernel/rows.hpp"
#include "cpu/kernel/means.hpp"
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
#include "cpu/kernel/gradient.hpp"
#include "cpu/kernel/survey.hpp"
#include "cpu/kernel/query_gradient.hpp"
#include "cpu/kernel/key_gradients.hpp"
// clang-format on

constexpr Kernels kEntryPoints{.panel_rows = kPanel,
                               .attend = attend<FloatProducts>,
                               .attend_bfloat16 = attend<FloatProducts>,
                               .query_gradient = query_gradient,
                               .key_gradients = key_gradients,
                               .mean = mean,
                               .products = products};
