// Chooses a video's blocks by video/stages/voting.hpp. A CTA takes a group of rows.
#include <new>

#include "cuda/runtime/kernel.cuh"
#include "cuda/video/vote/shared_budget.cuh"
#include "cuda/video/vote/voters.cuh"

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
  write_tile<Element>(ballots.keys, blockIdx.x / ballots.keys.tiles, at.row, [&](int term, int column) {
    const KeyPiece place(term, column);
    // With no branch, so that the loads overlap. Zeros follow the pooled keys, up to a whole chunk.
    const int channel = std::min(place.channel, job.dim - 1);
    const auto key =
        static_cast<float>(keys[(at.row * kPackedSide + place.block) * job.pooled_keys.strides[2] + channel]);
    const float centred = kCentredFactor * key - kCentredFactor * mean[channel];
    return place.channel < job.dim && (seen >> place.block & 1) != 0 ? centred : 0;
  });
}

// By a warp: adds the votes of own keys to the voters' sums. Lanes whose own keys meet in a block add in their order.
BLOCKSIEVE_DEVICE void add_own_votes(const RowGroup& group, int member, float median, float* votes) {
  constexpr int kEach = kVideoQueries / kWarp;
  const Interval places = group.queries(member);
  const float weight = group.voter_weight(member);
  // A loop for each link of the chain, so that its loads overlap.
  int tokens[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i)
    tokens[i] = group.token_at(std::min(places.begin + i * kWarp + lane_index(), places.end - 1));
  int blocks[kEach];
  float own[kEach];
#pragma unroll
  for (int i = 0; i < kEach; ++i) {
    const int block = group.own_block(tokens[i]);
    blocks[i] = i * kWarp + lane_index() < places.size() ? block : kNoBlock;
    own[i] = group.own_score(tokens[i]);
  }
#pragma unroll
  for (float& vote : own) vote = group.own_vote(vote, median) / weight;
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
__device__ __noinline__ void choose_in_group(const RowGroup& shared_group, int words, float* votes, int columns,
                                             ChoosingMemory& shared, RowChooser::Tally* tallies) {
  const RowGroup group = shared_group;
  const int warp = warp_index();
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

template <int kSlabs>
struct VotingMemory {
  alignas(RowGroup) std::byte group[sizeof(RowGroup)];
  ChoosingMemory choosing;
  TileStream<kSlabs>::Ring ring;
  // Barriers part a group's voting from its choosing.
  union {
    DenominatorParts parts;
    RowChooser::Tally tallies[resident_teams(kSlabs * kPackedSide) * kVotingWarps];
  };
};

template <typename Element, int kSlabs>
BLOCKSIEVE_DEVICE void vote_in_groups(const Voting& job, const Ballots& ballots) {
  __shared__ VotingMemory<kSlabs> shared;
  const auto votes = [&](int team) {
    return ballots.votes + (int64_t{blockIdx.x} * ballots.teams + team) * kGroupMembers * ballots.columns;
  };
  // One thread sets a group up, since the voters leave no registers for it.
  const auto begin_group = [&](int64_t flat) {
    if (threadIdx.x == 0 && flat < ballots.groups)
      new (shared.group) RowGroup(job, RowIndex::of(flat, job.heads, job.groups()));
  };
  begin_group(blockIdx.x);
  wait_for_earlier_kernels();
  for (int64_t flat = blockIdx.x; flat < ballots.groups; flat += gridDim.x) {
    __syncthreads();
    const RowGroup& group = *std::launder(reinterpret_cast<const RowGroup*>(shared.group));
    TileStream<kSlabs> tiles(tile_at(ballots.keys, group.at().batch * job.kv_heads + group.kv_head(), 0),
                             uniform(ceil_div(group.candidates(), int{kPackedSide})), shared.ring);
    const int team = warp_index() / kVotingWarps;
    const int rounds = uniform(group.rounds());
#pragma unroll 1
    for (int round = team; round < rounds; round += ballots.teams)
      Voters<Element, kSlabs>(job, ballots, group, round, tiles)
          .vote(votes(team), shared.choosing.medians, shared.parts);
    __syncthreads();
    choose_in_group(group, mask_words(job.result), votes(0), ballots.columns, shared.choosing, shared.tallies);
    wait_tiles();
    begin_group(flat + gridDim.x);
  }
}

}  // namespace

#define VIDEO_VOTE_PACK_KEYS(name, dtype)                                                      \
  extern "C" __global__ void name(const __grid_constant__ Voting job, const Ballots ballots) { \
    pack_keys<ElementOf<dtype>>(job, ballots);                                                 \
  }
BLOCKSIEVE_DEFINE_KERNELS(kPackKeys, BLOCKSIEVE_VIDEO_VOTE_PACK_KEYS, VIDEO_VOTE_PACK_KEYS);

#define VIDEO_VOTE(name, dtype, width)                                                    \
  extern "C" __global__ void __launch_bounds__(kVotingThreads* resident_teams(width), 1)  \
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
