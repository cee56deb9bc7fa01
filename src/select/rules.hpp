// The rules by which a row of a mask is chosen, the same on every device.
//
// A block's score estimates the logarithm of the attention that its keys get from its queries: the scaled product of
// their means, plus ln(keys). A row takes its pinned blocks, then others by falling score, the lower index first among
// equals, until their weights add up to the target. A density is then chosen again, from scores that are spread.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "select/selection.hpp"

namespace blocksieve {

inline constexpr float kAttentionOfBest = 0x1p31F;

// Integers, so that a sum does not depend on its order; at least 1, so that a top-p of 1 keeps every block.
BLOCKSIEVE_HOST_DEVICE uint64_t attention_of(float score, float best_score) {
  return 1 + static_cast<uint32_t>(expf(score - best_score) * kAttentionOfBest);
}

class RowRule {
 public:
  BLOCKSIEVE_HOST_DEVICE RowRule(const Selection& selection, int64_t batch, int q_block)
      : sequence_(selection.visibility, batch),
        block_keys_(static_cast<int>(selection.result.block[1])),
        scale_(selection.scale),
        budget_(selection.budget),
        by_top_p_(selection.by_top_p) {
    const int block_queries = static_cast<int>(selection.result.block[0]);
    const int first_query = q_block * block_queries;
    const int last_query = std::min(first_query + block_queries, selection.visibility.q_tokens) - 1;
    candidates_ = ceil_div(sequence_.key_end(last_query), block_keys_);
    first_pinned_ = selection.visibility.causal ? std::max(sequence_.key_end(first_query) - 1, 0) / block_keys_ : candidates_;
  }

  // Blocks from this one on hold no key that the row's queries see, and stay off.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int candidates() const { return candidates_; }

  // Candidates from this one on are always kept: the causal diagonal, without which a query could see nothing.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int first_pinned() const { return first_pinned_; }

  // Always finite, so that scores have an order whatever the input holds.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float score(int kv_block, float product_of_means) const {
    constexpr float kLimit = 1e38F;
    const int keys = sequence_.readable(kv_block * block_keys_, block_keys_);
    // Compared as floats: ptxas 12.9 merges an integer comparison into the clamp before it, and gets it wrong.
    const float share = static_cast<float>(keys) / static_cast<float>(block_keys_);
    const float short_block = share < 1 ? logf(share) : 0;
    return fminf(fmaxf(scale_ * product_of_means + short_block, -kLimit), kLimit);
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE uint64_t weight(float score, float best_score) const {
    return by_top_p_ ? attention_of(score, best_score) : 1;
  }

  // `total` is the weight of all candidates.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE uint64_t target(uint64_t total) const {
    const double share = budget_ * static_cast<double>(total);
    return std::max<uint64_t>(static_cast<uint64_t>(by_top_p_ ? ceil(share) : round(share)), 1);
  }

 private:
  Sequence sequence_;
  int block_keys_;
  float scale_;
  double budget_;
  bool by_top_p_;
  int candidates_;
  int first_pinned_;
};

}  // namespace blocksieve
