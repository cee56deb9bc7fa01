// A warp makes its 16 queries into int8, to match Quantized keys.
#pragma once

#include "cuda/common/attention.hpp"
#include "cuda/common/eight_bit/bytes.cuh"

namespace blocksieve::gpu {

// By all lanes. No score of the lane's two queries in an even group is larger in magnitude. Those that are not finite
// stay out.
template <int kWidth>
BLOCKSIEVE_DEVICE float bound_of_scores(const Bytes<kWidth>& queries, const float (&steps)[2],
                                        const ChannelFacts& head) {
  int squares[2] = {};
#pragma unroll
  for (int i = 0; i < queries.kSize; ++i) squares[i % 2] = add_squares(squares[i % 2], queries.at[i]);
  const auto length = [&](int side) {
    return steps[side] * fast_root(static_cast<float>(sum_over(kQuad, squares[side])));
  };
  return fmaxf(fmaxf(length(0), length(1)), 0) * __ldg(&head.longest_key);
}

// `read(side, channel)` gives a Piece of one of the lane's two rows; zeros past the head size.
template <typename Element, int kWidth, typename Read>
class QueryRows {
 public:
  BLOCKSIEVE_DEVICE QueryRows(const Read& read, const Scale& scale, const ChannelFacts& channels, int lane)
      : read_(read), scale_(scale), channels_(channels), lane_(lane) {}

  // A step, times a key's reach and a product of int8, is the scaled score in base 2. It is never negative, and NaN if
  // the query is not finite.
  BLOCKSIEVE_DEVICE void quantize(Bytes<kWidth>& queries, float (&steps)[2]) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float values[kValues];
      times(side, channels_.query_gains, values);
      rotate(values);
      // fminf makes NaN infinite, which a maximum keeps.
      const float reach = fmaxf(max_over(kQuad, fminf(largest_magnitude(values), INFINITY)), kLeastReach);
      const float step = reach * (1 / (kLargestInt8 * kLargestInt8)) * scale_.magnitude;
      steps[side] = reach <= kLargestReach ? fminf(step, FLT_MAX) : NAN;
      const float gain = kLargestInt8 * fast_inverse(reach) * scale_.sign;
#pragma unroll
      for (int i = 0; i < kValues; i += 4) queries.at[i / 2 + side] = to_int8(&values[i], gain);
    }
  }

  // What the mean key would add to each such score of a row.
  [[nodiscard]] BLOCKSIEVE_DEVICE float mean_score(int side) const {
    float terms[kValues];
    times(side, channels_.key_means, terms);
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kValues; ++i) sum += terms[i];
    return sum_over(kQuad, sum) * scale_.sign * scale_.magnitude;
  }

 private:
  static constexpr int kValues = kWidth / kQuad;

  // The lane's quarter of a row, times a factor for each channel.
  BLOCKSIEVE_DEVICE void times(int side, const float* factors, float (&values)[kValues]) const {
#pragma unroll
    for (int first = 0; first < kValues; first += Piece::kChannels) {
      const int channel = first * kQuad + lane_ % kQuad * Piece::kChannels;
      const Channels own = facts_from(factors, channel);
      float piece[Piece::kChannels];
      read_(side, channel).template widen_to<Element>(piece);
#pragma unroll
      for (int i = 0; i < Piece::kChannels; ++i) values[first + i] = piece[i] * own.at[i];
    }
  }

  Read read_;
  const Scale& scale_;
  const ChannelFacts& channels_;
  int lane_;
};

}  // namespace blocksieve::gpu
