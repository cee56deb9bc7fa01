// The gradients of pooling, by the formulas at Unpooling. A warp takes a block.
#include "cuda/common/tokens/teams.cuh"
#include "cuda/runtime/kernel.cuh"
#include "cuda/video/gradients/gradients.hpp"

namespace blocksieve::gpu {
namespace {

// Of a key in its block.
struct Member {
  float score;     // and then its weight
  float d_weight;  // and then the gradient of its score
};

template <typename Format>
class UnpooledBlock {
  using Element = Format::Element;
  using Rows = Format::Rows;
  using Floats = float[Piece::kChannels];

 public:
  BLOCKSIEVE_DEVICE UnpooledBlock(const Unpooling& job, const Teams& teams, const RowIndex& at,
                                  Member (&members)[kChunk])
      : job_(job), teams_(teams), at_(at), members_(members) {}

  BLOCKSIEVE_DEVICE void run() {
    const auto is_visible = [&](int key) {
      return job_.pooling.keys.token_in(at_.batch, at_.head, at_.row * kChunk + key) != kNoToken;
    };
    // Every row keeps a short block.
    const bool is_pooled =
        is_given(job_.d_biases) && all_lanes(is_visible(lane_index()) && is_visible(kWarp + lane_index()));
    if (is_pooled) {
      read_floats(element_at<float>(job_.pooling.probe, at_.batch, at_.head), probe_);
      read_floats(element_at<float>(job_.d_pooled_keys, at_.batch, at_.head, at_.row), d_key_);
      read_floats(element_at<float>(job_.d_pooled_values, at_.batch, at_.head, at_.row), d_value_);
      score_members();
      __syncwarp();
      weigh_members();
    } else {
      members_[lane_index()] = members_[kWarp + lane_index()] = {0, 0};
    }
    __syncwarp();
    write_gradients();
    __syncwarp();
  }

