// Two ways to take a softmax over keys that come a stage at a time: a fast one that may fail, and one that cannot.
//
// The values are followed by kSumColumns of ones, so `out` ends with the sum of the weights. That spares the additions,
// and makes the output a true mean of the values: its divisor has the same rounded weights, and is summed the same way.
//
// Half of those columns may hold ones for pooled keys alone, and so give their share at no cost. Where they cannot, the
// sum that serves lse is taken over the pooled chunks instead.
//
// `scale` is positive, and includes log2(e). A hidden key has the score -inf.
#pragma once

#include <cfloat>
#include <cmath>
#include <numbers>

#include "core/tensor.hpp"
#include "cuda/common/fast_math.cuh"
#include "cuda/common/tokens/route.hpp"
#include "cuda/warp/fragment.cuh"

namespace blocksieve::gpu {

inline constexpr int kSumColumns = 8;
inline constexpr int kFirstPooledColumn = 4;

// Of the lane's own sum column.
template <int kColumns>
BLOCKSIEVE_DEVICE float own_sum(const Accumulator<kColumns>& out, int side) {
  return out.at[out.kSize - 4 + 2 * side];
}

// By all lanes. `column` is among the sum columns.
template <int kColumns>
BLOCKSIEVE_DEVICE float sum_of_weights(const Accumulator<kColumns>& out, int side, int column = 0) {
  return __shfl_sync(kAllLanes, own_sum(out, side), column / 2, kQuad);
}

// The lane's word of the sum columns, as the right operand of mma.sync.
BLOCKSIEVE_DEVICE uint32_t sum_columns_word(uint32_t ones, int lane, bool is_pooled) {
  return is_pooled || lane / kQuad < kFirstPooledColumn ? ones : 0;
}

// Which of a stage's chunks go into the exact sum.
enum class Counted : uint8_t { kNone, kFirst, kLast, kAll };

template <int kKeys>
BLOCKSIEVE_DEVICE void add_counted(float (&sum)[2], const Accumulator<kKeys>& weights, Counted counted) {
  weights.template add_rows_to<std::max(kKeys - kChunk, 0)>(sum, counted != Counted::kLast, counted != Counted::kFirst);
}

template <int kKeys>
BLOCKSIEVE_DEVICE void raise_to_row_maxima(float (&top)[2], const Accumulator<kKeys>& scores) {
#pragma unroll
  for (int i = 0; i < scores.kSize; ++i) top[scores.side(i)] = fmaxf(top[scores.side(i)], scores.at[i]);
#pragma unroll
  for (float& value : top) value = max_over(kQuad, value);
}

struct RowTotals {
  float sum[2];         // of the weights that the values got; 0 if the row saw no key
  float exact_sum[2];   // of the weights before rounding, if lse is wanted
  float offset[2];      // a weight is exp2(scale * score - offset)
  bool in_range;        // false: the rows must be done again with OnlineSoftmax
  float pooled_sum[2];  // the part of `sum` that pooled keys got

  template <int kColumns>
  BLOCKSIEVE_DEVICE void read_pooled_sums(const Accumulator<kColumns>& out) {
#pragma unroll
    for (int side = 0; side < 2; ++side) pooled_sum[side] = sum_of_weights(out, side, kFirstPooledColumn);
  }

