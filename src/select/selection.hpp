// A checked request to choose blocks.
#pragma once

#include "core/problem.hpp"

namespace blocksieve {

using Budget = blocksieve_budget;

// As in blocksieve_select_args.
struct Pins {
  int sink = 0;
  int local = 0;
  int dense_queries = 0;
};

struct Selection : Pairs {
  Mask result{};  // [batch, heads, q_blocks, kv_blocks]
  Budget budget{};
  bool spreads = false;
  Pins pins{};
  Tensor scores{};  // if given, in place of q and k
};

Selection make_selection(const blocksieve_select_args& args);
Selection make_selection(const blocksieve_rank_args& args);

void check_budget(const Budget& budget, int64_t heads, int32_t device);
// Reads `head_shares`, which must be on the host.
void check_shares(const Tensor& head_shares, bool by_top_p);
// Of a mask that is to be written.
void check_result_mask(const Mask& mask, const Pairs& pairs);

}  // namespace blocksieve
