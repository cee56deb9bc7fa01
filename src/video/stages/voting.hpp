// The rules by which a video's blocks are chosen, the same on every device.
//
// A mean query shows only what a row's queries have in common. So single queries vote:
//
//   1. Some of a row's queries score every pooled key, and give each block its share of their softmax. They come in
//      rounds of kVoters.
//   2. Every query gives the block of its own key that key's true share, which no pooled key shows. Its softmax is
//      taken to have the median denominator of the first round.
//
// Scores are taken against keys less their mean, so that the denominators of one row are alike.
//
// The tail's error in a block grows as the block's share times its spread. A density goes to the blocks where that is
// largest, over a group of rows that lie evenly through the head, with at least one for each row. Without a tail, and
// for a top-p, the shares count as they are and each row has its own budget, by select/rules.hpp. So has a row of
// padding, and padding has no vote in any other: what it holds does not reach the real queries.
#pragma once

#include <cmath>
#include <cstdint>

#include "select/rules.hpp"
#include "video/stages/layout.hpp"

namespace blocksieve {

// docs/maintainers/tuning.md has what other numbers give.
inline constexpr int kVoters = 8;
// A round's time grows with the blocks. Shorter rows have more rounds, which then cost little beside the other stages.
inline constexpr int kBlocksOfOneRound = 512;
inline constexpr int kMostRounds = 4;
// A query that attends to its own key also attends to that key's likes.
inline constexpr float kOwnWeight = 4;
// A threshold for a whole head would need memory that is quadratic in its tokens.
inline constexpr int kGroupMembers = 16;
inline constexpr int kNoBlock = -1;

struct Voting : VideoHeads {
  Mask result;  // it may have further heads behind these
  Budget budget;
  bool has_tail;
  // As in Ordering, Pooling and Moments.
  Tensor q_order;
  Tensor own_scores;
  Tensor key_mean;
  Tensor block_of_key;
  Tensor pooled_keys;
  Tensor spreads;
  Tensor biases;

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool shares_budget() const { return has_tail && budget.by_top_p == 0; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int groups() const {
    return ceil_div(static_cast<int>(result.shape[2]), int{kGroupMembers});
  }

  // In base 2. A block with no visible key, or with a token that is not finite, is not among those that voters see.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float bias_of(const RowIndex& block) const {
    const bool is_seen = block.row * kChunk < layout.length(block.batch) &&
                         *element_at<float>(spreads, block.batch, block.head, block.row) >= 0;
    return is_seen ? *element_at<float>(biases, block.batch, block.head, block.row) : -INFINITY;
  }
};

// Its members are the rows `at.row`, `at.row + groups` and so on. Scores here are in base 2.
class RowGroup {
 public:
  BLOCKSIEVE_HOST_DEVICE RowGroup(const Voting& voting, const RowIndex& at)
      : voting_(voting),
        at_(at),
        kv_head_(voting.kv_head(at.head)),
        length_(voting.layout.length(at.batch)),
        free_(Places(voting.layout, at.batch, Side::kQueries).free()),
        first_padding_(Places(voting.layout, at.batch, Side::kQueries).moving().end),
        rivals_(voting.rivals(at.batch)),
        shares_budget_(voting.shares_budget()),
        spreads_(element_at<float>(voting.spreads, at.batch, kv_head_)) {}

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE const RowIndex& at() const { return at_; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int64_t kv_head() const { return kv_head_; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int candidates() const { return ceil_div(length_, int{kChunk}); }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE const Interval& rivals() const { return rivals_; }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool exists(int member) const { return places(member).size() > 0; }

  // Else the member keeps every candidate.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool votes(int member) const {
    return exists(member) && rivals_.size() > 0 && free_.has(places(member).begin) && free_.has(places(member).end - 1);
  }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool shares_budget(int member) const {
    return shares_budget_ && votes(member) && places(member).begin < first_padding_;
  }

  // The places of those that may vote.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE Interval queries(int member) const {
    const Interval real = places(member).within({0, first_padding_});
    return real.size() > 0 ? real : places(member);
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int rounds() const {
    return std::clamp(kBlocksOfOneRound / std::max(candidates(), 1), 1, int{kMostRounds});
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE uint32_t* words(int member) const {
    const Mask& mask = voting_.result;
    return mask.bits + ((at_.batch * mask.shape[1] + at_.head) * mask.shape[2] + row(member)) * mask_words(mask);
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int voter_place(int member, int round, int voter) const {
    const Interval all = queries(member);
    return all.begin + (2 * (voter * rounds() + round) + 1) * all.size() / (2 * kVoters * rounds());
  }

  // A caller's order may be wrong, and any token will do then.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int token_at(int place) const {
    const int token = *element_at<int32_t>(voting_.q_order, at_.batch, at_.head, place);
    return std::min(std::max(token, 0), voting_.layout.q_tokens - 1);
  }

  // Of a free query: -inf if it does not see its own key.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float own_score(int token) const {
    return sees_own_key(token) ? *element_at<float>(voting_.own_scores, at_.batch, at_.head, token) : -INFINITY;
  }

  // kNoBlock unless it is a rival.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int own_block(int token) const {
    const int key = token + voting_.layout.shift(Side::kQueries);
    const int32_t* const stored = element_at<int32_t>(voting_.block_of_key, at_.batch, kv_head_, key);
    const int block = sees_own_key(token) ? *stored : kNoBlock;
    return rivals_.has(block) ? block : kNoBlock;
  }

