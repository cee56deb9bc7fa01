#include "cpu/video/pool.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <vector>

#include "cpu/runtime/thread_pool.hpp"
#include "cpu/video/regroup.hpp"

namespace blocksieve::cpu {
namespace {

// The visible keys of a block, which it gathers, with their weights under the probe.
struct WeighedBlock {
  struct Member {
    int slot;
    int token;
    float log_weight;
    float weight;
    Token key;
    Token value;
  };

  Token probe{};
  std::vector<Member> members;

  WeighedBlock(const Pooling& pooling, const RowIndex& at) {
    const int dim = pooling.keys.dim();
    std::copy_n(element_at<float>(pooling.probe, at.batch, at.head), dim, probe.begin());
    if (at.row >= pooling.blocks) return;
    members.reserve(kChunk);
    Member member{};
    for (member.slot = at.row * kChunk; member.slot < (at.row + 1) * kChunk; ++member.slot) {
      fill_slot(pooling.values, {at.batch, at.head, member.slot}, member.value);
      member.token = fill_slot(pooling.keys, {at.batch, at.head, member.slot}, member.key);
      member.log_weight = dot(probe, member.key, dim);
      if (member.token != kNoToken) members.push_back(member);
    }
    if (members.empty()) return;
    const float best = std::ranges::max_element(members, {}, &Member::log_weight)->log_weight;
    float total = 0;
    for (const Member& one : members) total += std::exp(one.log_weight - best);
    for (Member& one : members) {
      one.weight = std::exp(one.log_weight - best) / total;
      one.log_weight = one.log_weight - best - std::log(total);
    }
  }
};

float spread_of(const Pooling& pooling, const RowIndex& at, const WeighedBlock& block, const Token& mean) {
  if (!is_given(pooling.offset_variances)) return 0;
  const int dim = pooling.keys.dim();
  Token squares{};
  for (const auto& member : block.members) {
    for (int channel = 0; channel < dim; ++channel) {
      squares[channel] += member.weight * (member.key[channel] - mean[channel]) * (member.key[channel] - mean[channel]);
    }
  }
  const float* const variances = element_at<float>(pooling.offset_variances, at.batch, at.head);
  return std::transform_reduce(variances, variances + dim, squares.begin(), 0.0F);
}

void pool_block(const Pooling& pooling, const RowIndex& at) {
  const int dim = pooling.keys.dim();
  const WeighedBlock block(pooling, at);
  Token key{};
  Token value{};
  float entropy = 0;
  for (const auto& member : block.members) {
    *element_at<int32_t>(pooling.block_of_key, at.batch, at.head, member.token) = at.row;
    add_multiple(key, member.key, member.weight, dim);
    add_multiple(value, member.value, member.weight, dim);
    entropy -= member.weight * member.log_weight;
  }
  write_token(pooling.pooled_keys, at, key);
  write_token(pooling.pooled_values, at, value);
  pooling.write_weights(at, entropy, spread_of(pooling, at, block, key),
                        dot(key, Token{}, dim) + dot(value, Token{}, dim));
}

// Adds to the gradients of a block's slots what comes by its pooled key, value and bias.
void add_pooled_gradients(const Unpooling& job, const RowIndex& at) {
  const Pooling& pooling = job.pooling;
  const int dim = pooling.keys.dim();
  const WeighedBlock block(pooling, at);
  if (std::ssize(block.members) < kChunk) return;  // every row keeps it
  Token d_key;
  Token d_value;
  read_token(job.d_pooled_keys, at, d_key);
  read_token(job.d_pooled_values, at, d_value);
  const double d_bias = *element_at<float>(job.d_biases, at.batch, at.head, at.row);

  // In double, since what a block's keys have in common cancels.
  std::array<double, kChunk> d_weights{};
  double mean = 0;
  double total = 0;
  for (const auto& member : block.members) {
    double& d_weight = d_weights[member.slot % kChunk];
    for (int channel = 0; channel < dim; ++channel) {
      d_weight += double{member.key[channel]} * d_key[channel] + double{member.value[channel]} * d_value[channel];
    }
    if (member.weight > 0) d_weight -= d_bias * member.log_weight;
    mean += member.weight * d_weight;
    total += member.weight;
  }
  for (const auto& member : block.members) {
    const auto d_score = static_cast<float>(member.weight * (d_weights[member.slot % kChunk] - mean / total));
    auto* const dk = element_at<float>(job.d_keys, at.batch, at.head, member.slot);
    auto* const dv = element_at<float>(job.d_values, at.batch, at.head, member.slot);
    for (int channel = 0; channel < dim; ++channel) {
      dk[channel] += member.weight * d_key[channel] + d_score * block.probe[channel];
      dv[channel] += member.weight * d_value[channel];
    }
  }
}

// They have taken zero times each query and d_out, which may not be finite.
void clear_hidden_slots(const Unpooling& job, const RowIndex& at) {
  for (int slot = at.row * kChunk; slot < (at.row + 1) * kChunk; ++slot) {
    if (job.pooling.keys.token_in(at.batch, at.head, slot) != kNoToken) continue;
    write_token(job.d_keys, {at.batch, at.head, slot}, {});
    write_token(job.d_values, {at.batch, at.head, slot}, {});
  }
}

}  // namespace

void pool(const Pooling& pooling, const Context& context) {
  parallel_for(row_count(pooling.spreads), threads_to_move(pooling.keys, context), [&](int64_t flat) {
    pool_block(pooling, RowIndex::of(flat, pooling.spreads.shape[1], pooling.pooled_per_head()));
  });
}

void unpool(const Unpooling& job, const Context& context) {
  const Pooling& pooling = job.pooling;
  const int64_t heads = job.dk.shape[1];
  parallel_for(job.dk.shape[0] * heads * pooling.blocks, threads_to_move(pooling.keys, context), [&](int64_t flat) {
    const RowIndex at = RowIndex::of(flat, heads, pooling.blocks);
    if (is_given(job.d_biases)) add_pooled_gradients(job, at);
    clear_hidden_slots(job, at);
  });
  scatter({.tokens = job.dk, .order = pooling.keys.order, .slots = job.d_keys}, context);
  scatter({.tokens = job.dv, .order = pooling.keys.order, .slots = job.d_values}, context);
}

}  // namespace blocksieve::cpu
