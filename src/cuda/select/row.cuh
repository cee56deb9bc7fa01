// A warp chooses one row of a mask. It finds the lowest score that is kept by a search, which needs no sort.
#pragma once

#include "cuda/select/search.cuh"
#include "select/spread.hpp"

namespace blocksieve::gpu {

// Unsigned integers in the order of the scores.
BLOCKSIEVE_DEVICE uint32_t rank_of(float score) {
  const uint32_t bits = __float_as_uint(score);
  return bits ^ (bits >> 31 != 0 ? ~0U : 1U << 31);
}
BLOCKSIEVE_DEVICE float score_of(uint32_t rank) { return __uint_as_float(rank ^ (rank >> 31 != 0 ? 1U << 31 : ~0U)); }

// Lane i works on the blocks i, i + 32 and so on.
BLOCKSIEVE_DEVICE int first_of_lane(const Interval& blocks) {
  return blocks.begin + ((lane_index() - blocks.begin) & (kWarp - 1));
}

// Calls `use(block, read(block))` for the lane's blocks, with several reads in flight.
template <typename Read, typename Use>
BLOCKSIEVE_DEVICE void for_own_blocks(const Interval& blocks, const Read& read, const Use& use) {
  constexpr int kAhead = 4;
  int first = first_of_lane(blocks);
  for (; first + (kAhead - 1) * kWarp < blocks.end; first += kAhead * kWarp) {
    decltype(read(0)) values[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) values[i] = read(first + i * kWarp);
#pragma unroll
    for (int i = 0; i < kAhead; ++i) use(first + i * kWarp, values[i]);
  }
#pragma unroll 1
  for (; first < blocks.end; first += kWarp) use(first, read(first));
}

// Rivals above this rank are kept, and the first `ties` at it.
struct Cut {
  uint32_t rank;
  int ties;
};

// All lanes call `visit(word, bits)` together, for kWarp of the row's words at a time. Some may lie past the last.
// Ranks from `certain` on are kept too.
template <typename Rank, typename Visit>
BLOCKSIEVE_DEVICE void for_kept_words(Cut cut, const RowRule& rule, uint32_t certain, int words, const Rank& rank_at,
                                      const Visit& visit) {
  constexpr int kAhead = 8;
  const uint32_t below_kept = min(cut.rank, certain - 1);
  for (int first = 0; first < words; first += kWarp) {
    uint32_t above = 0;
    uint32_t tied = 0;
    for (int done = 0; done < std::min(words - first, int{kWarp}); done += kAhead) {
      uint32_t ranks[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int block = (first + done + i) * kWordBits + lane_index();
        ranks[i] = rule.rivals().has(block) ? rank_at(block) : 0;
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const uint32_t lanes[2] = {lanes_where(ranks[i] > below_kept), lanes_where(ranks[i] == cut.rank)};
        above = lane_index() == done + i ? lanes[0] : above;
        tied = lane_index() == done + i ? lanes[1] : tied;
      }
    }
    const int word = first + lane_index();
    const auto rivals = static_cast<uint32_t>(rule.rivals().bits_from(word * kWordBits));
    const auto candidates = static_cast<uint32_t>(Interval{0, rule.candidates()}.bits_from(word * kWordBits));
    tied &= rivals;
    const int winners = cut.ties - sum_of_earlier_lanes(count_bits(tied));
    cut.ties -= sum_over_warp(count_bits(tied));
    uint32_t losers = winners < count_bits(tied) ? tied : 0;
    for (int won = 0; won < winners && losers != 0; ++won) losers &= losers - 1;
    visit(word, above | (tied & ~losers) | (candidates & ~rivals));
  }
}

struct WordWriter {
  uint32_t* words;
  int count;

  BLOCKSIEVE_DEVICE void operator()(int word, uint32_t bits) const {
    if (word < count) words[word] = bits;
  }
};

class RowChooser {
 public:
  static constexpr int kDigitBits = 8;
  using Tally = Search<kDigitBits>::Tally;

