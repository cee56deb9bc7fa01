// The rules by which a row of a mask is chosen, the same on every device.
//
// A block's score estimates the logarithm of the attention that its keys get from its queries: the scaled product of
// their means, plus ln(keys). A row takes its pinned blocks, then others by falling score, the lower index first among
// equals, until their weights add up to the target. A density is then chosen again, from scores that are spread.
//
// A mean query leaves out its strays (strays.hpp). A mean key does not: a block whose score is not finite is always
// kept, so that the result shows it, and has no share in the estimated attention.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "select/selection.hpp"

namespace blocksieve {

inline constexpr float kAttentionOfBest = 0x1p31F;
inline constexpr float kLargestScore = 1e38F;
// Stands for any score that is not finite.
inline constexpr float kNotFinite = 2 * kLargestScore;

BLOCKSIEVE_HOST_DEVICE float better_score(float best_score, float score) {
  return score == kNotFinite ? best_score : fmaxf(best_score, score);
}

// Integers, so that a sum does not depend on its order; at least 1, so that a top-p of 1 keeps every block.
BLOCKSIEVE_HOST_DEVICE uint64_t attention_of(float score, float best_score) {
  return score == kNotFinite ? 1 : 1 + static_cast<uint32_t>(expf(score - best_score) * kAttentionOfBest);
}

// Always finite, so that scores have an order whatever the input holds.
BLOCKSIEVE_HOST_DEVICE float ordered_score(float score) {
  return fabsf(score) < INFINITY ? fminf(fmaxf(score, -kLargestScore), kLargestScore) : kNotFinite;
}

BLOCKSIEVE_HOST_DEVICE double share_of(const Budget& budget, int64_t head) {
  return is_given(budget.head_shares) ? fminf(fmaxf(*element_at<float>(budget.head_shares, head), 0), 1) : budget.share;
}

class RowRule {
 public:
  // For a budget that is a share of the rivals alone. Scores are ready, and the lowest there are for other blocks.
  BLOCKSIEVE_HOST_DEVICE RowRule(const Budget& budget, int64_t head, int candidates, const Interval& rivals)
      : share_(share_of(budget, head)),
        by_top_p_(budget.by_top_p != 0),
        candidates_(candidates),
        rivals_(rivals),
        on_top_(candidates - rivals.size()) {}

  BLOCKSIEVE_HOST_DEVICE RowRule(const Selection& selection, const RowIndex& at)
      : RowRule(selection.budget, at.head, 0, {0, 0}) {
    const Sequence sequence(selection.visibility, at.batch);
    length_ = sequence.length;
    block_keys_ = static_cast<int>(selection.result.block[1]);
    scale_ = selection.scale;
    has_given_scores_ = is_given(selection.scores);
    const int block_queries = static_cast<int>(selection.result.block[0]);
    const int first_query = at.row * block_queries;
    const int last_query = std::min(first_query + block_queries, selection.visibility.q_tokens) - 1;
    candidates_ = ceil_div(sequence.key_end(last_query), block_keys_);
    pin(selection, sequence, first_query, last_query);
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool by_top_p() const { return by_top_p_; }

  // Blocks from this one on hold no key that the row's queries see, and stay off.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int candidates() const { return candidates_; }

  // The candidates that compete. The others are pinned: the causal diagonal, without which a query could see nothing,
  // and those that Pins names.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE const Interval& rivals() const { return rivals_; }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float score(int kv_block, float product_of_means) const {
    const float score = scale_ * product_of_means + log_of_visible_share(kv_block);
    // A caller's own -inf means "last".
    return ordered_score(has_given_scores_ ? fminf(fmaxf(score, -kLargestScore), kLargestScore) : score);
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE uint64_t weight(float score, float best_score) const {
    return by_top_p_ ? attention_of(score, best_score) : 1;
  }

  // `total` is the weight of all candidates.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE uint64_t target(uint64_t total) const {
    const double share = share_ * static_cast<double>(total - on_top_);
    return on_top_ + std::max<uint64_t>(static_cast<uint64_t>(by_top_p_ ? ceil(share) : round(share)), 1);
  }

 private:
  BLOCKSIEVE_HOST_DEVICE void pin(const Selection& selection, const Sequence& sequence, int first_query,
                                  int last_query) {
    const Pins& pins = selection.pins;
    rivals_ = {std::min(ceil_div(pins.sink, block_keys_), candidates_), candidates_};
    int real_queries = selection.visibility.q_tokens;
    if (selection.visibility.causal) {
      const int own_key = std::max(sequence.key_end(first_query) - 1, 0);
      const int diagonal = std::max(own_key / block_keys_, rivals_.begin);
      rivals_.end = std::max(std::max(own_key - pins.local, 0) / block_keys_, rivals_.begin);
      on_top_ = by_top_p_ ? 0 : diagonal - rivals_.end;
      if (const int before_length = sequence.length - sequence.shift(); before_length > 0) real_queries = before_length;
    }
    const Interval dense{real_queries - pins.dense_queries, real_queries};
    if (dense.within({first_query, last_query + 1}).size() > 0) rivals_ = {0, 0};
  }

  // Not from `readable`: ptxas 12.9 merges an integer comparison into the clamp before it, and gets it wrong.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float log_of_visible_share(int kv_block) const {
    const int keys = length_ - kv_block * block_keys_;
    return keys < block_keys_ ? logf(static_cast<float>(keys) / static_cast<float>(block_keys_)) : 0;
  }

  double share_;
  bool by_top_p_;
  int candidates_;
  Interval rivals_;
  int on_top_;  // pinned blocks that are no part of the budget; each weighs 1
  float scale_ = 1;
  int length_ = kUnbounded;
  int block_keys_ = 1;
  bool has_given_scores_ = false;
};

}  // namespace blocksieve
