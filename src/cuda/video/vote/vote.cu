// Chooses a video's blocks by video/stages/voting.hpp. A CTA takes a group of rows, and each of its warps two of them.
// The warps go through the pooled keys twice, together: for the voters' denominators, and then for their shares.
#include <cfloat>
#include <numbers>

#include "cuda/common/softmax.cuh"
#include "cuda/runtime/kernel.cuh"
#include "cuda/video/packed.cuh"
#include "cuda/video/vote/shared_budget.cuh"
#include "cuda/video/vote/vote.hpp"
#include "cuda/warp/shared.cuh"

namespace blocksieve::gpu {
namespace {

// A CTA takes a tile.
template <typename Element>
BLOCKSIEVE_DEVICE void pack_keys(const Voting& job, const Ballots& ballots) {
  const RowIndex at = RowIndex::of(blockIdx.x, job.kv_heads, ballots.keys.tiles);
  wait_for_earlier_kernels();
  const float bias = job.bias_of({at.batch, at.head, at.row * kPackedSide + lane_index()});
  if (threadIdx.x < kPackedSide) ballots.biases[int64_t{blockIdx.x} * kPackedSide + threadIdx.x] = bias;
  const uint32_t seen = lanes_where(bias != -INFINITY);
  const Element* const keys = element_at<Element>(job.pooled_keys, at.batch, at.head);
  const float* const mean = element_at<float>(job.key_mean, at.batch, at.head);
  write_tile<Element>(ballots.keys, blockIdx.x / ballots.keys.tiles, at.row, [&](int term, int block) {
    // With no branch, so that the loads overlap. Zeros follow the pooled keys, up to a whole chunk.
    const int channel = std::min(term, job.dim - 1);
    const float centred = kCentredFactor * static_cast<float>(keys[block * job.pooled_keys.strides[2] + channel]) -
                          kCentredFactor * mean[channel];
    return term < job.dim && (seen >> block % kPackedSide & 1) != 0 ? centred : 0;
  });
}

// The lower of the two in the middle.
BLOCKSIEVE_DEVICE float median_over_quads(float value) {
  float median = FLT_MAX;
#pragma unroll 1
  for (int voter = 0; voter < kVoters; ++voter) {
    const float candidate = __shfl_sync(kAllLanes, value, voter * kQuad);
    if (count_bits(lanes_where(value <= candidate)) >= kWarp / 2) median = fminf(median, candidate);
  }
  return median;
}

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

// The voters of a warp's members. Those that do not vote take part too, and their votes are not read.
template <typename Element, int kSlabs>
class Voters {
 public:
  BLOCKSIEVE_DEVICE Voters(const Voting& job, const Ballots& ballots, const RowGroup& group, const RowIndex& at,
                           int round, TileStream<kSlabs>& tiles)
      : ballots_(ballots),
        tiles_(tiles),
        group_(group),
        head_(at.batch * job.kv_heads + group.kv_head()),
        scale_(job.scale / kCentredFactor * std::numbers::log2e_v<float>),
        round_(round),
        first_member_(warp_index() % kVotingWarps * kWarpMembers),
        tokens_{token(0), token(1)},
        voters_(ballots.has_vector_queries ? read_voters(TokenRows<true>(job.q, at.batch, at.head))
                                           : read_voters(TokenRows<false>(job.q, at.batch, at.head))) {}

  // By all threads. A team's first round fills the members' rows of `votes`, and others add. Round 0 gives their median
  // denominators.
  BLOCKSIEVE_DEVICE void vote(float* votes, float* medians) const {
    float own_scores[kWarpMembers];
#pragma unroll
    for (int side = 0; side < kWarpMembers; ++side) own_scores[side] = group_.own_score(tokens_[side]);
    float denominators[kWarpMembers];
    find_denominators(denominators);
    const auto power = static_cast<float>(group_.power());
#pragma unroll
    for (int side = 0; side < kWarpMembers; ++side) {
      if (round_ == 0) {
        const float median = median_over_quads(denominators[side]);
        if (lane_index() == 0) medians[first_member_ + side] = median;
      }
      denominators[side] = power * RowGroup::with_own_key(denominators[side], own_scores[side]);
    }
    float* const own_votes = votes + first_member_ * ballots_.columns + own_eight() + lane_index() / kQuad;
    // RowGroup::vote, with its power in the exponent.
    for_each_tile([&](int tile, int side, float (&scores)[Piece::kChannels]) {
#pragma unroll
      for (float& score : scores) score = __saturatef(fast_exp2(fmaf(power, score, -denominators[side])));
      float& own = own_votes[side * ballots_.columns + tile * kPackedSide];
      const float earlier = round_ < ballots_.teams ? 0 : own;
      own = earlier + sum_over_quads(scores);
    });
  }

