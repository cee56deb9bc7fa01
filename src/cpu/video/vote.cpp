// Chooses a video's blocks by video/stages/voting.hpp. A thread takes a group of rows.
#include "cpu/video/vote.hpp"

#include <algorithm>
#include <array>
#include <cfloat>
#include <functional>
#include <numbers>
#include <vector>

#include "cpu/runtime/thread_pool.hpp"
#include "cpu/select/select.hpp"
#include "cpu/video/matrix.hpp"

namespace blocksieve::cpu {
namespace {

// A head's pooled keys, as its voters see them.
struct Ballot {
  Matrix keys;  // a column for each
  std::vector<float> biases;

  Ballot(const Voting& voting, int64_t batch, int64_t kv_head) : keys(voting.dim, voting.key_blocks()) {
    const float* const mean = element_at<float>(voting.key_mean, batch, kv_head);
    Token key;
    for (int block = 0; block < voting.key_blocks(); ++block) {
      biases.push_back(voting.bias_of({batch, kv_head, block}));
      if (biases.back() == -INFINITY) continue;
      read_token(voting.pooled_keys, {batch, kv_head, block}, key);
      for (int channel = 0; channel < voting.dim; ++channel) keys[channel][block] = key[channel] - mean[channel];
    }
  }
};

// Adds a round's votes, and gives its median denominator.
float add_round(const Voting& voting, const RowIndex& at, const RowGroup& group, const Ballot& ballot, int member,
                int round, std::span<float> votes) {
  const auto token_of = [&](int voter) { return group.token_at(group.voter_place(member, round, voter)); };
  std::array<Token, kVoters> voters;
  for (int voter = 0; voter < kVoters; ++voter)
    read_token(voting.q, {at.batch, at.head, token_of(voter)}, voters[voter]);
  Matrix products = times(voters, voting.dim, ballot.keys);
  const int blocks = group.candidates();
  std::array<float, kVoters> denominators{};
  for (int voter = 0; voter < kVoters; ++voter) {
    const std::span weights(products[voter], blocks);
    float best = -FLT_MAX;
    for (int block = 0; block < blocks; ++block) {
      weights[block] = voting.scale * std::numbers::log2e_v<float> * weights[block] + ballot.biases[block];
      best = std::max(best, weights[block]);
    }
    for (float& weight : weights) weight = std::exp2(weight - best);
    denominators[voter] = std::fmin(best + std::log2(std::reduce(weights.begin(), weights.end())), FLT_MAX);
    const float own = group.own_score(token_of(voter));
    const float unit = std::exp2(best - RowGroup::with_own_key(denominators[voter], own));
    for (int block = 0; block < blocks; ++block) votes[block] += group.vote(unit * weights[block]);
  }
  std::ranges::sort(denominators);
  return denominators[(kVoters - 1) / 2];
}

// Of a member's candidates.
std::vector<float> count_votes(const Voting& voting, const RowIndex& at, const RowGroup& group, const Ballot& ballot,
                               int member) {
  const int blocks = group.candidates();
  std::vector<float> votes(blocks);
  const float median = add_round(voting, at, group, ballot, member, 0, votes);
  for (int round = 1; round < group.rounds(); ++round) add_round(voting, at, group, ballot, member, round, votes);
  for (float& of_block : votes) of_block *= group.voter_weight(member);
  for (int place = group.queries(member).begin; place < group.queries(member).end; ++place) {
    const int token = group.token_at(place);
    if (const int block = group.own_block(token); block != kNoBlock)
      votes[block] += group.own_vote(group.own_score(token), median);
  }
  for (int block = 0; block < blocks; ++block) votes[block] = group.score(block, votes[block]);
  return votes;
}

struct Member {
  MaskRow row;
  std::vector<float> scores;
};

void share_budget(const RowGroup& group, std::vector<Member>& members) {
  const auto rivals_of = [&](Member& member) {
    return std::span(member.scores).subspan(group.rivals().begin, group.rivals().size());
  };
  std::vector<float> all;
  for (Member& member : members) {
    const std::span rivals = rivals_of(member);
    std::ranges::transform(rivals, rivals.begin(), ordered_score);
    float& best = *std::ranges::max_element(rivals);
    best = std::max(best, kLargestScore);
    all.insert(all.end(), rivals.begin(), rivals.end());
  }
  const int target = group.shared_target(static_cast<int>(members.size()));
  std::ranges::nth_element(all, all.begin() + target - 1, std::greater{});
  const float cut = all[target - 1];
  const int64_t all_ties = std::ranges::count(all, cut);
  const int64_t kept_ties = target - std::ranges::count_if(all, [cut](float score) { return score > cut; });
  int64_t earlier = 0;
  for (Member& member : members) {
    const int64_t own = std::ranges::count(rivals_of(member), cut);
    int ties = RowGroup::share_of_ties(kept_ties, all_ties, earlier, own);
    earlier += own;
    for (int block = 0; block < group.candidates(); ++block) {
      const float score = member.scores[block];
      member.row.keep(
          block, !group.rivals().has(block) || score > cut || (score == cut && ties-- > 0) || score >= kLargestScore);
    }
  }
}

void vote_in_group(const Voting& voting, const RowIndex& at) {
  const RowGroup group(voting, at);
  const Ballot ballot(voting, at.batch, group.kv_head());
  std::vector<Member> sharing;
  for (int member = 0; member < kGroupMembers && group.exists(member); ++member) {
    MaskRow row(voting.result, group.words(member));
    if (!group.votes(member)) {
      for (int block = 0; block < group.candidates(); ++block) row.keep(block);
    } else if (group.shares_budget(member)) {
      sharing.push_back({row, count_votes(voting, at, group, ballot, member)});
    } else {
      choose_row(row, group.rule(), count_votes(voting, at, group, ballot, member));
    }
  }
  if (!sharing.empty()) share_budget(group, sharing);
}

}  // namespace

size_t vote_workspace_bytes(const Voting& /*voting*/) { return 0; }

void vote(const Voting& voting, const Context& context) {
  // What a voter's exponential costs, in multiply-adds.
  constexpr int kExponentialCost = 128;
  const int64_t products = mask_rows(voting.result) * kVoters * voting.key_blocks() * (voting.dim + kExponentialCost);
  parallel_for(voting.batch * voting.heads * voting.groups(), threads_for(context, static_cast<double>(products)),
               [&](int64_t flat) { vote_in_group(voting, RowIndex::of(flat, voting.heads, voting.groups())); });
}

void list_tail(const Tail& tail, const Context& /*context*/) {
  for (int64_t item = 0; item < tail.items(); ++item) tail.write(item);
}

}  // namespace blocksieve::cpu
