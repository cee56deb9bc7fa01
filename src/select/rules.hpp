// The rules by which a row of a mask is chosen, the same on every device.
//
// A block's score estimates the logarithm of the attention that its keys get from its queries: the scaled product of
// their means, plus ln(keys). A row takes its pinned blocks, then others by falling score, the lower index first among
// equals, until their weights add up to the target. A density is then chosen again, from scores that are spread.
//
// A mean query leaves out its strays (strays.hpp). A mean key does not: a block whose score is not finite is always
// kept, so that the result shows it, and has no share in the estimated attention.
//
// In a video, a prior takes the place of ln(keys). And the blocks that hold a row's own keys come first, since a mean
// query shows nothing of each token's attention to itself: within a density, and on top of a top-p.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>

#include "select/selection.hpp"

namespace blocksieve {

inline constexpr float kAttentionOfBest = 0x1p31F;
inline constexpr float kOwnBlockBonus = 1024;
inline constexpr int kNoBlock = -1;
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

class RowRule {
 public:
  BLOCKSIEVE_HOST_DEVICE RowRule(const Selection& selection, const RowIndex& at)
      : sequence_(selection.visibility, at.batch),
        block_keys_(static_cast<int>(selection.result.block[1])),
        scale_(selection.scale),
        share_(share_of(selection.budget, at.head)),
        by_top_p_(selection.budget.by_top_p != 0),
        has_given_scores_(is_given(selection.scores)) {
    const int block_queries = static_cast<int>(selection.result.block[0]);
    const int first_query = at.row * block_queries;
    const int last_query = std::min(first_query + block_queries, selection.visibility.q_tokens) - 1;
    candidates_ = ceil_div(sequence_.key_end(last_query), block_keys_);
    pin(selection, first_query, last_query);
    if (selection.is_video()) {
      const VideoHints& video = selection.video;
      priors_ = element_at<float>(video.priors, at.batch, selection.kv_head(at.head));
      block_of_key_ = element_at<int32_t>(video.block_of_key, at.batch, selection.kv_head(at.head));
      queries_ = element_at<int32_t>(video.q_order, at.batch, at.head, first_query);
      query_count_ = last_query + 1 - first_query;
      const Interval inner = video.grid.within({0, sequence_.length}).inner_chunks();
      const bool may_skip = video.grid.has(first_query) && video.grid.has(last_query);
      rivals_ = may_skip && inner.begin < inner.end ? inner : Interval{0, 0};
    }
  }

  // Blocks from this one on hold no key that the row's queries see, and stay off.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int candidates() const { return candidates_; }

  // The candidates that compete. The others are pinned: the causal diagonal, without which a query could see nothing,
  // those that Pins names, and what lies outside a video's grid.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE const Interval& rivals() const { return rivals_; }

  // The rival that holds the key of the row's n-th query; or kNoBlock, as always outside a video.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int own_block(int query) const {
    if (query >= query_count_) return kNoBlock;
    const int token = queries_[query];
    const int block = Interval{0, sequence_.length}.has(token) ? block_of_key_[token] : kNoBlock;
    return rivals_.has(block) ? block : kNoBlock;
  }

  // Always finite, so that scores have an order whatever the input holds.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float score(int kv_block, float product_of_means) const {
    const float prior = priors_ != nullptr ? priors_[kv_block] : log_of_visible_share(kv_block);
    const float score = scale_ * product_of_means + prior;
    // A caller's own -inf means "last".
    return has_given_scores_ || fabsf(score) < INFINITY ? fminf(fmaxf(score, -kLargestScore), kLargestScore)
                                                        : kNotFinite;
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE uint64_t weight(float score, float best_score) const {
    return by_top_p_ ? attention_of(score, best_score) : 1;
  }

  // `total` is the weight of all candidates.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE uint64_t target(uint64_t total) const {
    const uint64_t on_top = by_top_p_ ? 0 : local_blocks_;
    const double share = share_ * static_cast<double>(total - on_top);
    return on_top + std::max<uint64_t>(static_cast<uint64_t>(by_top_p_ ? ceil(share) : round(share)), 1);
  }

 private:
  BLOCKSIEVE_HOST_DEVICE void pin(const Selection& selection, int first_query, int last_query) {
    const Pins& pins = selection.pins;
    rivals_ = {std::min(ceil_div(pins.sink, block_keys_), candidates_), candidates_};
    int real_queries = selection.visibility.q_tokens;
    if (selection.visibility.causal) {
      const int own_key = std::max(sequence_.key_end(first_query) - 1, 0);
      const int diagonal = std::max(own_key / block_keys_, rivals_.begin);
      rivals_.end = std::max(std::max(own_key - pins.local, 0) / block_keys_, rivals_.begin);
      local_blocks_ = diagonal - rivals_.end;
      if (const int before_length = sequence_.length - sequence_.shift(); before_length > 0)
        real_queries = before_length;
    }
    const Interval dense{real_queries - pins.dense_queries, real_queries};
    if (dense.within({first_query, last_query + 1}).size() > 0) rivals_ = {0, 0};
  }

  // Not from `readable`: ptxas 12.9 merges an integer comparison into the clamp before it, and gets it wrong.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float log_of_visible_share(int kv_block) const {
    const int keys = sequence_.length - kv_block * block_keys_;
    return keys < block_keys_ ? logf(static_cast<float>(keys) / static_cast<float>(block_keys_)) : 0;
  }

  static BLOCKSIEVE_HOST_DEVICE double share_of(const Budget& budget, int64_t head) {
    return is_given(budget.head_shares) ? fminf(fmaxf(*element_at<float>(budget.head_shares, head), 0), 1)
                                        : budget.share;
  }

  Sequence sequence_;
  int block_keys_;
  float scale_;
  double share_;
  bool by_top_p_;
  bool has_given_scores_;
  int candidates_;
  Interval rivals_{};
  int local_blocks_ = 0;  // pinned for no other reason
  // Of a video.
  const float* priors_ = nullptr;
  const int32_t* block_of_key_ = nullptr;
  const int32_t* queries_ = nullptr;
  int query_count_ = 0;
};

}  // namespace blocksieve
