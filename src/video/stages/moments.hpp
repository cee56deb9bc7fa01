// The tail's terms of second order, which treat a skipped block as a Gaussian and not as a point.
//
// With o = scale * query - probe, and deviations dk and dv from a block's pooled key and value under its weights,
//
//   the block's true weight = the pooled key's * E exp(o . dk)        ~ the pooled key's * exp(Var(o . dk) / 2)
//   its true value          = the pooled one + E dv exp(o . dk) / ... ~ the pooled one + o E[dk dv]
//
// Both are taken as means, so that they cost the attention kernels nothing:
//
// - The variance is a mean over a sample of the queries, and adds to the block's bias. Pooling finds it channel by
//   channel: that is the block's spread. One gain for each head then makes up for the correlations between channels.
// - The covariance is a mean over a head's blocks: the slope. It is added at the end, times the query's share of tail.
//
// An expansion fails on a sharp head, so each term is bounded by what is true of any block. The variance's term levels
// off at what one key can have over the mean of 64. A block of wide spread counts less in the slope, and a value moves
// by less than its reach, the typical distance between a value and its pooled one.
#pragma once

#include <cfloat>
#include <cmath>
#include <numbers>

#include "core/chunks.hpp"
#include "core/slope.hpp"
#include "video/stages/gathering.hpp"
#include "video/stages/ordering.hpp"

namespace blocksieve {

// Every fourth key of a block is sampled. On the small video model every eighth would do, and on V-JEPA 2 nearly.
inline constexpr int kSampledKeys = 16;
// A video with twice as many blocks has only every second one sampled, and so on.
inline constexpr int kEnoughBlocks = 512;
// The sampled keys of so many blocks make a step. Even and odd steps give two estimates of the covariance.
inline constexpr int kStepBlocks = kChunk / kSampledKeys;

inline constexpr float kSlightSpread = 0.1F;
inline constexpr float kWideSpread = 4;

// Over the sampled keys of a head, or of a part of it.
struct MomentSums {
  float weights;
  float value_squares;
  // Both are divided by about the block's spread, so that no block outweighs the others.
  float score_squares;
  float spreads;

  // `score` is dk times the offset of one sampled query. Gives the key's factor in the covariance.
  BLOCKSIEVE_HOST_DEVICE float add(float probe_score, float entropy, float spread, float score, float value_square) {
    const float weight = expf(fminf(probe_score - entropy, 0)) * (static_cast<float>(kChunk) / kSampledKeys);
    weights += weight;
    value_squares += weight * value_square;
    const float unit = 1 / (spread + kSlightSpread);
    score_squares += weight * score * score * unit;
    spreads += spread * unit / kSampledKeys;
    return weight * (1 / sqrtf(1 + spread / kWideSpread));
  }

  BLOCKSIEVE_HOST_DEVICE void add(const MomentSums& other) {
    weights += other.weights;
    value_squares += other.value_squares;
    score_squares += other.score_squares;
    spreads += other.spreads;
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float gain() const {
    return fminf(fmaxf((score_squares + 1) / (spreads + 1), 0.25F), 4);
  }

  // 0 if it is not finite.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float reach() const {
    const float distance = sqrtf(value_squares / weights);
    return distance < FLT_MAX ? distance : 0;
  }
};

// How much of the sum of two estimates is not the sample's noise, from the sums of their products and of its squares.
BLOCKSIEVE_HOST_DEVICE float credence(float products, float squares) {
  return fminf(fmaxf(4 * products / squares, 0), 1);
}

// As the slope stores it: finite in every dtype.
BLOCKSIEVE_HOST_DEVICE float as_slope(float value) {
  return fabsf(value) <= FLT_MAX ? fminf(fmaxf(value, -kLargestFloat16), kLargestFloat16) : 0;
}

// In base 2.
BLOCKSIEVE_HOST_DEVICE float pooled_bias(float entropy, float variance) {
  return (entropy + variance) * std::numbers::log2e_v<float>;
}

class SampledBlocks {
 public:
  BLOCKSIEVE_HOST_DEVICE explicit SampledBlocks(const Interval& rivals)
      : first_(rivals.begin), gap_(std::max(rivals.size() / kEnoughBlocks, 1)), count_(ceil_div(rivals.size(), gap_)) {}

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int count() const { return count_; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int operator[](int index) const { return first_ + index * gap_; }

 private:
  int first_;
  int gap_;
  int count_;
};

struct Moments : VideoHeads {
  Regrouping keys;
  Regrouping values;
  // [batch, kv_heads, ...], as in Ordering and Pooling.
  Tensor probe;
  Tensor offsets;
  Tensor pooled_keys;
  Tensor pooled_values;
  Tensor entropies;
  Tensor spreads;

  // Results: these two as in blocksieve_video_args,
  Tensor variances;
  Slope slope;
  // and float32 for each pooled key: its entropy and its variance, in base 2.
  Tensor biases;

  // `key` counts the sampled keys of a block.
  static BLOCKSIEVE_HOST_DEVICE int sampled_slot(int block, int key) {
    return block * kChunk + key * (kChunk / kSampledKeys);
  }
  // `index` is the block's among the sampled ones.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE const float* offset_for(const RowIndex& block, int index, int key) const {
    return element_at<float>(offsets, block.batch, block.head, (index * kSampledKeys + key) % kSamples);
  }

  BLOCKSIEVE_HOST_DEVICE void write_bias(const RowIndex& block, float gain) const {
    const auto of_block = [&](const Tensor& list) -> float& {
      return *element_at<float>(list, block.batch, block.head, block.row);
    };
    const float variance = 1 / (1 / fmaxf(gain * of_block(spreads) / 2, 0) + 1 / logf(kChunk));
    if (block.row < key_blocks()) of_block(variances) = variance;
    of_block(biases) = pooled_bias(of_block(entropies), variance);
  }
};

// The last stage, unless the attention kernel does it: adds the term of core/slope.hpp.
struct Tilting {
  Tensor q;
  Tensor out;
  ChunkRules chunks;  // with the order and the shares
  Tensor probe;
  Slope slope;
  float scale;

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int dim() const { return static_cast<int>(q.shape[3]); }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int places() const { return static_cast<int>(q.shape[2]); }
  [[nodiscard]] int64_t all_kv_heads() const { return probe.shape[0] * probe.shape[1]; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int64_t kv_head(int64_t head) const {
    return head / (q.shape[1] / probe.shape[1]);
  }

  // That of a place's change, if u is long.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float length(const RowIndex& place) const {
    return *element_at<float>(chunks.shares, place.batch, place.head, place.row) *
           *element_at<float>(slope.reach, place.batch, kv_head(place.head));
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float largest() const {
    return q.dtype == BLOCKSIEVE_FLOAT16 ? kLargestFloat16 : kLargestBfloat16;
  }
};

}  // namespace blocksieve
