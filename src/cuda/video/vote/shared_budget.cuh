// A CTA spends one density over a group of rows, by video/stages/voting.hpp. A warp has a few of its members.
#pragma once

#include "cuda/common/fast_math.cuh"
#include "cuda/select/row.cuh"
#include "video/stages/voting.hpp"

namespace blocksieve::gpu {

class SharedBudget {
 public:
  static constexpr int kDigitBits = 8;
  static constexpr int kDigits = 32 / kDigitBits;

  struct SharedMemory {
    Search<kDigitBits>::Tally tallies[kDigits];
    int ties[kGroupMembers];
  };

  // `votes` has a row of `columns` for each member, a multiple of kWarp. They become ranks.
  BLOCKSIEVE_DEVICE SharedBudget(const RowGroup& group, float* votes, int columns, SharedMemory& shared)
      : group_(group),
        ranks_(reinterpret_cast<uint32_t*>(votes)),
        columns_(columns),
        shared_(shared),
        warp_(warp_index()) {}

  // By all threads. Writes the rows of the members that share it.
  BLOCKSIEVE_DEVICE void spend(int words) {
    const int members = count_bits(lanes_where(lane_index() < kGroupMembers && group_.shares_budget(lane_index())));
    if (members == 0) return;
    if (warp_ < kDigits) shared_.tallies[warp_].clear();
    if (threadIdx.x < kGroupMembers) shared_.ties[threadIdx.x] = 0;
    for_own_members([&](int member) { rank_row(member); });
    __syncthreads();

    Search<kDigitBits> search(members * columns_ - group_.shared_target(members));
    for (int digit = kDigits - 1; digit >= 0 && search.earlier_matches() > 0; --digit) {
      for_own_members([&](int member) {
        for_own_ranks(member, [&](uint32_t rank) { search.count(shared_.tallies[digit], digit * kDigitBits, rank); });
      });
      __syncthreads();
      search.narrow(shared_.tallies[digit], digit * kDigitBits);
    }
    const uint32_t cut = search.found();

    const bool has_losers = search.earlier_matches() > 0;  // among the blocks at the cut
    if (has_losers) count_ties(cut);
    const int ties = lane_index() < kGroupMembers ? shared_.ties[lane_index()] : 0;
    const int all_ties = sum_over_warp(ties);
    const int kept_ties = all_ties - search.earlier_matches();
    for_own_members([&](int member) {
      const int earlier = sum_over_warp(lane_index() < member ? ties : 0);
      const Cut of_member{
          cut, has_losers ? RowGroup::share_of_ties(kept_ties, all_ties, earlier, shared_.ties[member]) : kUnbounded};
      const uint32_t* const ranks = ranks_ + member * columns_;
      for_kept_words(
          of_member, group_.rule(), kCertain, words, [&](int block) { return ranks[block]; },
          WordWriter{group_.words(member), words});
    });
  }

 private:
  // A worth's bits, moved up over the sign, are its rank. A block that is no rival has 0, below all of them.
  static constexpr uint32_t kCertain = 0x7F800000U << 1;
  // A lane reads the ranks of four neighbouring blocks at once, and has so many such reads in flight.
  static constexpr int kAhead = 5;

  template <typename Visit>
  BLOCKSIEVE_DEVICE void for_own_members(const Visit& visit) const {
#pragma unroll 1
    for (int member = warp_; member < kGroupMembers; member += static_cast<int>(blockDim.x / kWarp)) {
      if (group_.shares_budget(member)) visit(member);
    }
  }

  // Calls `use(first, read(first))` for the lane's runs of four blocks.
  template <typename Read, typename Use>
  BLOCKSIEVE_DEVICE void for_own_fours(const Read& read, const Use& use) const {
    for (int first = lane_index() * 4; first < columns_; first += kAhead * kWarp * 4) {
      decltype(read(0)) fours[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) fours[i] = read(std::min(first + i * kWarp * 4, columns_ - 4));
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (first + i * kWarp * 4 < columns_) use(first + i * kWarp * 4, fours[i]);
      }
    }
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE uint4& four_of(int member, int first) const {
    return *reinterpret_cast<uint4*>(ranks_ + member * columns_ + first);
  }

  template <typename Visit>
  BLOCKSIEVE_DEVICE void for_own_ranks(int member, const Visit& visit) const {
    for_own_fours([&](int first) { return four_of(member, first); },
                  [&](int /*first*/, const uint4& four) {
                    visit(four.x);
                    visit(four.y);
                    visit(four.z);
                    visit(four.w);
                  });
  }

  BLOCKSIEVE_DEVICE void count_ties(uint32_t cut) const {
    for_own_members([&](int member) {
      int ties = 0;
      for_own_ranks(member, [&](uint32_t rank) { ties += static_cast<int>(rank == cut); });
      ties = sum_over_warp(ties);
      if (lane_index() == 0) shared_.ties[member] = ties;
    });
    __syncthreads();
  }

  // Turns votes into ranks, and lifts the row's best so that it is kept.
  BLOCKSIEVE_DEVICE void rank_row(int member) const {
    struct Four {
      uint4 votes;
      float4 spreads;
    };
    const float weight = group_.voter_weight(member);
    uint32_t best = 0;
    uint32_t best_block = 0;
    const auto rank = [&](int block, uint32_t votes, float spread) {
      const float worth = fminf(RowGroup::shared_worth(weight * __uint_as_float(votes), spread, fast_root), INFINITY);
      const uint32_t own = group_.rivals().has(block) ? __float_as_uint(worth) << 1 : 0;
      if (own > best) best_block = block;
      best = max(best, own);
      return own;
    };
    for_own_fours(
        [&](int first) {
          return Four{four_of(member, first), *reinterpret_cast<const float4*>(group_.spreads() + first)};
        },
        [&](int first, const Four& four) {
          four_of(member, first) = {
              rank(first, four.votes.x, four.spreads.x), rank(first + 1, four.votes.y, four.spreads.y),
              rank(first + 2, four.votes.z, four.spreads.z), rank(first + 3, four.votes.w, four.spreads.w)};
        });
    const uint32_t of_row = __reduce_max_sync(kAllLanes, best);
    const uint32_t block = __reduce_min_sync(kAllLanes, best == of_row ? best_block : ~0U);
    if (block / 4 % kWarp == lane_index()) ranks_[member * columns_ + block] = kCertain;
  }

  const RowGroup& group_;
  uint32_t* ranks_;
  int columns_;
  SharedMemory& shared_;
  int warp_;
};

}  // namespace blocksieve::gpu