 private:
  [[nodiscard]] BLOCKSIEVE_DEVICE int token(int side) const {
    const int member = first_member_ + side;
    return group_.votes(member) ? group_.token_at(group_.voter_place(member, round_, lane_index() / kQuad)) : 0;
  }

  template <typename Rows>
  BLOCKSIEVE_DEVICE Band<kSlabs> read_voters(const Rows& rows) const {
    Band<kSlabs> voters;
#pragma unroll
    for (int side = 0; side < kWarpMembers; ++side) voters.read(side, rows, tokens_[side]);
    return voters;
  }

  template <typename Visit>
  BLOCKSIEVE_DEVICE void for_each_tile(const Visit& visit) const {
    const float* const biases = ballots_.biases + head_ * ballots_.columns + own_eight();
#pragma unroll 1
    for (int tile = 0; tile < tiles_.count(); ++tile) {
      const Channels bias = *reinterpret_cast<const Channels*>(biases + tile * kPackedSide);
      const TileAccumulator sums = voters_.template times<Element>(tiles_.next());
#pragma unroll
      for (int side = 0; side < kWarpMembers; ++side) {
        float scores[Piece::kChannels];
#pragma unroll
        for (int i = 0; i < Piece::kChannels; ++i) scores[i] = fmaf(sums.at(side, i), scale_, bias.at[i]);
        visit(tile, side, scores);
      }
    }
  }

  BLOCKSIEVE_DEVICE void find_denominators(float (&denominators)[kWarpMembers]) const {
    float tops[kWarpMembers] = {-FLT_MAX, -FLT_MAX};
    float totals[kWarpMembers] = {};
    for_each_tile([&](int /*tile*/, int side, const float (&scores)[Piece::kChannels]) {
      float top = tops[side];
#pragma unroll
      for (const float score : scores) top = fmaxf(top, score);
      totals[side] *= fast_exp2(tops[side] - top);
      tops[side] = top;
#pragma unroll
      for (const float score : scores) totals[side] += fast_exp2(score - top);
    });
#pragma unroll
    for (int side = 0; side < kWarpMembers; ++side) {
      const float top = max_over(kQuad, tops[side]);
      denominators[side] = fminf(top + log2f(sum_over(kQuad, totals[side] * fast_exp2(tops[side] - top))), FLT_MAX);
    }
  }

