#include "cuda/video/vote/vote.hpp"

#include "cuda/runtime/launch.hpp"
#include "cuda/runtime/runtime.hpp"

namespace blocksieve::gpu {

Ballots::Ballots(const Voting& job, Workspace& workspace)
    : keys(job.batch * job.kv_heads, job.key_blocks(), job.dim, workspace),
      has_vector_queries(has_vector_rows(job.q)),
      columns(keys.tiles * kPackedSide),
      biases(workspace.take<float>(job.batch * job.kv_heads * columns)),
      groups(job.batch * job.heads * job.groups()),
      teams(job.key_blocks() * kMostRounds <= kBlocksOfOneRound ? resident_teams(job.dim) : 1),
      ctas(static_cast<int>(
          std::min<int64_t>(groups, resident_teams(job.dim) / teams * facts(job.q.device).multiprocessors))),
      votes(workspace.take<float>(int64_t{ctas} * teams * kGroupMembers * columns)) {}

size_t vote_workspace_bytes(const Voting& voting) {
  Workspace workspace;
  [[maybe_unused]] const Ballots ballots(voting, workspace);
  return workspace.bytes();
}

void vote(const Voting& voting, const Context& context) {
  const DeviceScope scope(voting.q.device);
  Workspace workspace(context.workspace);
  const Ballots ballots(voting, workspace);
  launch(kPackKeys(voting.q.dtype),
         Grid{static_cast<int>(voting.batch * voting.kv_heads * ballots.keys.tiles), kCoveringThreads}.early(), context,
         voting, ballots);
  launch(kVote(voting.q.dtype, width_for(voting.dim)), Grid{ballots.ctas, ballots.teams * kVotingThreads}.early(),
         context, voting, ballots);
}

void list_tail(const Tail& tail, const Context& context) {
  const DeviceScope scope(tail.walked.device);
  launch(kListTail, Grid::covering(tail.items()).early(), context, tail);
}

}  // namespace blocksieve::gpu
