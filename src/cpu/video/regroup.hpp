#pragma once

#include "core/backend.hpp"
#include "video/stages/pooling.hpp"

namespace blocksieve::cpu {

void gather(const Gathering& gathering, const Context& context);
void pool(const Pooling& pooling, const Context& context);
void scatter(const Regrouping& scattering, const Context& context);

}  // namespace blocksieve::cpu
