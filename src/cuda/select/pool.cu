// Gathers and pools a video's keys and values by select/pooling.hpp, in one pass. A warp takes a block.
#include <cfloat>

#include "cuda/common/launch.cuh"
#include "cuda/select/regroup.hpp"
#include "cuda/select/teams.cuh"

namespace blocksieve::gpu {
namespace {

constexpr int kChannels = Piece::kChannels;

struct KeyAndValue {
  Piece key;
  Piece value;
};

// A lane's channels of an online softmax over its team's tokens.
template <typename Element>
class Pool {
 public:
  BLOCKSIEVE_DEVICE Pool(const Pooling& job, const Teams& teams, const RowIndex& at) : teams_(teams) {
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      const int channel = teams.channel() + i;
      probe_[i] = channel < job.keys.dim() ? element_at<float>(job.probe, at.batch, at.head)[channel] : 0;
    }
  }

  // An empty slot's pieces are zeros.
  BLOCKSIEVE_DEVICE void add(const KeyAndValue& pieces, bool exists) {
    float key[kChannels];
    float value[kChannels];
    pieces.key.widen_to<Element>(key);
    pieces.value.widen_to<Element>(value);
    const float score = teams_.dot(probe_, key);
    const float square = teams_.dot(key, key);
    if (!exists) return;
    rebase(fmaxf(best_, score));
    const float weight = __expf(score - best_) * Pooling::kTermFactor;
    totals_[kWeights] += weight;
    totals_[kShortfalls] = fmaf(weight, best_ - score, totals_[kShortfalls]);
    totals_[kSquares] = fmaf(weight, square, totals_[kSquares]);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      key_[i] = fmaf(weight, key[i], key_[i]);
      value_[i] = fmaf(weight, value[i], value_[i]);
    }
  }

  // Joins the teams, and writes the block's bias and prior. A block with no token gives zeros.
  BLOCKSIEVE_DEVICE KeyAndValue finish(const Pooling& job, const RowIndex& at) {
    rebase(max_over(kWarp, best_));
    teams_.add(totals_);
    teams_.add(key_);
    teams_.add(value_);
    const float total = fmaxf(totals_[kWeights], Pooling::kTermFactor);
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      key_[i] /= total;
      value_[i] /= total;
    }
    const float entropy = totals_[kShortfalls] / total + logf(total / Pooling::kTermFactor);
    const float spread = totals_[kSquares] / total - teams_.dot(key_, key_);
    if (lane_index() == 0) job.write_weights(at, entropy, spread);
    return {Piece::of<Element>(key_), Piece::of<Element>(value_)};
  }

 private:
  // Sums over the tokens of: a weight, that times how far the score is below the best, and that times |key|^2.
  enum Total : uint8_t { kWeights, kShortfalls, kSquares };

  // Makes the weights relative to a score that is at least the best so far.
  BLOCKSIEVE_DEVICE void rebase(float best) {
    const float rise = fminf(best - best_, FLT_MAX);
    const float factor = __expf(-rise);
    best_ = best;
    totals_[kWeights] *= factor;
    totals_[kShortfalls] = fmaf(totals_[kWeights], rise, totals_[kShortfalls] * factor);
    totals_[kSquares] *= factor;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      key_[i] *= factor;
      value_[i] *= factor;
    }
  }

  const Teams& teams_;
  float probe_[kChannels];
  float best_ = -FLT_MAX;
  float totals_[3] = {};
  float key_[kChannels] = {};
  float value_[kChannels] = {};
};

template <typename Format>
__global__ void pool_blocks(const __grid_constant__ Pooling job, const __grid_constant__ Teams teams) {
  for_each_warp(row_count(job.biases), [&](int64_t flat) {
    const RowIndex at = RowIndex::of(flat, job.biases.shape[1], job.pooled_per_head());
    const typename Format::Rows keys(job.keys.tokens, at.batch, at.head);
    const typename Format::Rows values(job.values.tokens, at.batch, at.head);
    const typename Format::Rows key_slots(job.keys.slots, at.batch, at.head);
    const typename Format::Rows value_slots(job.values.slots, at.batch, at.head);
    const auto write = [&](int slot, const KeyAndValue& pieces) {
      key_slots.write(slot, teams.channel(), pieces.key);
      value_slots.write(slot, teams.channel(), pieces.value);
    };

    Pool<typename Format::Element> pool(job, teams, at);
    for (int done = 0; at.row < job.blocks && done < kChunk; done += kWarp) {
      teams.visit(
          job.keys, at, at.row * kChunk + done, kWarp,
          [&](int /*slot*/, int token) {
            return KeyAndValue{keys.read(token, teams.channel()), values.read(token, teams.channel())};
          },
          [&](int slot, int token, const KeyAndValue& pieces) {
            write(slot, pieces);
            if (token != kNoToken && teams.channel() == 0)
              element_at<int32_t>(job.block_of_key, at.batch, at.head)[token] = at.row;
            pool.add(pieces, token != kNoToken);
          });
    }
    const KeyAndValue pooled = pool.finish(job, at);
    if (lane_index() < teams.lanes) write(job.first_pooled() + at.row, pooled);
  });
}

}  // namespace

void pool(const Pooling& pooling, const Context& context) {
  const DeviceScope scope(pooling.probe.device);
  const auto kernel =
      with_format({pooling.keys.tokens, pooling.values.tokens, pooling.keys.slots, pooling.values.slots},
                  []<typename Format>(Format /*unused*/) { return pool_blocks<Format>; });
  launch(kernel, Grid::covering(row_count(pooling.biases) * kWarp), context, pooling, Teams(pooling.keys));
}

}  // namespace blocksieve::gpu