  template <int kColumns, typename Element, int kDim>
  BLOCKSIEVE_DEVICE void normalise(Accumulator<kColumns>& out, Operand<Element, kDim>& rows) const {
    out.scale_rows({sum[0] == 0 ? 0 : __fdividef(1, sum[0]), sum[1] == 0 ? 0 : __fdividef(1, sum[1])});
    rows.round_from(out);
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE float pooled_share(int side) const {
    return __saturatef(__fdividef(pooled_sum[side], sum[side]));
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE float log_sum(int side) const {
    return sum[side] == 0 ? -INFINITY : (offset[side] + log2f(exact_sum[side])) * std::numbers::ln2_v<float>;
  }

  // For lse, where the exact sum is over the pooled keys alone. That is good enough for a video's backward pass.
  BLOCKSIEVE_DEVICE void take_rounded_sums() {
#pragma unroll
    for (int side = 0; side < 2; ++side) exact_sum[side] = sum[side];
  }

  // For weights that the values got only some of.
  BLOCKSIEVE_DEVICE void divide_for_dropout(float kept_factor) {
#pragma unroll
    for (int side = 0; side < 2; ++side) sum[side] = exact_sum[side] / kept_factor;
  }

  // Of the warp's 16 rows, which are the first of `queries`. Either tensor may be absent.
  BLOCKSIEVE_DEVICE void store(const Tensor& lse, const Tensor& pooled_shares, const Run& queries) const {
    if (!is_given(lse) && !is_given(pooled_shares)) return;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (lane_index() % kQuad != 0 || row_in_warp(side) >= queries.count) continue;
      const auto of_row = [&](const Tensor& tensor) -> float& {
        return *element_at<float>(tensor, queries.slab, queries.head, queries.start + row_in_warp(side));
      };
      if (is_given(lse)) of_row(lse) = log_sum(side);
      if (is_given(pooled_shares)) of_row(pooled_shares) = pooled_share(side);
    }
  }
};

// The first stage's maximum serves the whole row, which saves a tenth of the time on an H100.
//
// The reference is one of the row's own scores, so the sum is about 1 or more and nothing that matters underflows.
// What can go wrong shows at the end: in the sum, or in an output that is not finite.
//
// `start` on the first stage, and `update` on the others, turn scores into weights in place. `round_weights` rounds
// them.
template <typename Element>
class FixedMaxSoftmax {
 public:
  BLOCKSIEVE_DEVICE explicit FixedMaxSoftmax(float scale) : scale_(scale) {}

  template <int kKeys>
  BLOCKSIEVE_DEVICE void start(Accumulator<kKeys>& scores) {
    float top[2] = {-INFINITY, -INFINITY};
    raise_to_row_maxima(top, scores);
#pragma unroll
    for (int side = 0; side < 2; ++side) offset_[side] = top[side] == -INFINITY ? kNoKey : top[side] * scale_;
    update(scores);
  }

  template <int kKeys>
  BLOCKSIEVE_DEVICE void update(Accumulator<kKeys>& scores) {
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      scores.at[i] = fast_exp2(fmaf(scores.at[i], scale_, -offset_[scores.side(i)]));
    }
  }

  template <int kKeys, int kColumns>
  BLOCKSIEVE_DEVICE void round_weights(Accumulator<kKeys>& scores, Operand<Element, kKeys>& weights,
                                       Accumulator<kColumns>& out, Counted counted) {
    weights.round_from(scores);
    if (kIsHalf<Element> && any_lane(weights.largest_bits() == kHalfInfinity)) [[unlikely]] {
      float top[2] = {0, 0};
      raise_to_row_maxima(top, scores);
      const float factor[2] = {raise_offset(0, top[0]), raise_offset(1, top[1])};
      scores.scale_rows(factor);
      out.scale_rows(factor);
      weights.round_from(scores);
    }
    if (counted != Counted::kNone) add_counted(exact_sum_, scores, counted);
  }

  // In place of `counted`, before any weight is dropped.
  template <int kKeys>
  BLOCKSIEVE_DEVICE void count(const Accumulator<kKeys>& weights) {
    weights.add_rows_to(exact_sum_);
  }

  // In place of `counted`, for two chunks. It has no branch, and so runs between the exponentials.
  BLOCKSIEVE_DEVICE void count(const Accumulator<2 * kChunk>& weights, bool has_first, bool has_last) {
    float parts[2][2] = {};
#pragma unroll
    for (int i = 0; i < Accumulator<2 * kChunk>::kSize; ++i)
      parts[i / (kChunk / 2)][Accumulator<2 * kChunk>::side(i)] += weights.at[i];
#pragma unroll
    for (int side = 0; side < 2; ++side)
      exact_sum_[side] += (has_first ? parts[0][side] : 0) + (has_last ? parts[1][side] : 0);
  }

  // Of the two rows, as in RowTotals. They need not wait for the last product.
  [[nodiscard]] BLOCKSIEVE_DEVICE float2 pooled_sums() const {
    return {sum_over(kQuad, exact_sum_[0]), sum_over(kQuad, exact_sum_[1])};
  }

