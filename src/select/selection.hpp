// A checked request to choose blocks.
#pragma once

#include "core/problem.hpp"

namespace blocksieve {

using Budget = blocksieve_budget;

// In a block of a video. Its keys are one chunk.
inline constexpr int kVideoQueries = 128;

// What a video adds to a selection. Its q is in its order, and its k holds one token for each block.
struct VideoHints {
  Interval grid{};  // only whole blocks of visible keys within it may be skipped, and only by queries within it
  Tensor q_order{};
  // As in Pooling.
  Tensor priors{};
  Tensor block_of_key{};
};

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
  VideoHints video{};

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool is_video() const { return is_given(video.q_order); }

  // How many tokens of q or k make a mean.
  [[nodiscard]] int tokens_to_pool(Side side) const {
    return is_video() && side == Side::kKeys ? 1 : static_cast<int>(result.block[static_cast<int>(side)]);
  }
};

Selection make_selection(const blocksieve_select_args& args);
Selection make_selection(const blocksieve_rank_args& args);

void check_budget(const Budget& budget, int64_t heads, int32_t device);
// Reads `head_shares`, which must be on the host.
void check_shares(const Tensor& head_shares, bool by_top_p);
// Of a mask that is to be written.
void check_result_mask(const Mask& mask, const Pairs& pairs);

}  // namespace blocksieve
