// From a stage's products of int8 to its weights, as bytes.
//
// A byte is a key's weight times its value's reach, and each row of each stage has the whole range to itself. So a long
// row's many small weights are not lost beside a large one.
#pragma once

#include "cuda/common/chunk_mask.cuh"
#include "cuda/common/eight_bit/powers.cuh"
#include "cuda/common/softmax.cuh"

namespace blocksieve::gpu {

// Products of queries and keys. If kShifted they start so high that they stay positive, and end as floats in units.
template <int kKeys, bool kShifted>
struct Products : IntegerAccumulator<kKeys> {
  static constexpr int kStart = kShifted ? 1 << 21 : 0;
  static_assert(kWidestQuantized * kLargestInt8 * kLargestInt8 < 1 << 21);

  // The product times `step`, plus `term`. Compute capability 8.0 converts integers slowly.
  static BLOCKSIEVE_DEVICE float score(int sum, float step, float term = -0.0F) {
    if constexpr (kShifted) return fmaf(fmaf(__int_as_float(sum), 0x1p126F, -kStart * 0x1p-23F), step * 0x1p23F, term);
    return fmaf(static_cast<float>(sum), step, term);
  }
};

// Those of the lane's group in each chunk of a stage.
template <int kChunks>
struct StageReaches {
  float keys[kChunks];
  float ratios[kChunks];  // of `value` over the group's
  // The largest of all groups; NaN if one is uneven.
  float key;
  float value;

  BLOCKSIEVE_DEVICE explicit StageReaches(const Reaches (&groups)[kChunks]) {
    const auto* const pairs = reinterpret_cast<const __nv_bfloat162*>(groups);
    const __nv_bfloat162 most =
        max_or_nan_over(kQuad, kChunks > 1 ? __hmax2_nan(pairs[0], pairs[kChunks - 1]) : pairs[0]);
    key = key_reach(reinterpret_cast<const Reaches&>(most));
    value = value_reach(reinterpret_cast<const Reaches&>(most));
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      keys[chunk] = key_reach(groups[chunk]);
      ratios[chunk] = value * fast_inverse(value_reach(groups[chunk]));
    }
  }

  // By all lanes, which between them give the steps of all queries: whether these serve the stage. Else each key needs
  // its own.
  [[nodiscard]] BLOCKSIEVE_DEVICE bool are_even(float query_step) const {
    // Beyond this, rounding a shifted product's score could take a weight past the last byte.
    constexpr float kLargestStep = 0x1p-7F;
    return all_lanes(fmaxf(ratios[0], ratios[kChunks - 1]) <= kMostRatio && key * query_step <= kLargestStep);
  }
};

// Calls `visit(i, of(reaches))` for each of the lane's scores of a chunk, whose columns start at kOffset.
template <int kOffset, typename Of, typename Visit>
BLOCKSIEVE_DEVICE void for_each_key(const Reaches* of_keys, const Of& of, const Visit& visit) {
  const uint2 pair = __ldg(reinterpret_cast<const uint2*>(of_keys) + lane_index());
  for_each_column<kOffset>({of(pair.x), of(pair.y)}, visit);
}

// Of a product in a stage that is not even. It is capped so that no score overflows.
BLOCKSIEVE_DEVICE float uneven_step(float query_step, float key_reach) {
  return min_or_nan(query_step * key_reach, 0x1p100F);
}

// What takes an even stage's products to the bits of WidePowers.
template <int kKeys>
struct PowerTerms {
  uint32_t slopes[kKeys / kChunk][2];
  // Of each key's term, less the logarithm of its ratio of reaches.
  IntegerAccumulator<kKeys> starts;

  // Leaves the starts to the caller.
  BLOCKSIEVE_DEVICE PowerTerms(const float (&query_step)[2], const StageReaches<kKeys / kChunk>& reaches) {
#pragma unroll
    for (int i = 0; i < 2 * kKeys / kChunk; ++i) {
      slopes[i / 2][i % 2] = WidePowers::slope(query_step[i % 2] * reaches.keys[i / 2]);
    }
  }
};

// One stage's weights, in the order of `place_of_key`. Scores are scaled, in base 2, and -inf where a key is hidden.
template <int kKeys, typename Powers>
struct ByteWeights {
  static constexpr int kChunks = kKeys / kChunk;

  Powers powers;
  Bytes<kKeys> bytes;
  float top[2];    // the score whose weight is kTopWeight: about each row's best, and finite if it sees no key
  float reach[2];  // a byte times this is a weight times its value's reach
  // Over the lane's keys.
  uint32_t byte_sum[2];
  float sum[2];  // of the weights; NaN if the row sees what is not finite
  float pooled_sum[2];
  bool has_pooled;

