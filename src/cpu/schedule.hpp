// Cuts a problem's queries or keys into tasks, so that all threads finish together.
#pragma once

#include <vector>

#include "core/backend.hpp"
#include "cpu/route.hpp"

namespace blocksieve::cpu {

struct Schedule {
  std::vector<Tile> tasks;  // to be started in this order
  int threads = 1;
};

struct Workload {
  Side side;     // of the tiles
  Mask mask;     // whose rows are of that side
  int products;  // of matrices, for each chunk
};

Schedule make_schedule(const Pairs& pairs, const Workload& workload, const Context& context, int panel_rows);

}  // namespace blocksieve::cpu
