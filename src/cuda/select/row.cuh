// A warp chooses one row of a mask. It finds the lowest score that is kept one bit at a time, which needs no sort.
#pragma once

#include "cuda/common/warp.cuh"
#include "select/spread.hpp"

namespace blocksieve::gpu {

class RowChooser {
 public:
  // `scores` comes in as products of means. Lane i works on the blocks i, i + 32 and so on.
  __device__ RowChooser(const Selection& selection, const RowIndex& at, float* scores)
      : selection_(selection), rule_(selection, at), row_(at.row), scores_(scores) {
    for (int block = lane_index(); block < rule_.candidates(); block += kWarp) {
      scores_[block] = rule_.score(block, scores_[block]);
      best_ = fmaxf(best_, scores_[block]);
    }
    best_ = max_over(kWarp, best_);
  }

  __device__ void choose(uint32_t* words) {
    const bool by_top_p = selection_.budget.by_top_p != 0;
    if (selection_.is_video() && !by_top_p) favour_own_blocks();
    const int64_t total = weight_from(0, {0, rule_.candidates()});
    const int64_t pinned = total - weight_from(0, rule_.rivals());
    const int64_t wanted = static_cast<int64_t>(rule_.target(total)) - pinned;
    if (selection_.spreads && wanted > 0 && wanted < rule_.rivals().size()) spread_scores(wanted);
    for_each_block(wanted, [&](int block, bool kept) {
      const uint32_t bits = lanes_where(kept);
      if (lane_index() == 0) words[block / kWordBits] = bits;
    });
    if (selection_.is_video() && by_top_p) keep_own_blocks(words);
  }

 private:
  // Unpinned blocks above this rank are kept, and the first `ties` at it.
  struct Cut {
    uint32_t rank;
    int64_t ties;
  };

  // Unsigned integers in the order of the scores.
  static BLOCKSIEVE_DEVICE uint32_t rank_of(float score) {
    const uint32_t bits = __float_as_uint(score);
    return bits ^ (bits >> 31 != 0 ? ~0U : 1U << 31);
  }
  static BLOCKSIEVE_DEVICE float score_of(uint32_t rank) {
    return __uint_as_float(rank ^ (rank >> 31 != 0 ? 1U << 31 : ~0U));
  }

  static BLOCKSIEVE_DEVICE int first_of_lane(const Interval& blocks) {
    return blocks.begin + ((lane_index() - blocks.begin) & (kWarp - 1));
  }

  // Lanes that meet in a block all write the same score.
  BLOCKSIEVE_DEVICE void favour_own_blocks() const {
    constexpr int kEach = kVideoQueries / kWarp;
    int blocks[kEach];
    float scores[kEach];
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      blocks[i] = rule_.own_block(i * kWarp + lane_index());
      scores[i] = blocks[i] != kNoBlock ? scores_[blocks[i]] : 0;
    }
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kEach; ++i) {
      if (blocks[i] != kNoBlock) scores_[blocks[i]] = scores[i] + kOwnBlockBonus;
    }
    __syncwarp();
  }

  BLOCKSIEVE_DEVICE void keep_own_blocks(uint32_t* words) const {
    __syncwarp();
    for (int query = lane_index(); query < kVideoQueries; query += kWarp) {
      const int block = rule_.own_block(query);
      if (block != kNoBlock) atomicOr(words + block / kWordBits, 1U << block % kWordBits);
    }
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE int64_t weight_from(uint32_t lowest_rank, const Interval blocks) const {
    if (selection_.budget.by_top_p == 0) {
      int count = 0;
#pragma unroll 8
      for (int block = first_of_lane(blocks); block < blocks.end; block += kWarp) {
        count += static_cast<int>(rank_of(scores_[block]) >= lowest_rank);
      }
      return __reduce_add_sync(kAllLanes, count);
    }
    uint64_t sum = 0;
#pragma unroll 4
    for (int block = first_of_lane(blocks); block < blocks.end; block += kWarp) {
      if (rank_of(scores_[block]) >= lowest_rank) sum += rule_.weight(scores_[block], best_);
    }
    return static_cast<int64_t>(sum_over(kWarp, sum));
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE Cut find_cut(int64_t wanted) const {
    const Interval blocks = rule_.rivals();
    if (wanted <= 0 || blocks.size() == 0) return {~0U, 0};
    uint32_t rank = 0;
    for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
      const int64_t weight = weight_from(rank | bit, blocks);
      if (weight >= wanted) rank |= bit;
      if (weight == wanted) return {rank, blocks.end};
    }
    const auto tie_weight = static_cast<int64_t>(rule_.weight(score_of(rank), best_));
    return {rank, ceil_div(wanted - weight_from(rank + 1, blocks), tie_weight)};
  }

  // All lanes call `visit(block, kept)` together, for each bit of the row's words.
  template <typename Visit>
  BLOCKSIEVE_DEVICE void for_each_block(int64_t wanted, const Visit& visit) const {
    Cut cut = find_cut(wanted);
    const int bits = mask_words(selection_.result) * kWordBits;
    for (int first = 0; first < bits; first += kWarp) {
      const int block = first + lane_index();
      const bool competes = rule_.rivals().has(block);
      const uint32_t rank = competes ? rank_of(scores_[block]) : 0;
      const uint32_t tied = lanes_where(rank == cut.rank);
      const bool wins_tie = rank == cut.rank && count_bits(tied & ((1U << lane_index()) - 1)) < cut.ties;
      visit(block, competes ? rank > cut.rank || wins_tie : block < rule_.candidates());
      cut.ties -= count_bits(tied);
    }
  }

  BLOCKSIEVE_DEVICE void spread_scores(int64_t wanted) {
    uint64_t all = 0;
    uint64_t skipped = 0;
    for_each_block(wanted, [&](int block, bool kept) {
      const uint64_t attention = block < rule_.candidates() ? attention_of(scores_[block], best_) : 0;
      all += attention;
      skipped += kept ? 0 : attention;
    });
    const Spread spread(selection_, row_, best_, {sum_over(kWarp, all), rule_.candidates()},
                        {sum_over(kWarp, skipped), rule_.rivals().size() - static_cast<int>(wanted)});
    for (int block = first_of_lane(rule_.rivals()); block < rule_.rivals().end; block += kWarp) {
      scores_[block] = spread.score(block, scores_[block]);
    }
  }

  const Selection& selection_;
  RowRule rule_;
  int row_;
  float* scores_;
  float best_ = -INFINITY;
};

}  // namespace blocksieve::gpu
