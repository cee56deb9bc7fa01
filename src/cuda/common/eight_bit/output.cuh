// Adds up the stages' products of ByteWeights and values, in float.
//
// Both are unsigned, so the bits of a product are a subnormal float, and one instruction scales and adds it. What
// kValueZero has added is taken off at the end.
#pragma once

#include "cuda/common/eight_bit/weights.cuh"

namespace blocksieve::gpu {

// Of a warp's 16 rows.
template <int kWidth>
class ByteOutput {
 public:
  BLOCKSIEVE_DEVICE ByteOutput() { out_.clear(); }

  // Takes in a stage's weights. Its products follow, by `add`.
  template <typename Weights>
  BLOCKSIEVE_DEVICE void update(const Weights& weights) {
    if (any_lane(fmaxf(weights.top[0] - reference_[0], weights.top[1] - reference_[1]) > kHeadroom)) [[unlikely]] {
      raise_reference(weights.top);
    }
    float pooled[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float share = fast_exp2(weights.top[side] - reference_[side]);
      factor_[side] = share * (weights.reach[side] * kGain);
      byte_sum_[side] = fmaf(__uint_as_float(weights.byte_sum[side]), factor_[side], byte_sum_[side]);
      sum_[side] = fmaf(weights.sum[side], share, sum_[side]);
      pooled[side] = weights.pooled_sum[side] * share;
    }
    if (weights.has_pooled) [[unlikely]] {
      const bool is_odd = lane_index() % 2 != 0;
      pooled_sum_ += (is_odd ? pooled[1] : pooled[0]) + __shfl_xor_sync(kAllLanes, is_odd ? pooled[0] : pooled[1], 1);
    }
  }

  template <int kColumns>
  BLOCKSIEVE_DEVICE void add(const IntegerAccumulator<kColumns>& part, int first_column = 0) {
#pragma unroll
    for (int i = 0; i < IntegerAccumulator<kColumns>::kSize; ++i) {
      float& sum = out_.at[first_column / 2 + i];
      sum = fmaf(__int_as_float(part.at[i]), factor_[Sums::side(i)], sum);
    }
  }

  // out = O / l, in the units of V. `mean_score` is as in QueryRows.
  template <typename Element>
  BLOCKSIEVE_DEVICE RowTotals finish(const float (&mean_score)[2], const ChannelFacts& channels,
                                     Operand<Element, kWidth>& rows) const {
    constexpr float kStep = 0x1p99F / kLargestInt8;  // undoes kGain, and reading integers as subnormal floats
    RowTotals totals{.sum = {}, .exact_sum = {}, .offset = {}, .in_range = true, .pooled_sum = {}};
    float zero[2];
    float inverse[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float sum = totals.sum[side] = sum_over(kQuad, sum_[side]);
      totals.exact_sum[side] = sum * (1 / kTopWeight);
      totals.offset[side] = reference_[side] + mean_score[side];
      totals.pooled_sum[side] = sum_over(kQuad, lane_index() % 2 == side ? pooled_sum_ : 0);
      inverse[side] = sum == 0 ? 0 : __fdividef(kStep, sum);
      zero[side] = sum_over(kQuad, byte_sum_[side]) * kValueZero * inverse[side];
    }
    const auto value = [&](int i, float unit) {
      return fmaf(out_.at[i], inverse[Sums::side(i)], -zero[Sums::side(i)]) * unit;
    };
#pragma unroll
    for (int i = 0; i < Sums::kSize; i += 2) {
      const float2 units = __ldg(reinterpret_cast<const float2*>(channels.value_units + Sums::column(0) + i / 4 * 8));
      // Rounding may take a mean of values a little past the largest.
      rows.at[i / 2] = narrow_to_finite<Element>(value(i, units.x), value(i + 1, units.y));
    }
    return totals;
  }

 private:
  using Sums = Accumulator<kWidth>;

  // With these, and a value's reach between 2^-24 and 2^60, no factor overflows and no sum that matters is subnormal.
  static constexpr float kHeadroom = 16;  // in octaves
  static constexpr float kGain = 0x1p50F;

  BLOCKSIEVE_DEVICE void raise_reference(const float (&top)[2]) {
    float shrink[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float raised = fmaxf(reference_[side], top[side]);
      shrink[side] = fast_exp2(reference_[side] - raised);
      reference_[side] = raised;
      byte_sum_[side] *= shrink[side];
      sum_[side] *= shrink[side];
    }
    pooled_sum_ *= lane_index() % 2 != 0 ? shrink[1] : shrink[0];
    out_.scale_rows(shrink);
  }

  Sums out_;
  float reference_[2] = {-FLT_MAX, -FLT_MAX};  // a score, which the sums are relative to
  float factor_[2];                            // of the current stage's products
  // Over the lane's keys.
  float byte_sum_[2] = {};
  float sum_[2] = {};
  float pooled_sum_ = 0;  // to spare a register, of one row, and over the keys of two lanes
};

}  // namespace blocksieve::gpu
