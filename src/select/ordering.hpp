// The rules by which a video's tokens are put in an order that brings like ones together, the same on every device.
//
// Two keys are alike if queries score them alike, and the reverse. So each token first gets a few small integers, its
// features, whose distances approximate the differences of its scores against a sample of the other side:
//
//   1. Y = the scores of kFeatures of the side's own tokens against that sample, both less their means. Samples
//      leave out their strays (strays.hpp).
//   2. Gram-Schmidt makes Y's rows orthonormal. They span most of what any token's scores can be.
//   3. A token's features are its own scores' components along those rows: basis (token - mean), basis = Y sample.
//
// Then the tokens are halved again and again, at the edge of a block, along the direction in which the features of the
// run vary most. Both halves keep their order. Every block is thus full, and no k-means has to converge.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

#include "select/selection.hpp"

namespace blocksieve {

// Tuned on real input: see docs/error.md.
inline constexpr int kSamples = 256;
inline constexpr int kFeatures = 32;
inline constexpr int kPowerSteps = 4;
// A row of Y that Gram-Schmidt leaves shorter than this share of the longest is noise, and becomes zero.
inline constexpr float kLeastNovelty = 1e-3F;

inline constexpr int kLargestFeature = 127;
// Added to a product of features, it gives a rank that is positive and below 2^kRankBits.
inline constexpr int kRankBits = 20;
inline constexpr int kRankOffset = 1 << (kRankBits - 1);
static_assert(kFeatures * kLargestFeature * kLargestFeature < kRankOffset);

// NaN gives a number too, so that any input gets an order.
BLOCKSIEVE_HOST_DEVICE int8_t as_feature(float value) {
  return static_cast<int8_t>(rintf(fminf(fmaxf(value, -kLargestFeature), kLargestFeature)));
}

// What a basis is multiplied by, given the largest feature in the sample. It leaves some room for other tokens.
BLOCKSIEVE_HOST_DEVICE float feature_gain(float peak) { return peak > 1e-30F ? 100 / peak : 0; }

// A step of the power method makes a direction from the sum of the samples' features, each times a weight: its product
// with the direction before, or at first its index. In integers, so that the sum does not depend on its order.
BLOCKSIEVE_HOST_DEVICE int centred_weight(int product, int sum_of_products, int samples) {
  return product * samples - sum_of_products;
}
BLOCKSIEVE_HOST_DEVICE int8_t as_direction(float sum, float largest_sum) {
  return as_feature(sum / fmaxf(largest_sum, 1) * kLargestFeature);
}

// One head of one side.
struct Plane {
  Side side;
  int64_t batch;
  int64_t head;
};

// A run of places, and where it is halved.
struct Split {
  Interval places;
  int middle;

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool exists() const { return places.begin < middle && middle < places.end; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int samples() const { return std::min(places.size(), int{kSamples}); }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int sampled_place(int index) const {
    const auto spaced = static_cast<uint32_t>(index) * std::max(places.size(), int{kSamples}) / kSamples;
    return places.begin + static_cast<int>(spaced);
  }
};

struct Ordering : Pairs {
  Interval grid;
  // The results, as in blocksieve_video_args.
  Tensor q_order;
  Tensor k_order;
  Tensor probe;

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int64_t planes() const { return batch * (heads + kv_heads); }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE Plane plane(int64_t index) const {
    const int64_t head = index % (heads + kv_heads);
    return {head < heads ? Side::kQueries : Side::kKeys, index / (heads + kv_heads),
            head < heads ? head : head - heads};
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE const Tensor& tokens(Side side) const { return side == Side::kQueries ? q : k; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int32_t* order(const Plane& plane) const {
    return element_at<int32_t>(plane.side == Side::kQueries ? q_order : k_order, plane.batch, plane.head);
  }

  // The tokens that change places, and the only ones that are read.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE Interval moving(int64_t sequence) const {
    return grid.within({0, Sequence(visibility, sequence).length});
  }

  // A sampled token of either side, for this plane. There is one in each of kSamples equal parts, at a place that the
  // golden ratio gives: even steps would keep hitting the same column of the grid. Some token must be moving.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE RowIndex sample(const Plane& plane, Side side, const Interval& moving,
                                                       int index) const {
    const int64_t group = heads / kv_heads;
    int64_t head = plane.head;
    if (side != plane.side) head = side == Side::kKeys ? head / group : head * group + index % group;
    const int64_t place = index << 16 | ((index * 40503 + 32768) & 0xFFFF);
    return {plane.batch, head, moving.begin + static_cast<int>(place * moving.size() / (kSamples << 16))};
  }

  // Of halvings, for the side that needs the most.
  [[nodiscard]] int levels() const { return std::bit_width(static_cast<uint32_t>(grid.outer_chunks().size() - 1)); }

  // Level n has 2^n splits, of which some may not exist.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE Split split(const Plane& plane, int level, int index) const {
    const int block = plane.side == Side::kQueries ? kVideoQueries : kChunk;
    const Interval all = moving(plane.batch);
    Interval blocks{all.begin / block, ceil_div(all.end, block)};
    for (int bit = level - 1; bit >= 0; --bit) {
      const int middle = blocks.begin + blocks.size() / 2;
      blocks = (index >> bit & 1) != 0 ? Interval{middle, blocks.end} : Interval{blocks.begin, middle};
    }
    return {all.within({blocks.begin * block, blocks.end * block}), (blocks.begin + blocks.size() / 2) * block};
  }
};

BLOCKSIEVE_HOST_DEVICE Side other_side(Side side) { return side == Side::kQueries ? Side::kKeys : Side::kQueries; }

}  // namespace blocksieve