  // For an even stage in which no key is hidden or has a bias.
  template <bool kShifted>
  BLOCKSIEVE_DEVICE void from_products(const Products<kKeys, kShifted>& products, const float (&query_step)[2],
                                       const StageReaches<kChunks>& reaches) {
    using Sums = Products<kKeys, kShifted>;
    int best[kChunks][2];
    float steps[kChunks][2];
    float offsets[kChunks][2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float best_score[kChunks];
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        const int* const row = &products.at[chunk * kOfChunk + 2 * side];
        int most = max(row[0], row[1]);
#pragma unroll
        for (int i = 4; i < kOfChunk; i += 4) most = __vimax3_s32(most, row[i], row[i + 1]);
        best[chunk][side] = most;
        steps[chunk][side] = query_step[side] * reaches.keys[chunk];
        best_score[chunk] = Sums::score(most, steps[chunk][side]);
      }
      top[side] = max_over(kQuad, fmaxf(best_score[0], best_score[kChunks - 1]));
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        offsets[chunk][side] = offset(best_score[chunk] - top[side] - fast_log2(reaches.ratios[chunk]));
      }
    }
    fill([&](int i, int chunk, int side) {
      const float slope = steps[chunk][side] * Powers::kOctave;
      const int most = best[chunk][side];
      if constexpr (kShifted) {
        return add_units(__int_as_float(products.at[i]), slope,
                         fmaf(__int_as_float(most), -slope, offsets[chunk][side]));
      }
      return add_units(__int_as_float(most - products.at[i]), -slope, offsets[chunk][side]);
    });
    sum_even(reaches, {});
  }

  // For an even stage whose scores suit WidePowers.
  BLOCKSIEVE_DEVICE void from_bounded_products(const Products<kKeys, false>& products, const PowerTerms<kKeys>& terms,
                                               const float (&query_step)[2], const StageReaches<kChunks>& reaches,
                                               const bool (&is_pooled)[kChunks]) {
    const auto bits = [&](int i) {
      return products.at[i] * terms.slopes[i / kOfChunk][Accumulator<kKeys>::side(i)] + terms.starts.at[i];
    };
    uint32_t pairs[kKeys / 4];
#pragma unroll
    for (int i = 0; i < products.kSize; i += 2) pairs[i / 2] = WidePowers::pair(bits(i), bits(i + 1));
    // The bits of positive floats have their order.
    uint32_t most[2];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      most[side] = __vimax3_s16x2(pairs[side], pairs[2 + side], WidePowers::kLeastPair);
#pragma unroll
      for (int i = 4 + side; i < kKeys / 4; i += 4) most[side] = __vimax3_s16x2(most[side], pairs[i], pairs[i + 2]);
    }
    uint32_t both = __vmaxs2(__byte_perm(most[0], most[1], 0x5410), __byte_perm(most[0], most[1], 0x7632));
#pragma unroll
    for (int distance = 1; distance < kQuad; distance *= 2)
      both = __vmaxs2(both, __shfl_xor_sync(kAllLanes, both, distance));
    const __nv_bfloat162 of_rows = WidePowers::factors(both);
    const __nv_bfloat162 factors[2] = {__low2bfloat162(of_rows), __high2bfloat162(of_rows)};
    pack([&](int first, int side, float dither) { return WidePowers::weigh(pairs[first / 2], factors[side], dither); });
    // A step is NaN if its query is not finite.