  const Ballots& ballots_;
  TileStream<kSlabs>& tiles_;
  const RowGroup& group_;
  int64_t head_;
  float scale_;
  int round_;
  int first_member_;
  int tokens_[kWarpMembers];
  BandOperand<kSlabs> voters_;
};

// By a warp: adds the votes of own keys to the voters' sums. Lanes whose own keys meet in a block add in their order.
BLOCKSIEVE_DEVICE void add_own_votes(const RowGroup& group, int member, float median, float* votes) {
  constexpr int kEach = kVideoQueries / kWarp;
  const Interval places = group.queries(member);
  const float weight = group.voter_weight(member);
  int blocks[kEach];
  float own[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int place = places.begin + i * kWarp + lane_index();
    const int token = group.token_at(std::min(place, places.end - 1));
    blocks[i] = place < places.end ? group.own_block(token) : kNoBlock;
    own[i] = group.own_vote(token, median) / weight;
  }
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const uint32_t peers = __match_any_sync(kAllLanes, blocks[i]);
    const bool adds = lowest_bit(peers) == lane_index() && blocks[i] != kNoBlock;
    __syncwarp();
    float sum = adds ? votes[blocks[i]] + own[i] : 0;
    for (uint32_t others = adds ? peers & (peers - 1) : 0; any_lane(others != 0); others &= others - 1) {
      const float vote = __shfl_sync(kAllLanes, own[i], others != 0 ? lowest_bit(others) : 0);
      sum += others != 0 ? vote : 0;
    }
    if (adds) votes[blocks[i]] = sum;
  }
  __syncwarp();
}

struct ChoosingMemory {
  SharedBudget::SharedMemory shared_budget;
  float medians[kGroupMembers];
};

// By all threads. Apart, so that it is compiled once and takes no registers from the votes.
__device__ __noinline__ void choose_in_group(const Voting& job, const RowIndex at, float* votes, int columns,
                                             ChoosingMemory& shared, RowChooser::Tally* tallies) {
  const RowGroup group(job, at);
  const int warp = warp_index();
  const int words = mask_words(job.result);
#pragma unroll 1
  for (int member = warp; member < kGroupMembers; member += static_cast<int>(blockDim.x / kWarp)) {
    float* const scores = votes + member * columns;
    if (group.votes(member)) {
      if (blockDim.x > kVotingThreads) {
        for_own_blocks(
            {0, group.candidates()}, [&](int block) { return scores[block] + scores[kGroupMembers * columns + block]; },
            [&](int block, float sum) { scores[block] = sum; });
      }
      add_own_votes(group, member, shared.medians[member], scores);
      if (group.shares_budget(member)) continue;
      const float weight = group.voter_weight(member);
      for_own_blocks(
          {0, group.candidates()}, [&](int block) { return group.score(block, weight * scores[block]); },
          [&](int block, float score) { scores[block] = score; });
      RowChooser(group.rule(), words, scores, tallies[warp]).choose(group.words(member));
    } else if (group.exists(member)) {
      for (int word = lane_index(); word < words; word += kWarp) {
        group.words(member)[word] = static_cast<uint32_t>(Interval{0, group.candidates()}.bits_from(word * kWordBits));
      }
    }
  }
  SharedBudget(group, votes, columns, shared.shared_budget).spend(words);
}

template <typename Element, int kSlabs>
BLOCKSIEVE_DEVICE void vote_in_groups(const Voting& job, const Ballots& ballots) {
  __shared__ ChoosingMemory shared;
  __shared__ RowChooser::Tally tallies[(kSlabs > 4 ? 1 : kMostTeams) * kVotingWarps];
  __shared__ typename TileStream<kSlabs>::Ring ring;
  float* const votes = ballots.votes + int64_t{blockIdx.x} * ballots.teams * kGroupMembers * ballots.columns;
  const int team = warp_index() / kVotingWarps;
  wait_for_earlier_kernels();
  for (int64_t flat = blockIdx.x; flat < ballots.groups; flat += gridDim.x) {
    const RowIndex at = RowIndex::of(flat, job.heads, job.groups());
    const RowGroup group(job, at);
    TileStream<kSlabs> tiles(tile_at(ballots.keys, at.batch * job.kv_heads + group.kv_head(), 0),
                             ceil_div(group.candidates(), int{kPackedSide}), ring);
#pragma unroll 1
    for (int round = team; round < group.rounds(); round += ballots.teams)
      Voters<Element, kSlabs>(job, ballots, group, at, round, tiles)
          .vote(votes + team * kGroupMembers * ballots.columns, shared.medians);
    __syncthreads();
    choose_in_group(job, at, votes, ballots.columns, shared, tallies);
    wait_tiles();
  }
}

}  // namespace

#define VIDEO_VOTE_PACK_KEYS(name, dtype)                                                      \
  extern "C" __global__ void name(const __grid_constant__ Voting job, const Ballots ballots) { \
    pack_keys<ElementOf<dtype>>(job, ballots);                                                 \
  }
BLOCKSIEVE_DEFINE_KERNELS(kPackKeys, BLOCKSIEVE_VIDEO_VOTE_PACK_KEYS, VIDEO_VOTE_PACK_KEYS);

// A multiprocessor holds so many teams, in one CTA or in several. With more, ptxas runs the products one by one.
#define VIDEO_VOTE(name, dtype, width)                                                    \
  extern "C" __global__ void __launch_bounds__(kVotingThreads* kMostTeams, 1)             \
      name(const __grid_constant__ Voting job, const __grid_constant__ Ballots ballots) { \
    vote_in_groups<ElementOf<dtype>, (width) / kPackedSide>(job, ballots);                \
  }
BLOCKSIEVE_DEFINE_KERNELS(kVote, BLOCKSIEVE_VIDEO_VOTE, VIDEO_VOTE);

extern "C" __global__ void sieve_video_list_tail(const __grid_constant__ Tail tail) {
  wait_for_earlier_kernels();
  for_each_thread(tail.items(), [&](int64_t item) { tail.write(item); });
}
BLOCKSIEVE_CHECK_KERNEL(kListTail, sieve_video_list_tail);

}  // namespace blocksieve::gpu
