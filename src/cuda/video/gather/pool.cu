// Gathers and pools a video's keys and values by video/stages/pooling.hpp, in one pass. A warp takes a block.
#include <cfloat>

#include "cuda/common/eight_bit/packer.cuh"
#include "cuda/common/tokens/teams.cuh"
#include "cuda/runtime/kernel.cuh"
#include "cuda/video/gather/regroup.hpp"

namespace blocksieve::gpu {
namespace {

// A lane's channels of an online softmax over its team's tokens.
template <typename Element>
class Pool {
 public:
  BLOCKSIEVE_DEVICE Pool(const Pooling& job, const Teams& teams, const RowIndex& at) : teams_(teams) {
#pragma unroll
    for (int i = 0; i < Piece::kChannels; ++i) {
      const int channel = teams.channel() + i;
      probe_[i] = channel < job.keys.dim() ? element_at<float>(job.probe, at.batch, at.head)[channel] : 0;
      variances_[i] = channel < job.keys.dim() && is_given(job.offset_variances)
                          ? element_at<float>(job.offset_variances, at.batch, at.head)[channel]
                          : 0;
    }
  }

  // Gives the keys' weights, for `add_values`. Those for which `exists(i)` is false get none, but must be as finite as
  // the others.
  template <int kCount, typename Exists>
  BLOCKSIEVE_DEVICE void add_keys(const float (&keys)[kCount][Piece::kChannels], const Exists& exists,
                                  float (&weights)[kCount]) {
    float scores[kCount];
    float best = best_;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      scores[i] = teams_.dot(probe_, keys[i]);
      best = exists(i) ? fmaxf(best, scores[i]) : best;
    }
    rebase(best);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float shortfall = exists(i) ? best_ - scores[i] : 0;
      const float weight = weights[i] = exists(i) ? __expf(-shortfall) * Pooling::kTermFactor : 0;
      totals_[kWeights] += weight;
      totals_[kShortfalls] = fmaf(weight, shortfall, totals_[kShortfalls]);
      totals_[kSquares] = fmaf(weight, own_square(keys[i]), totals_[kSquares]);
    }
    add_weighted(key_, keys, weights);
  }

  template <int kCount>
  BLOCKSIEVE_DEVICE void add_values(const float (&values)[kCount][Piece::kChannels], const float (&weights)[kCount]) {
    add_weighted(value_, values, weights);
  }

  // Joins the teams, and writes the block's entropy and spread. A block with no token gives zeros.
  BLOCKSIEVE_DEVICE KeyAndValue finish(const Pooling& job, const RowIndex& at) {
    rebase(max_over(kWarp, best_));
    teams_.add(totals_);
    teams_.add(key_);
    teams_.add(value_);
    const float total = fmaxf(totals_[kWeights], Pooling::kTermFactor);
#pragma unroll
    for (int i = 0; i < Piece::kChannels; ++i) {
      key_[i] /= total;
      value_[i] /= total;
    }
    const float entropy = totals_[kShortfalls] / total + logf(total / Pooling::kTermFactor);
    // Far from zero, the difference would be rounding alone. Too little spread does less harm than too much.
    constexpr float kBelowRounding = 1 - 0x1p-19F;
    const float spread = teams_.sum(kBelowRounding * totals_[kSquares] / total - own_square(key_));
    const float taint = teams_.dot(key_, {}) + teams_.dot(value_, {});
    if (lane_index() == 0) job.write_weights(at, entropy, spread, taint);
    return {Piece::of<Element>(key_), Piece::of<Element>(value_)};
  }

 private:
  // Sums over the tokens of: a weight, that times how far the score is below the best, and that times own_square.
  enum Total : uint8_t { kWeights, kShortfalls, kSquares };

  template <int kCount>
  static BLOCKSIEVE_DEVICE void add_weighted(float (&sums)[Piece::kChannels],
                                             const float (&tokens)[kCount][Piece::kChannels],
                                             const float (&weights)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
#pragma unroll
      for (int c = 0; c < Piece::kChannels; ++c) sums[c] = fmaf(weights[i], tokens[i][c], sums[c]);
    }
  }

  // The lane's part of the variance of a key's scores.
  [[nodiscard]] BLOCKSIEVE_DEVICE float own_square(const float (&key)[Piece::kChannels]) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < Piece::kChannels; ++i) sum = fmaf(variances_[i] * key[i], key[i], sum);
    return sum;
  }

  // Makes the weights relative to a score that is at least the best so far.
  BLOCKSIEVE_DEVICE void rebase(float best) {
    const float rise = fminf(best - best_, FLT_MAX);
    const float factor = __expf(-rise);
    best_ = best;
    totals_[kWeights] *= factor;
    totals_[kShortfalls] = fmaf(totals_[kWeights], rise, totals_[kShortfalls] * factor);
    totals_[kSquares] *= factor;
#pragma unroll
    for (int i = 0; i < Piece::kChannels; ++i) {
      key_[i] *= factor;
      value_[i] *= factor;
    }
  }

  const Teams& teams_;
  float probe_[Piece::kChannels];
  float variances_[Piece::kChannels];
  float best_ = -FLT_MAX;
  float totals_[3] = {};
  float key_[Piece::kChannels] = {};
  float value_[Piece::kChannels] = {};
};