  // Sums from before are in the units of the weights once they are multiplied by exp2(their reference - this).
  [[nodiscard]] BLOCKSIEVE_DEVICE float2 reference() const { return {offset_[0], offset_[1]}; }

  // With kDrops the exact sum takes the place of the columns of ones, which would miss the dropped weights.
  template <bool kDrops = false, int kColumns>
  [[nodiscard]] BLOCKSIEVE_DEVICE RowTotals finish(const Accumulator<kColumns>& out) const {
    RowTotals totals{
        .sum = {}, .exact_sum = {}, .offset = {offset_[0], offset_[1]}, .in_range = true, .pooled_sum = {}};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      totals.pooled_sum[side] = totals.exact_sum[side] = sum_over(kQuad, exact_sum_[side]);
      const float sum = totals.sum[side] = kDrops ? totals.exact_sum[side] : own_sum(out, side);
      // A small sum means scores so large that rounding the offset moved it far from the reference.
      totals.in_range &= (sum >= 0.25F && sum < 0x1p120F) || (sum == 0 && offset_[side] == kNoKey);
    }
    return totals;
  }

 private:
  // For a row that sees no key in the first stage. A key in a later stage would overflow, and be noticed.
  static constexpr float kNoKey = -FLT_MAX;
  static constexpr uint32_t kHalfInfinity = 0x7C00;

  // Gives the factor that brings a row's largest weight down to 2^4: small weights stay in range, and it can grow.
  BLOCKSIEVE_DEVICE float raise_offset(int side, float largest_weight) {
    const float raised = offset_[side] + fmaxf(__log2f(largest_weight) - 4, 0);
    const float factor = fast_exp2(offset_[side] - raised);
    offset_[side] = raised;
    exact_sum_[side] *= factor;
    return factor;
  }

  float scale_;
  float offset_[2];
  float exact_sum_[2] = {};
};

// The textbook method, which is right for any finite scores.
template <typename Element>
class OnlineSoftmax {
 public:
  // Of the largest weight. In fp16 it keeps small weights in range; in bf16 it lets 2^24 huge values add up in float.
  static constexpr float kTopExponent = kIsHalf<Element> ? 14 : -25;

  // Turns a stage's scores into weights, and gives the factors by which the output so far must shrink to match them.
  template <int kKeys>
  BLOCKSIEVE_DEVICE void update(Accumulator<kKeys>& scores, float scale, float (&factor)[2], Counted counted) {
    const float old_top[2] = {top_[0], top_[1]};
    raise_to_row_maxima(top_, scores);
#pragma unroll
    for (int side = 0; side < 2; ++side) factor[side] = fast_exp2((old_top[side] - top_[side]) * scale);
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      // Subtracting before scaling is exact for the scores that matter, however large they are.
      scores.at[i] = fast_exp2(fmaf(scores.at[i] - top_[scores.side(i)], scale, kTopExponent));
    }
    if (counted != Counted::kNone) {
#pragma unroll
      for (int side = 0; side < 2; ++side) exact_sum_[side] *= factor[side];
      add_counted(exact_sum_, scores, counted);
    }
  }

  // The largest scores so far.
  [[nodiscard]] BLOCKSIEVE_DEVICE float2 reference() const { return {top_[0], top_[1]}; }

  template <int kColumns>
  [[nodiscard]] BLOCKSIEVE_DEVICE RowTotals finish(const Accumulator<kColumns>& out, float scale) const {
    return finish(float2{sum_of_weights(out, 0), sum_of_weights(out, 1)}, scale);
  }

  // From the rows' sums of rounded weights.
  [[nodiscard]] BLOCKSIEVE_DEVICE RowTotals finish(float2 sum, float scale) const {
    const float exact_sum[2] = {sum_over(kQuad, exact_sum_[0]), sum_over(kQuad, exact_sum_[1])};
    return {.sum = {sum.x, sum.y},
            .exact_sum = {exact_sum[0], exact_sum[1]},
            .offset = {fmaf(top_[0], scale, -kTopExponent), fmaf(top_[1], scale, -kTopExponent)},
            .in_range = true,
            .pooled_sum = {exact_sum[0], exact_sum[1]}};
  }

 private:
  float top_[2] = {-FLT_MAX, -FLT_MAX};
  float exact_sum_[2] = {};
};

}  // namespace blocksieve::gpu
