// The voters score the pooled keys twice: for their denominators, and then for their shares.
//
// The keys are the rows of the products and the voters their columns, so that a lane has all voters of one member and
// adds up their votes by itself.
#pragma once

#include <cfloat>
#include <numbers>

#include "cuda/common/chunk_mask.cuh"
#include "cuda/common/fast_math.cuh"
#include "cuda/video/packed.cuh"
#include "cuda/video/vote/vote.hpp"
#include "cuda/warp/shared.cuh"

namespace blocksieve::gpu {

// A piece of a tile is the left operand of one step. A quad's two rows are neighbouring blocks.
struct KeyPiece {
  // These belong at a term and a column of `write_tile`. The block counts within the tile.
  int channel;
  int block;

  BLOCKSIEVE_DEVICE KeyPiece(int term, int column) {
    const int step = column % 8 / 2;
    const int quad = column % kPackedSide / 8 * 2 + column % 2;
    channel = term / 8 * 8 + step / 2 * 4 + term % 8 / 4 * 2 + term % 2;
    block = step % 2 * kWarpRows + quad * 2 + term % 4 / 2;
  }
};

// A CTA goes round and round the tiles of a head's pooled keys, through a ring in shared memory. The copies pass by the
// L1 cache, and leave it to the votes.
template <int kSlabs>
class TileStream {
 public:
  static constexpr int kSlots = kSlabs > 4 ? 2 : 3;
  static constexpr int kPieces = kSlabs * kQuad * kWarp;
  using Ring = Piece[kSlots][kPieces];

  // By all threads, which are done with the ring.
  BLOCKSIEVE_DEVICE TileStream(const Piece* tiles, int count, Ring& ring)
      : tiles_(tiles + threadIdx.x), count_(count), ring_(ring) {
#pragma unroll
    for (int slot = 0; slot < kSlots - 1; ++slot) start_copying(slot);
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE int count() const { return count_; }

  // By all threads. It may be read until the next call.
  BLOCKSIEVE_DEVICE const Piece* next() {
    asm volatile("cp.async.wait_group %0; barrier.sync 0;" : : "n"(kSlots - 2) : "memory");
    const int slot = slot_;
    start_copying(slot == 0 ? kSlots - 1 : slot - 1);
    slot_ = slot == kSlots - 1 ? 0 : slot + 1;
    return ring_[slot];
  }

 private:
  BLOCKSIEVE_DEVICE void start_copying(int slot) {
#pragma unroll
    for (int first = 0; first < kPieces && threadIdx.x < kVotingThreads; first += kVotingThreads)
      start_copy(shared_address(&ring_[slot][first + threadIdx.x]), tiles_ + copied_ * kPieces + first, true);
    asm volatile("cp.async.commit_group;" : : : "memory");
    copied_ = copied_ + 1 < count_ ? copied_ + 1 : 0;
  }

  const Piece* tiles_;
  int count_;
  Ring& ring_;
  int copied_ = 0;  // the tile that comes next
  int slot_ = 0;
};

// Each lane's part of a denominator, for the warp that has the other half of the keys: summed directly, and in
// logarithms.
using DenominatorParts = float[2][kMostTeams * kVotingThreads];

// The voters of a warp's members. Lane 4 v + m works for member m, and a single value of it is that of voter v. Members
// that do not vote take part too, and their votes are not read.
template <typename Element, int kSlabs>
class Voters {
  static_assert(kVoters * kWarpMembers == kWarp);

 public:
  BLOCKSIEVE_DEVICE Voters(const Voting& job, const Ballots& ballots, const RowGroup& group, int round,
                           TileStream<kSlabs>& tiles)
      : ballots_(ballots),
        tiles_(tiles),
        scale_(job.scale / kCentredFactor * std::numbers::log2e_v<float>),
        power_(static_cast<float>(group.power())),
        round_(round),
        half_(warp_index() % 2),
        member_(warp_index() % kVotingWarps / 2 * kWarpMembers + lane_index() % kQuad),
        biases_(ballots.biases + (group.at().batch * job.kv_heads + group.kv_head()) * ballots.columns + own_block()) {
    const int token =
        group.votes(member_) ? group.token_at(group.voter_place(member_, round, lane_index() / kQuad)) : 0;
    own_score_ = group.own_score(token);
    if (ballots.has_vector_queries) {
      read_voters(TokenRows<true>(job.q, group.at().batch, group.at().head), token);
    } else {
      read_voters(TokenRows<false>(job.q, group.at().batch, group.at().head), token);
    }
  }

  // By all threads. A team's first round fills the members' rows of `votes`, and others add. Round 0 gives their median
  // denominators.
  BLOCKSIEVE_DEVICE void vote(float* votes, float* medians, DenominatorParts& parts) const {
    const float pooled = find_denominator(parts);
    if (round_ == 0 && half_ == 0) {
      const float median = median_over_quads(pooled);
      if (lane_index() < kQuad) medians[member_] = median;
    }
    const float own = power_ * RowGroup::with_own_key(pooled, own_score_);
    float denominators[kVoters];
#pragma unroll
    for (int voter = 0; voter < kVoters; ++voter) denominators[voter] = from_quad(voter, own);
    auto* const own_votes = reinterpret_cast<float2*>(votes + member_ * ballots_.columns + own_block());
    // RowGroup::vote, with its power in the exponent.
    const auto share = [&](float score, int voter) {
      return __saturatef(fast_exp2(fmaf(power_, score, -denominators[voter])));
    };
    for_each_tile([&](int tile, const Scores& scores) {
      float2& stored = own_votes[tile * (kPackedSide / 2)];
      const float2 earlier = round_ < ballots_.teams ? float2{} : stored;
      float2 sums{-0.0F, -0.0F};
#pragma unroll
      for (int voter = 0; voter < kVoters; ++voter) {
        sums.x += share(scores[voter].x, voter);
        sums.y += share(scores[voter].y, voter);
      }
      stored = {earlier.x + sums.x, earlier.y + sums.y};
    });
  }