  // `scores` comes in as products of means.
  __device__ RowChooser(const RowRule& rule, int words, float* scores, Tally& tally)
      : rule_(rule), words_(words), scores_(scores), tally_(tally) {
    for_own_blocks(
        {0, rule_.candidates()}, [&](int block) { return rule_.score(block, scores_[block]); },
        [&](int block, float score) {
          scores_[block] = score;
          best_ = better_score(best_, score);
        });
    best_ = max_over(kWarp, best_);
  }

  // `spreading` is null unless the density is to be spread.
  __device__ void choose(uint32_t* words, const Selection* spreading = nullptr, int row = 0) {
    const int64_t total = rule_.by_top_p() ? weight_from(0, {0, rule_.candidates()}) : rule_.candidates();
    const int64_t pinned = total - (rule_.by_top_p() ? weight_from(0, rule_.rivals()) : rule_.rivals().size());
    const int64_t wanted = static_cast<int64_t>(rule_.target(total)) - pinned;
    if (spreading != nullptr && wanted > 0 && wanted < rule_.rivals().size()) spread_scores(*spreading, row, wanted);
    for_words(wanted, WordWriter{words, words_});
  }

 private:
  [[nodiscard]] BLOCKSIEVE_DEVICE int64_t weight_from(uint32_t lowest_rank, const Interval blocks) const {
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
    return rule_.by_top_p() ? cut_by_weight(wanted, blocks) : cut_by_count(static_cast<int>(wanted), blocks);
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE Cut cut_by_count(int wanted, const Interval& blocks) const {
    Search<kDigitBits> search(std::max(blocks.size() - wanted, 0));
    for (int shift = 32 - kDigitBits; shift >= 0 && search.earlier_matches() > 0; shift -= kDigitBits) {
      __syncwarp();
      tally_.clear();
      __syncwarp();
      for_own_blocks(
          blocks, [&](int block) { return scores_[block]; },
          [&](int /*block*/, float score) { search.count(tally_, shift, rank_of(score)); });
      __syncwarp();
      search.narrow(tally_, shift);
    }
    return {search.found(), search.matches() - search.earlier_matches()};
  }

  // One bit at a time, as shared memory has no fast atomic sum of 64 bits.
  [[nodiscard]] BLOCKSIEVE_DEVICE Cut cut_by_weight(int64_t wanted, const Interval& blocks) const {
    uint32_t rank = 0;
    for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
      const int64_t weight = weight_from(rank | bit, blocks);
      if (weight >= wanted) rank |= bit;
      if (weight == wanted) return {rank, blocks.end};
    }
    const auto tie_weight = static_cast<int64_t>(rule_.weight(score_of(rank), best_));
    return {rank, static_cast<int>(ceil_div(wanted - weight_from(rank + 1, blocks), tie_weight))};
  }

  template <typename Visit>
  BLOCKSIEVE_DEVICE void for_words(int64_t wanted, const Visit& visit) const {
    for_kept_words(
        find_cut(wanted), rule_, rank_of(kNotFinite), words_, [&](int block) { return rank_of(scores_[block]); },
        visit);
  }

  BLOCKSIEVE_DEVICE void spread_scores(const Selection& selection, int row, int64_t wanted) {
    uint64_t all = 0;
    uint64_t skipped = 0;
    for_words(wanted, [&](int word, uint32_t bits) {
      const int first = word - lane_index();
      for (int other = 0; other < std::min(words_ - first, int{kWarp}); ++other) {
        const int block = (first + other) * kWordBits + lane_index();
        const uint64_t attention = block < rule_.candidates() ? attention_of(scores_[block], best_) : 0;
        all += attention;
        skipped += (__shfl_sync(kAllLanes, bits, other) >> lane_index() & 1) != 0 ? 0 : attention;
      }
    });
    const Spread spread(selection, row, best_, {sum_over(kWarp, all), rule_.candidates()},
                        {sum_over(kWarp, skipped), rule_.rivals().size() - static_cast<int>(wanted)});
    for (int block = first_of_lane(rule_.rivals()); block < rule_.rivals().end; block += kWarp) {
      scores_[block] = spread.score(block, scores_[block]);
    }
  }

  RowRule rule_;
  int words_;
  float* scores_;
  Tally& tally_;
  float best_ = -kLargestScore;
};

}  // namespace blocksieve::gpu