// One head's tokens, in their order.
template <typename Format>
class Head {
 public:
  BLOCKSIEVE_DEVICE Head(const Pooling& job, const RowIndex& at, int channel)
      : job_(job),
        at_(at),
        channel_(channel),
        keys_(job.keys.tokens, at.batch, at.head),
        values_(job.values.tokens, at.batch, at.head) {}

  [[nodiscard]] BLOCKSIEVE_DEVICE const Format::Rows& keys() const { return keys_; }
  [[nodiscard]] BLOCKSIEVE_DEVICE const Format::Rows& values() const { return values_; }
  [[nodiscard]] BLOCKSIEVE_DEVICE KeyAndValue read(int token) const {
    return {keys_.read(token, channel_), values_.read(token, channel_)};
  }

  BLOCKSIEVE_DEVICE void note_block_of(int token) const {
    element_at<int32_t>(job_.block_of_key, at_.batch, at_.head)[token] = at_.row;
  }

  BLOCKSIEVE_DEVICE void write(const Tensor& to, int row, const Piece& piece) const {
    typename Format::Rows(to, at_.batch, at_.head).write(row, channel_, piece);
  }

  BLOCKSIEVE_DEVICE void write_pooled(const KeyAndValue& pooled) const {
    write(job_.pooled_keys, at_.row, pooled.key);
    write(job_.pooled_values, at_.row, pooled.value);
  }

 private:
  const Pooling& job_;
  RowIndex at_;
  int channel_;
  Format::Rows keys_;
  Format::Rows values_;
};

// Copies and pools the next few slots of each team. `own_token` is that of the slot `first` + lane.
template <typename Format, int kWidth>
BLOCKSIEVE_DEVICE void pool_slots(const Pooling& job, const Head<Format>& head, int first, int done, int own_token,
                                  Pool<typename Format::Element>& pool) {
  constexpr int kLanes = Teams(kWidth).lanes;
  const auto lane_of = [&](int i) { return done + i * (kWarp / kLanes) + lane_index() / kLanes; };
  int tokens[Teams::kAhead];
  KeyAndValue pieces[Teams::kAhead];
#pragma unroll
  for (int i = 0; i < Teams::kAhead; ++i) tokens[i] = __shfl_sync(kAllLanes, own_token, lane_of(i));
#pragma unroll
  for (int i = 0; i < Teams::kAhead; ++i) pieces[i] = tokens[i] != kNoToken ? head.read(tokens[i]) : KeyAndValue{};
#pragma unroll
  for (int i = 0; i < Teams::kAhead; ++i) {
    head.write(job.keys.slots, first + lane_of(i), pieces[i].key);
    head.write(job.values.slots, first + lane_of(i), pieces[i].value);
  }
  float wide[Teams::kAhead][Piece::kChannels];
  float weights[Teams::kAhead];
#pragma unroll
  for (int i = 0; i < Teams::kAhead; ++i) pieces[i].key.template widen_to<typename Format::Element>(wide[i]);
  pool.add_keys(wide, [&](int i) { return tokens[i] != kNoToken; }, weights);
#pragma unroll
  for (int i = 0; i < Teams::kAhead; ++i) pieces[i].value.template widen_to<typename Format::Element>(wide[i]);
  pool.add_values(wide, weights);
}

template <typename Format, int kWidth>
BLOCKSIEVE_DEVICE void pool_blocks(const Pooling& job) {
  constexpr Teams kTeams(kWidth);
  for_each_warp(row_count(job.spreads), [&](int64_t flat) {
    const RowIndex at = RowIndex::of(flat, job.spreads.shape[1], job.pooled_per_head());
    const Head<Format> head(job, at, kTeams.channel());
    Pool<typename Format::Element> pool(job, kTeams, at);
#pragma unroll 1
    for (int first = at.row * kChunk; at.row < job.blocks && first < (at.row + 1) * kChunk; first += kWarp) {
      const int token = job.keys.token_in(at.batch, at.head, first + lane_index());
      if (token != kNoToken) head.note_block_of(token);
#pragma unroll 1
      for (int done = 0; done < kWarp; done += Teams::kAhead * kWarp / kTeams.lanes)
        pool_slots<Format, kWidth>(job, head, first, done, token, pool);
    }
    const KeyAndValue pooled = pool.finish(job, at);
    if (lane_index() < kTeams.lanes) head.write_pooled(pooled);
  });
}

// Tokens past a length keep their places, so the visible ones fill the first slots.
BLOCKSIEVE_DEVICE int visible_keys(const Pooling& job, int64_t batch) {
  const int64_t tokens = job.keys.tokens.shape[2];
  return static_cast<int>(is_given(job.keys.key_lengths)
                              ? std::min(std::max<int64_t>(integer_at(job.keys.key_lengths, batch), 0), tokens)
                              : tokens);
}

