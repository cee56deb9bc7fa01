#include "cpu/select/select.hpp"

#include <algorithm>
#include <numeric>
#include <span>
#include <vector>

#include "core/workspace.hpp"
#include "cpu/kernel/isa.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "cpu/select/mask_row.hpp"
#include "cpu/select/strays.hpp"
#include "select/spread.hpp"

namespace blocksieve::cpu {
namespace {

// What reading an element from memory, and ranking a block, cost in multiply-adds.
constexpr double kReadCost = 8;
constexpr double kRankCost = 512;

// [batch, kv_heads, kv_blocks, padded_dim]
struct KeyMeans {
  int padded_dim;
  int64_t count;
  float* data;

  KeyMeans(const Selection& selection, Workspace& workspace)
      : padded_dim(ceil_div(selection.dim, kMeanPadding) * kMeanPadding),
        count(is_given(selection.scores) ? 0 : selection.batch * selection.kv_heads * selection.result.shape[3]),
        data(workspace.take<float>(count * padded_dim)) {}

  [[nodiscard]] float* at(int64_t flat) const { return data + flat * padded_dim; }
};

struct Candidate {
  float score;
  int block;
  uint64_t weight;
};

uint64_t total_weight(std::span<const Candidate> candidates) {
  uint64_t total = 0;
  for (const Candidate& candidate : candidates) total += candidate.weight;
  return total;
}

// Moves to the front the fewest best candidates that weigh `target` or more, and returns them. Halving the undecided
// part takes linear time, which a sort would not.
std::span<Candidate> best_candidates(std::span<Candidate> candidates, uint64_t target) {
  const auto is_better = [](const Candidate& a, const Candidate& b) {
    return a.score != b.score ? a.score > b.score : a.block < b.block;
  };
  size_t taken = 0;
  std::span<Candidate> undecided = candidates;
  while (undecided.size() > 1) {
    const size_t half = undecided.size() / 2;
    std::ranges::nth_element(undecided, undecided.begin() + std::ssize(undecided) / 2, is_better);
    const uint64_t weight = total_weight(undecided.first(half));
    if (weight >= target) {
      undecided = undecided.first(half);
    } else {
      target -= weight;
      taken += half;
      undecided = undecided.subspan(half);
    }
  }
  return candidates.first(taken + undecided.size());
}

void pool_key_block(const Selection& selection, const Kernels& kernels, const KeyMeans& means, int64_t flat) {
  const auto [batch, head, block] = RowIndex::of(flat, selection.kv_heads, selection.result.shape[3]);
  const auto block_keys = static_cast<int>(selection.result.block[1]);
  const int keys = Sequence(selection.visibility, batch).readable(block * block_keys, block_keys);
  // A block with no readable key is no row's candidate.
  if (keys > 0) kernels.mean(selection.k, {batch, head, block * block_keys, keys}, means.at(flat));
}

Token mean_query(const Selection& selection, const RowIndex& at) {
  const auto pooled = static_cast<int>(selection.result.block[0]);
  const int end = std::min((at.row + 1) * pooled, selection.visibility.q_tokens);
  MeanWithoutStrays sum(selection.dim, pooled);
  std::vector<Token> group(kChunk);
  for (int first = at.row * pooled; first < end; first += kChunk) {
    group.resize(std::min(end - first, kChunk));
    for (int query = first; Token& token : group) read_token(selection.q, {at.batch, at.head, query++}, token);
    sum.add(group);
  }
  return sum.mean();
}

// Or the caller's scores in their place.
std::vector<float> products_of_means(const Selection& selection, const Kernels& kernels, const KeyMeans& means,
                                     const RowIndex& at, int blocks) {
  std::vector<float> products(blocks);
  if (is_given(selection.scores)) {
    for (int block = 0; block < blocks; ++block) {
      products[block] = *element_at<float>(selection.scores, at.batch, at.head, at.row, block);
    }
    return products;
  }
  const Token query_mean = mean_query(selection, at);
  const int64_t first_mean = (at.batch * selection.kv_heads + selection.kv_head(at.head)) * selection.result.shape[3];
  kernels.products(query_mean.data(), means.at(first_mean), blocks, means.padded_dim, products.data());
  return products;
}

std::vector<Candidate> score_candidates(std::vector<float> scores, const RowRule& rule) {
  for (int block = 0; block < rule.candidates(); ++block) scores[block] = rule.score(block, scores[block]);

  const float best_score = std::accumulate(scores.begin(), scores.end(), -kLargestScore, better_score);
  std::vector<Candidate> candidates(scores.size());
  for (int block = 0; block < rule.candidates(); ++block) {
    candidates[block] = {scores[block], block, rule.weight(scores[block], best_score)};
  }
  return candidates;
}

Spread spread_for(const Selection& selection, int row, std::span<const Candidate> all,
                  std::span<const Candidate> skipped) {
  float best_score = -kLargestScore;
  for (const Candidate& candidate : all) best_score = better_score(best_score, candidate.score);
  const auto totals = [best_score](std::span<const Candidate> candidates) {
    BlockTotals sum{0, static_cast<int>(candidates.size())};
    for (const Candidate& candidate : candidates) sum.attention += attention_of(candidate.score, best_score);
    return sum;
  };
  return {selection, row, best_score, totals(all), totals(skipped)};
}

void select_row(const Selection& selection, const Kernels& kernels, const KeyMeans& means, int64_t flat) {
  MaskRow row(selection.result, flat);
  const RowIndex at = RowIndex::of(flat, selection.result);
  const RowRule rule(selection, at);
  if (rule.candidates() == 0) return;
  choose_row(row, rule, products_of_means(selection, kernels, means, at, rule.candidates()),
             selection.spreads ? &selection : nullptr, at.row);
}

}  // namespace

void choose_row(MaskRow& row, const RowRule& rule, std::vector<float> products, const Selection* spreading,
                int q_block) {
  std::vector<Candidate> candidates = score_candidates(std::move(products), rule);
  const auto unpinned = std::span(candidates).subspan(rule.rivals().begin, rule.rivals().size());
  const uint64_t total = total_weight(candidates);
  const uint64_t target = rule.target(total);
  const uint64_t pinned_weight = total - total_weight(unpinned);
  for (const auto& [score, block, weight] : candidates)
    row.keep(block, !rule.rivals().has(block) || score == kNotFinite);
  if (pinned_weight >= target) return;
  std::span<Candidate> chosen = best_candidates(unpinned, target - pinned_weight);
  if (spreading != nullptr && chosen.size() < unpinned.size()) {
    const Spread spread = spread_for(*spreading, q_block, candidates, unpinned.subspan(chosen.size()));
    for (Candidate& candidate : unpinned) candidate.score = spread.score(candidate.block, candidate.score);
    chosen = best_candidates(unpinned, target - pinned_weight);
  }
  for (const Candidate& candidate : chosen) row.keep(candidate.block);
}

size_t select_workspace_bytes(const Selection& selection) {
  Workspace workspace;
  [[maybe_unused]] const KeyMeans means(selection, workspace);
  return workspace.bytes();
}

void select(const Selection& selection, const Context& context) {
  const Kernels& kernels = chosen_kernels();
  const Mask& mask = selection.result;
  Workspace workspace(context.workspace);
  const KeyMeans means(selection, workspace);

  const double block_cost = kReadCost * static_cast<double>(mask.block[1] * selection.dim);
  parallel_for(means.count, threads_for(context, block_cost * static_cast<double>(means.count)),
               [&](int64_t flat) { pool_key_block(selection, kernels, means, flat); });

  const double row_cost =
      kReadCost * static_cast<double>(mask.block[0] * selection.dim) + kRankCost * static_cast<double>(mask.shape[3]);
  parallel_for(mask_rows(mask), threads_for(context, row_cost * static_cast<double>(mask_rows(mask))),
               [&](int64_t flat) { select_row(selection, kernels, means, flat); });
}

}  // namespace blocksieve::cpu