 private:
  // Of the lane's two blocks.
  using Scores = float2[kVoters];

  // The first of them, within a tile.
  [[nodiscard]] BLOCKSIEVE_DEVICE int own_block() const { return half_ * kWarpRows + lane_index() / kQuad * 2; }

  // The lower of the two in the middle.
  static BLOCKSIEVE_DEVICE float median_over_quads(float value) {
    const uint32_t own_member = 0x11111111U << lane_index() % kQuad;
    float median = FLT_MAX;
#pragma unroll
    for (int voter = 0; voter < kVoters; ++voter) {
      const float candidate = from_quad(voter, value);
      if (count_bits(lanes_where(value <= candidate) & own_member) >= kVoters / 2) median = fminf(median, candidate);
    }
    return median;
  }

  // A quad holds a column of each right operand: two quads a member, and each operand two of its voters.
  template <typename Rows>
  BLOCKSIEVE_DEVICE void read_voters(const Rows& rows, int own_token) {
    const int quad = lane_index() / kQuad;
#pragma unroll
    for (int pair = 0; pair < kVoters / 2; ++pair) {
      const int token = __shfl_sync(kAllLanes, own_token, (2 * pair + quad % 2) * kQuad + quad / 2);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab)
        voters_[pair][slab] = rows.read(token, slab * kPackedSide + own_eight());
    }
  }

  template <typename Visit>
  BLOCKSIEVE_DEVICE void for_each_tile(const Visit& visit) const {
#pragma unroll 1
    for (int tile = 0; tile < tiles_.count(); ++tile) {
      const float2 bias = *reinterpret_cast<const float2*>(biases_ + tile * kPackedSide);
      const Piece* const keys = tiles_.next() + half_ * kWarp + lane_index();
      float sums[kVoters / 2][4] = {};
#pragma unroll
      for (int step = 0; step < 2 * kSlabs; ++step) {
        const Piece left = keys[2 * step * kWarp];
#pragma unroll
        for (int pair = 0; pair < kVoters / 2; ++pair)
          multiply_add<Element>(sums[pair], left.words, &voters_[pair][step / 2].words[step % 2 * 2]);
      }
      Scores scores;
#pragma unroll
      for (int voter = 0; voter < kVoters; ++voter) {
        const float* const own = &sums[voter / 2][voter % 2];
        scores[voter] = {fmaf(own[0], scale_, bias.x), fmaf(own[2], scale_, bias.y)};
      }
      visit(tile, scores);
    }
  }

  // By all threads. Gives the lane's voter what `add(total, scores)` makes of all keys.
  template <typename Add, typename Join>
  BLOCKSIEVE_DEVICE float over_keys(float start, const Add& add, const Join& join, float* parts) const {
    float totals[kVoters];
#pragma unroll
    for (float& total : totals) total = start;
    for_each_tile([&](int /*tile*/, const Scores& scores) {
#pragma unroll
      for (int voter = 0; voter < kVoters; ++voter) totals[voter] = add(totals[voter], scores[voter]);
    });
    const float own = parts[threadIdx.x] = join_over_quads(totals, join);
    __syncthreads();
    return join(own, parts[threadIdx.x ^ kWarp]);
  }

  // Scores against centred keys seldom leave a float's range, so they need no maximum. A voter whose sum does gets it
  // again in logarithms, and the others keep theirs, so that no voter changes another's.
  [[nodiscard]] BLOCKSIEVE_DEVICE float find_denominator(DenominatorParts& parts) const {
    const auto add = [](float total, float2 scores) { return total + fast_exp2(scores.x) + fast_exp2(scores.y); };
    const float total = over_keys(0, add, std::plus<>(), parts[0]);
    const bool is_in_range = total >= 0x1p-100F && total <= FLT_MAX;
    if (__syncthreads_and(static_cast<int>(is_in_range)) != 0) return log2f(total);
    const auto add_logarithms = [](float logarithm, float2 scores) {
      const float top = fmaxf(logarithm, fmaxf(scores.x, scores.y));
      return top + fast_log2(fast_exp2(logarithm - top) + fast_exp2(scores.x - top) + fast_exp2(scores.y - top));
    };
    const float logarithm = over_keys(-FLT_MAX, add_logarithms, RowGroup::with_own_key, parts[1]);
    return is_in_range ? log2f(total) : fminf(logarithm, FLT_MAX);
  }

  const Ballots& ballots_;
  TileStream<kSlabs>& tiles_;
  float scale_;
  float power_;
  int round_;
  int half_;
  int member_;
  const float* biases_;
  float own_score_;
  Piece voters_[kVoters / 2][kSlabs];
};

}  // namespace blocksieve::gpu