  // The denominator of a voter, from that over the pooled keys.
  static BLOCKSIEVE_HOST_DEVICE float with_own_key(float pooled, float own) {
    return fmaxf(pooled, own) + log2f(1 + exp2f(-fabsf(pooled - own)));
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int power() const { return shares_budget_ ? 2 : 1; }
  // What a share adds to its block's votes. A query that is not finite has no vote.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float vote(float share) const {
    const float bounded = std::min(1.0F, std::max(0.0F, share));
    return power() == 2 ? bounded * bounded : bounded;
  }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float own_vote(float own_score, float median_denominator) const {
    return (shares_budget_ ? kOwnWeight : 1) * vote(1 / (1 + exp2f(median_denominator - own_score)));
  }
  // A voter stands for so many queries.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float voter_weight(int member) const {
    return static_cast<float>(queries(member).size()) / static_cast<float>(kVoters * rounds());
  }

  // Of each block, and then more up to a multiple of kChunk.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE const float* spreads() const { return spreads_; }

  // What a rival is ranked by. It is positive, or NaN for a block that is not all finite.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float worth(float votes, float spread) const {
    return shares_budget_ ? shared_worth(votes, spread, [](float square) { return sqrtf(square); })
                          : std::max(float{kLeastVotes}, votes) + 0 * spread;
  }
  template <typename Root>
  static BLOCKSIEVE_HOST_DEVICE float shared_worth(float votes, float spread, const Root& root) {
    return root(std::max(float{kLeastVotes}, votes)) * (spread + 1e-12F);
  }

  // Its natural logarithm, as select/rules.hpp takes it.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float score(int block, float votes) const {
    return rivals_.has(block) ? logf(worth(votes, spreads_[block])) : -kLargestScore;
  }

  // For a member with a budget of its own.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE RowRule rule() const {
    return {voting_.budget, at_.head, candidates(), rivals_};
  }

  // How many rivals so many members that share the budget keep together.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int shared_target(int members) const {
    return std::max(static_cast<int>(round(share_of(voting_.budget, at_.head) * members * rivals_.size())), members);
  }

  // Of `all` blocks at the threshold, `kept` are kept. Gives how many in a member that has `own`, after `earlier`.
  static BLOCKSIEVE_HOST_DEVICE int share_of_ties(int64_t kept, int64_t all, int64_t earlier, int64_t own) {
    return own == 0 ? 0 : static_cast<int>(kept * (earlier + own) / all - kept * earlier / all);
  }

 private:
  static constexpr float kLeastVotes = 1e-25F;

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int row(int member) const { return at_.row + member * voting_.groups(); }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE Interval places(int member) const {
    const int first = row(member) * kVideoQueries;
    return {first, std::min(first + kVideoQueries, voting_.layout.q_tokens)};
  }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool sees_own_key(int token) const {
    return token + voting_.layout.shift(Side::kQueries) < length_;
  }

  const Voting& voting_;
  RowIndex at_;
  int64_t kv_head_;
  int length_;
  Interval free_;
  int first_padding_;
  Interval rivals_;
  bool shares_budget_;
  const float* spreads_;
};

}  // namespace blocksieve