template <typename Format, int kWidth>
BLOCKSIEVE_DEVICE void pool_and_quantize(const Pooling& job) {
  using Packer = Packer<typename Format::Element, kWidth>;
  __shared__ typename Packer::Room rooms[kCoveringThreads / kWarp];
  __shared__ int tokens[kCoveringThreads / kWarp][kChunk];
  constexpr Teams teams(kWidth);
  for_each_warp(row_count(job.spreads), [&](int64_t flat) {
    const RowIndex at = RowIndex::of(flat, job.spreads.shape[1], job.pooled_per_head());
    const Head<Format> head(job, at, teams.channel());
    Pool<typename Format::Element> pool(job, teams, at);
    if (at.row < job.blocks) {
      const int64_t plane = flat / job.pooled_per_head();
      const int first = at.row * kChunk;
      const int count = visible_keys(job, at.batch) - first;
      // A caller's order may be wrong, and any token will do then.
      const auto token_of = [&](int key) { return std::max(job.keys.token_in(at.batch, at.head, first + key), 0); };
      int* const own_tokens = tokens[warp_index()];
      for (const int key : {lane_index(), kWarp + lane_index()}) {
        own_tokens[key] = token_of(key);
        if (key < count) head.note_block_of(own_tokens[key]);
      }
      __syncwarp();
      float weights[std::extent_v<typename Packer::Tokens>];
      Packer(job.quantized, plane, rooms[warp_index()])
          .write(
              plane * (job.blocks + job.pooled_chunks) + at.row, count, head.keys(), head.values(),
              [&](int key) { return own_tokens[key]; },
              [&](int first_key, const Packer::Tokens& keys) {
                pool.add_keys(keys, [&](int i) { return first_key + Packer::key_of(i) < count; }, weights);
              },
              [&](const Packer::Tokens& values) { pool.add_values(values, weights); });
    }
    const KeyAndValue pooled = pool.finish(job, at);
    if (lane_index() < teams.lanes) head.write_pooled(pooled);
  });
}

template <typename Format, int kWidth>
BLOCKSIEVE_DEVICE void quantize_pooled(const Pooling& job) {
  using Packer = Packer<typename Format::Element, kWidth>;
  __shared__ typename Packer::Room rooms[kCoveringThreads / kWarp];
  wait_for_earlier_kernels();
  for_each_warp(job.spreads.shape[0] * job.spreads.shape[1] * job.pooled_chunks, [&](int64_t flat) {
    const RowIndex at = RowIndex::of(flat, job.spreads.shape[1], job.pooled_chunks);
    const typename Format::Rows keys(job.pooled_keys, at.batch, at.head);
    const typename Format::Rows values(job.pooled_values, at.batch, at.head);
    const int64_t plane = flat / job.pooled_chunks;
    const int first = at.row * kChunk;
    // A pooled key is often far smaller than its neighbour, and is too rough to be worth an uneven chunk for that.
    Packer(job.quantized, plane, rooms[warp_index()], kMostRatio * kMostRatio)
        .write(plane * (job.blocks + job.pooled_chunks) + job.blocks + at.row,
               visible_keys(job, at.batch) / kChunk - first, keys, values, [first](int key) { return first + key; });
  });
}

}  // namespace

#define VIDEO_POOL(name, dtype, is_vector, width)                                                               \
  extern "C" __global__ void __launch_bounds__(kCoveringThreads, 4) name(const __grid_constant__ Pooling job) { \
    pool_blocks<Format<dtype, is_vector>, width>(job);                                                          \
  }
BLOCKSIEVE_DEFINE_KERNELS(kPool, BLOCKSIEVE_VIDEO_POOL, VIDEO_POOL);

#define VIDEO_POOL_8BIT(name, dtype, is_vector, width)                                                          \
  extern "C" __global__ void __launch_bounds__(kCoveringThreads, 3) name(const __grid_constant__ Pooling job) { \
    pool_and_quantize<Format<dtype, is_vector>, width>(job);                                                    \
  }
BLOCKSIEVE_DEFINE_KERNELS(kPool8Bit, BLOCKSIEVE_VIDEO_POOL_8BIT, VIDEO_POOL_8BIT);

#define VIDEO_QUANTIZE_POOLED(name, dtype, is_vector, width)                                                 \
  extern "C" __global__ void __launch_bounds__(kCoveringThreads) name(const __grid_constant__ Pooling job) { \
    quantize_pooled<Format<dtype, is_vector>, width>(job);                                                   \
  }
BLOCKSIEVE_DEFINE_KERNELS(kQuantizePooled, BLOCKSIEVE_VIDEO_QUANTIZE_POOLED, VIDEO_QUANTIZE_POOLED);

}  // namespace blocksieve::gpu
