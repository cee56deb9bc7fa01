// Checks the arguments that say which keys a query sees and how it weighs them, and enters them in a problem.
#pragma once

#include "core/problem.hpp"

namespace blocksieve {

// A number of tokens or blocks that may exceed the sequence by any amount.
int checked_reach(const char* name, int64_t reach);

void set_sequences(Pairs& pairs, const blocksieve_packing& packing, const Tensor& key_lengths);
void set_window(Pairs& pairs, const blocksieve_window& window, bool causal);
void set_streaming(Pairs& pairs, const blocksieve_streaming& streaming);
void set_chunk_lengths(Pairs& pairs, const Tensor& lengths);

Modifiers make_modifiers(const Pairs& pairs, const blocksieve_dropout& dropout, const Tensor& alibi_slopes);

// Reads the rules' tensors, which must be on the host.
void check_rule_values(const Visibility& rules);

}  // namespace blocksieve
