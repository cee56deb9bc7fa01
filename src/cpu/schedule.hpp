// Cuts a problem's queries into tasks, so that all threads finish together.
#pragma once

#include <vector>

#include "core/backend.hpp"
#include "cpu/isa.hpp"

namespace blocksieve::cpu {

struct Schedule {
  std::vector<Tokens> tasks;  // to be started in this order
  int threads = 1;
};

Schedule make_schedule(const Problem& problem, const Context& context, int panel_queries);

}  // namespace blocksieve::cpu
