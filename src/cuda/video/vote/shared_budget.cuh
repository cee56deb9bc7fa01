// A CTA spends one density over a group of rows, by video/stages/voting.hpp. A warp has a few of its members.
#pragma once

#include "cuda/select/row.cuh"
#include "video/stages/voting.hpp"

namespace blocksieve::gpu {

class SharedBudget {
 public:
  static constexpr int kWarpMembers = 2;
  static constexpr int kDigitBits = 8;
  static constexpr int kDigits = 32 / kDigitBits;

  struct SharedMemory {
    Search<kDigitBits>::Tally tallies[kDigits];
    int ties[kGroupMembers];
  };

  // `scores` has a row of `columns` for each member. Lane i works on the blocks i, i + 32 and so on.
  BLOCKSIEVE_DEVICE SharedBudget(const RowGroup& group, float* scores, int columns, SharedMemory& shared)
      : group_(group),
        ranks_(reinterpret_cast<uint32_t*>(scores)),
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

    Search<kDigitBits> search(members * group_.rivals().size() - group_.shared_target(members));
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
      for_each_kept(
          of_member, group_.rule(), rank_of(kLargestScore), words, [&](int block) { return ranks[block]; },
          WordWriter{group_.words(member)});
    });
  }

 private:
  template <typename Visit>
  BLOCKSIEVE_DEVICE void for_own_members(const Visit& visit) const {
#pragma unroll 1
    for (int member = warp_ * kWarpMembers; member < (warp_ + 1) * kWarpMembers; ++member) {
      if (group_.shares_budget(member)) visit(member);
    }
  }

  template <typename Visit>
  BLOCKSIEVE_DEVICE void for_own_ranks(int member, const Visit& visit) const {
    const uint32_t* const ranks = ranks_ + member * columns_;
    for_own_blocks(
        group_.rivals(), [&](int block) { return ranks[block]; }, [&](int /*block*/, uint32_t rank) { visit(rank); });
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

  // Turns scores into ranks, and lifts the row's best so that it is kept.
  BLOCKSIEVE_DEVICE void rank_row(int member) const {
    uint32_t* const ranks = ranks_ + member * columns_;
    uint32_t best = 0;
    uint32_t best_block = 0;
    for_own_blocks(
        group_.rivals(), [&](int block) { return ranks[block]; },
        [&](int block, uint32_t bits) {
          const uint32_t rank = ranks[block] = rank_of(ordered_score(__uint_as_float(bits)));
          if (rank > best) best_block = block;
          best = max(best, rank);
        });
    const uint32_t of_row = __reduce_max_sync(kAllLanes, best);
    const uint32_t block = __reduce_min_sync(kAllLanes, best == of_row ? best_block : ~0U);
    if (block % kWarp == lane_index()) ranks[block] = max(of_row, rank_of(kLargestScore));
  }

  const RowGroup& group_;
  uint32_t* ranks_;
  int columns_;
  SharedMemory& shared_;
  int warp_;
};

}  // namespace blocksieve::gpu
