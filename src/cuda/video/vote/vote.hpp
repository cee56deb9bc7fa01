#pragma once

#include "core/backend.hpp"
#include "cuda/runtime/kernel.hpp"
#include "cuda/video/packed.hpp"
#include "video/stages/tail.hpp"
#include "video/stages/voting.hpp"

namespace blocksieve::gpu {

size_t vote_workspace_bytes(const Voting& voting);
void vote(const Voting& voting, const Context& context);
void list_tail(const Tail& tail, const Context& context);

// Two warps share their members, and each takes half of the keys.
inline constexpr int kWarpMembers = kQuad;
inline constexpr int kVotingWarps = 2 * kGroupMembers / kWarpMembers;
inline constexpr int kVotingThreads = kVotingWarps * kWarp;
// Rows that are short enough for the most rounds leave most of a GPU idle. Two teams of warps then share the rounds.
inline constexpr int kMostTeams = 2;
static_assert(kMostRounds % kMostTeams == 0);
// A multiprocessor has registers for so many, in one CTA or in several.
constexpr int resident_teams(int dim) { return dim > 4 * kPackedSide ? 1 : kMostTeams; }

// The pooled keys as the voters see them, and room for the votes.
struct Ballots {
  Packed keys;  // but as a product's left operand: see voters.cuh
  bool has_vector_queries;
  int columns;
  float* biases;  // [kv heads, columns]
  int64_t groups;
  int teams;
  int ctas;
  float* votes;  // [ctas, teams, kGroupMembers, columns]

  Ballots(const Voting& job, Workspace& workspace);
};

inline constexpr auto kPackKeys = family<void(Voting, Ballots)>({BLOCKSIEVE_VIDEO_VOTE_PACK_KEYS(BLOCKSIEVE_VARIANT)});
inline constexpr auto kVote = family<void(Voting, Ballots)>({BLOCKSIEVE_VIDEO_VOTE(BLOCKSIEVE_VARIANT)});
inline constexpr Kernel<void(Tail)> kListTail{KernelId::sieve_video_list_tail};

}  // namespace blocksieve::gpu