#pragma unroll
    for (int side = 0; side < 2; ++side)
      top[side] = fmaf(query_step[side], 0, -fast_log2(__high2float(factors[side]) * (1 / kTopWeight)));
    sum_even(reaches, is_pooled);
  }

  // For any other even stage.
  BLOCKSIEVE_DEVICE void from_scores(const Accumulator<kKeys>& scores, const StageReaches<kChunks>& reaches,
                                     const bool (&is_pooled)[kChunks]) {
    find_top(scores);
    fill([&](int i, int chunk, int side) {
      return exponent(scores.at[i] - top[side], offset(-fast_log2(reaches.ratios[chunk])));
    });
    sum_even(reaches, is_pooled);
  }

  // The bytes follow what each key adds to the output, so a huge value that has no weight, or a sink that has no value,
  // leaves the range to the others. The weights are then summed apart.
  BLOCKSIEVE_DEVICE void from_uneven_scores(Accumulator<kKeys>& scores, const Reaches* const (&of_keys)[kChunks],
                                            const bool (&is_pooled)[kChunks]) {
    find_top(scores);
    float sums[kChunks][2] = {};
    const auto lift_of = [](Reaches reaches) { return fast_log2(value_reach(reaches)); };
    const auto lift = [&](int i, float octaves) {
      const int side = Accumulator<kKeys>::side(i);
      const float below = scores.at[i] - top[side];
      sums[i / kOfChunk][side] += fast_exp2(below);
      scores.at[i] = below + octaves;
    };
    for_each_key<0>(of_keys[0], lift_of, lift);
    if constexpr (kChunks > 1) for_each_key<kChunk>(of_keys[1], lift_of, lift);
    constexpr float kNothing = -200;  // in octaves
    float most[2] = {kNothing, kNothing};
    raise_to_row_maxima(most, scores);
    fill([&](int i, int /*chunk*/, int side) { return exponent(scores.at[i] - most[side], powers.top()); });
#pragma unroll
    for (int side = 0; side < 2; ++side) reach[side] = fast_exp2(most[side]);
    add_up(is_pooled, [&](int chunk, int side, uint32_t /*of_bytes*/) { return sums[chunk][side] * kTopWeight; });
  }

 private:
  static constexpr int kOfChunk = kChunk / 2;  // a lane's scores

  // An offset is the part of an exponent that many scores share.
  [[nodiscard]] BLOCKSIEVE_DEVICE float offset(float octaves) const {
    return fmaf(octaves, Powers::kOctave * kUnit, powers.top());
  }
  static BLOCKSIEVE_DEVICE float exponent(float octaves, float offset) {
    return add_units(octaves, Powers::kOctave * kUnit, offset);
  }

  BLOCKSIEVE_DEVICE void find_top(const Accumulator<kKeys>& scores) {
    top[0] = top[1] = -FLT_MAX;
    raise_to_row_maxima(top, scores);
  }

  // Plain rounding would drop the many weights under half a step, and so sharpen every peak: that costs a generated
  // video more than all other rounding. With dithers that are spread evenly over the lane's keys, their sum survives.
  // The two rows have opposite ones, so that no key is favoured.
  static BLOCKSIEVE_DEVICE constexpr float dither(int pair, int side) {
    constexpr int kPairs = kOfChunk / 4;
    return (pair * 3 % kPairs + 0.5F) / (2 * kPairs) * (side == 0 ? 1 : -1);
  }

  // `weigh(i, side, dither)` gives the weights of the scores i and i + 1, in the lower bytes of two halves.
  template <typename Weigh>
  BLOCKSIEVE_DEVICE void pack(const Weigh& weigh) {
#pragma unroll
    for (int word = 0; word < Bytes<kKeys>::kSize; ++word) {
      const int side = word % 2;
      const auto pair = [&](int i) {
        const auto weights = weigh(word / 2 * 8 + 2 * side + 4 * i, side, dither(word - side + i, side));
        return reinterpret_cast<const uint32_t&>(weights);
      };
      bytes.at[word] = __byte_perm(pair(0), pair(1), 0x6420);
    }
  }

  template <typename Exponent>
  BLOCKSIEVE_DEVICE void fill(const Exponent& exponent_of) {
    pack([&](int first, int side, float dither) {
      const auto of = [&](int i) { return __float_as_uint(exponent_of(i, first / kOfChunk, side)); };
      return powers.weigh(__byte_perm(of(first), of(first + 1), 0x5410), dither);
    });
  }

  // From the rounded weights, so that the output is a true mean of the values.
  BLOCKSIEVE_DEVICE void sum_even(const StageReaches<kChunks>& reaches, const bool (&is_pooled)[kChunks]) {
    reach[0] = reach[1] = reaches.value;
    add_up(is_pooled, [&](int chunk, int /*side*/, uint32_t of_bytes) {
      return static_cast<float>(of_bytes) * reaches.ratios[chunk];
    });
  }

  template <typename SumOf>
  BLOCKSIEVE_DEVICE void add_up(const bool (&is_pooled)[kChunks], const SumOf& sum_of) {
    constexpr int kWords = Bytes<kChunk>::kSize;
    has_pooled = is_pooled[0] || is_pooled[kChunks - 1];
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      byte_sum[side] = 0;
      sum[side] = pooled_sum[side] = -0.0F;  // Adding to this takes no instruction.
#pragma unroll
      for (int chunk = 0; chunk < kChunks; ++chunk) {
        uint32_t of_bytes = 0;
#pragma unroll
        for (int word = side; word < kWords; word += 2) {
          of_bytes = __dp4a(bytes.at[chunk * kWords + word], 0x01010101U, of_bytes);
        }
        const float of_chunk = sum_of(chunk, side, of_bytes);
        byte_sum[side] += of_bytes;
        sum[side] += of_chunk;
        if (is_pooled[chunk]) pooled_sum[side] += of_chunk;
      }
    }
  }
};

}  // namespace blocksieve::gpu