 private:
  BLOCKSIEVE_DEVICE void read_floats(const float* row, Floats& own) const {
#pragma unroll
    for (int i = 0; i < Piece::kChannels; ++i) {
      own[i] = teams_.channel() + i < job_.pooling.keys.dim() ? row[teams_.channel() + i] : 0;
    }
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE KeyAndValue read(const Tensor& keys, const Tensor& values, int row) const {
    return {Rows(keys, at_.batch, at_.head).read(row, teams_.channel()),
            Rows(values, at_.batch, at_.head).read(row, teams_.channel())};
  }

  // As Teams::visit, for the block's slots that hold any token, visible or not.
  template <typename Use>
  BLOCKSIEVE_DEVICE void visit(const Tensor& keys, const Tensor& values, const Use& use) const {
    struct {
      const Regrouping& keys;
      [[nodiscard]] BLOCKSIEVE_DEVICE int token_in(int64_t batch, int64_t head, int slot) const {
        return keys.any_token_in(batch, head, slot);
      }
    } const order{job_.pooling.keys};
#pragma unroll 1
    for (int first = at_.row * kChunk; first < (at_.row + 1) * kChunk; first += kWarp) {
      teams_.visit(order, at_, first, kWarp, [&](int slot, int /*token*/) { return read(keys, values, slot); }, use);
    }
  }

  // Less the pooled key and value, since what a block's tokens have in common cancels.
  BLOCKSIEVE_DEVICE void score_members() {
    const Pooling& pooling = job_.pooling;
    const KeyAndValue pooled = read(pooling.pooled_keys, pooling.pooled_values, at_.row);
    const auto deviation = [](const Piece& own, const Piece& mean, Floats& result) {
      Floats means;
      own.widen_to<Element>(result);
      mean.widen_to<Element>(means);
#pragma unroll
      for (int i = 0; i < Piece::kChannels; ++i) result[i] -= means[i];
    };
    visit(pooling.keys.slots, pooling.values.slots, [&](int slot, int /*token*/, const KeyAndValue& own) {
      Floats key;
      Floats value;
      deviation(own.key, pooled.key, key);
      deviation(own.value, pooled.value, value);
      const Member member{teams_.dot(key, probe_), teams_.dot(key, d_key_) + teams_.dot(value, d_value_)};
      if (teams_.channel() == 0 && slot != kNoToken) members_[slot % kChunk] = member;
    });
  }

  // A lane takes two.
  BLOCKSIEVE_DEVICE void weigh_members() {
    Member own[2] = {members_[lane_index()], members_[kWarp + lane_index()]};
    const float best = max_over(kWarp, fmaxf(own[0].score, own[1].score));
    const float log_total = logf(sum_over(kWarp, expf(own[0].score - best) + expf(own[1].score - best)));
    const float d_bias = *element_at<float>(job_.d_biases, at_.batch, at_.head, at_.row);
    float weights[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float log_weight = own[i].score - best - log_total;
      weights[i] = expf(log_weight);
      if (weights[i] > 0) own[i].d_weight -= d_bias * log_weight;
    }
    const float mean = sum_over(kWarp, weights[0] * own[0].d_weight + weights[1] * own[1].d_weight);
#pragma unroll
    for (int i = 0; i < 2; ++i)
      members_[i * kWarp + lane_index()] = {weights[i], weights[i] * (own[i].d_weight - mean)};
  }

  BLOCKSIEVE_DEVICE void write_gradients() const {
    visit(job_.d_keys, job_.d_values, [&](int slot, int token, const KeyAndValue& of_kept) {
      if (token == kNoToken) return;
      const auto [weight, d_score] = members_[slot % kChunk];
      Floats dk;
      Floats dv;
      of_kept.key.widen_to<Element>(dk);
      of_kept.value.widen_to<Element>(dv);
#pragma unroll
      for (int i = 0; i < Piece::kChannels; ++i) {
        dk[i] += fmaf(weight, d_key_[i], d_score * probe_[i]);
        dv[i] = fmaf(weight, d_value_[i], dv[i]);
      }
      // A hidden key has taken zero times each query and d_out, which may not be finite.
      const bool is_hidden = job_.pooling.keys.is_hidden(at_.batch, token);
      Rows(job_.dk, at_.batch, at_.head).write(token, teams_.channel(), is_hidden ? Piece{} : Piece::of<Element>(dk));
      Rows(job_.dv, at_.batch, at_.head).write(token, teams_.channel(), is_hidden ? Piece{} : Piece::of<Element>(dv));
    });
  }

  const Unpooling& job_;
  const Teams& teams_;
  RowIndex at_;
  Member (&members_)[kChunk];
  Floats probe_ = {};
  Floats d_key_ = {};
  Floats d_value_ = {};
};

template <typename Format>
BLOCKSIEVE_DEVICE void unpool_blocks(const Unpooling& job, const Teams& teams) {
  __shared__ Member members[kCoveringThreads / kWarp][kChunk];
  for_each_warp(job.dk.shape[0] * job.dk.shape[1] * job.pooling.blocks, [&](int64_t flat) {
    UnpooledBlock<Format>(job, teams, RowIndex::of(flat, job.dk.shape[1], job.pooling.blocks), members[warp_index()])
        .run();
  });
}

}  // namespace

#define VIDEO_UNPOOL(name, dtype, is_vector)                                                \
  extern "C" __global__ void __launch_bounds__(kCoveringThreads, 4)                         \
      name(const __grid_constant__ Unpooling job, const __grid_constant__ TeamSize teams) { \
    unpool_blocks<Format<dtype, is_vector>>(job, Teams(teams));                             \
  }
BLOCKSIEVE_DEFINE_KERNELS(kUnpool, BLOCKSIEVE_VIDEO_UNPOOL, VIDEO_UNPOOL);

extern "C" __global__ void sieve_video_restore_biases(const __grid_constant__ Biasing job) {
  for_each_thread(row_count(job.biases),
                  [&](int64_t flat) { job.write(RowIndex::of(flat, job.biases.shape[1], job.biases.shape[2])); });
}
BLOCKSIEVE_CHECK_KERNEL(kRestoreBiases, sieve_video_restore_biases);

}  // namespace blocksieve::gpu
