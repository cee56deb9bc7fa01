// The power method of video/stages/ordering.hpp, by one warp. The tensor cores sum the products of the sample's
// features, pair by pair, so that a step need not read the sample again. All sums are exact.
#pragma once

#include "cuda/select/search.cuh"
#include "cuda/video/order/features.cuh"
#include "cuda/warp/fragment.cuh"

namespace blocksieve::gpu {

class PowerMethod {
 public:
  // Zeros follow the sample, up to a multiple of kWarp.
  BLOCKSIEVE_DEVICE PowerMethod(const Features* sample, int samples) : samples_(samples) {
    for (int first = 0; first < samples; first += kWarp) {
      int bytes[2][kOwn];
      read(bytes[0], sample, first);
      read(bytes[1], sample, first + kWarp / 2);
#pragma unroll
      for (int i = 0; i < 2 * kOwn; ++i) multiply(products_[i / kOwn][i % kOwn], bytes, i / kOwn * 2, i % kOwn);
    }
  }

  // The lane's feature of it.
  [[nodiscard]] BLOCKSIEVE_DEVICE int8_t direction() const {
    const int64_t sum = own_total(sums_);
    const int sum_of_indices = samples_ * (samples_ - 1) / 2;
    int8_t feature = normalised((own_total(moments_) + kIndexOffset * sum) * samples_ - sum_of_indices * sum);
#pragma unroll 1
    for (int step = 1; step < kPowerSteps; ++step) {
      int64_t parts[kOwn] = {};
#pragma unroll
      for (int quad = 0; quad < 2; ++quad) {
        int terms[kOwn] = {};
#pragma unroll
        for (int column = 0; column < kOwn; ++column) {
          const int factor = __shfl_sync(kAllLanes, int{feature}, (lane_index() % kQuad * 2 + quad) * kOwn + column);
#pragma unroll
          for (int row = 0; row < kOwn; ++row) terms[row] += products_[row / 2][column][row % 2 * 2 + quad] * factor;
        }
#pragma unroll
        for (int row = 0; row < kOwn; ++row) parts[row] += terms[row];
      }
      const int sum_of_products = sum_over_warp(static_cast<int>(sum) * feature);
      feature = normalised(own_total(parts) * samples_ - sum_of_products * sum);
    }
    return feature;
  }

 private:
  // A quad has the features of one word.
  static constexpr int kOwn = 4;
  // Makes a sample's index fit a signed byte.
  static constexpr int kIndexOffset = 128;
  static_assert(kFeatures == kWarp && kSamples <= 2 * kIndexOffset);
  static_assert(int64_t{kOwn} * kSamples * kLargestFeature * kLargestFeature * kLargestFeature <= INT32_MAX);

  // Of 16 samples a lane takes every fourth. It gets a word for each of the quad's features, with a byte for each
  // sample.
  BLOCKSIEVE_DEVICE void read(int (&bytes)[kOwn], const Features* sample, int first) {
    constexpr uint32_t kOnes = 0x01010101;
    const int index = first + lane_index() % kQuad;
    uint32_t pairs[2][2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const int one = sample[index + 2 * i * kQuad].words[lane_index() / kQuad];
      const int next = sample[index + (2 * i + 1) * kQuad].words[lane_index() / kQuad];
      pairs[0][i] = __byte_perm(one, next, 0x5140);
      pairs[1][i] = __byte_perm(one, next, 0x7362);
    }
    const auto indices = static_cast<int>((index * kOnes + 0x0C080400) ^ (kIndexOffset * kOnes));
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      bytes[i] = static_cast<int>(__byte_perm(pairs[i / 2][0], pairs[i / 2][1], i % 2 == 0 ? 0x5410 : 0x7632));
      sums_[i] = __dp4a(bytes[i], static_cast<int>(kOnes), sums_[i]);
      moments_[i] = __dp4a(bytes[i], indices, moments_[i]);
    }
  }

  // Multiplies every quad's features `row` and `row + 1` by every quad's feature `column`.
  static BLOCKSIEVE_DEVICE void multiply(int (&sums)[4], const int (&bytes)[2][kOwn], int row, int column) {
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+r"(sums[0]), "+r"(sums[1]), "+r"(sums[2]), "+r"(sums[3])
        : "r"(bytes[0][row]), "r"(bytes[0][row + 1]), "r"(bytes[1][row]), "r"(bytes[1][row + 1]), "r"(bytes[0][column]),
          "r"(bytes[1][column]));
  }

  // The n-th lane of a quad gets the sum of the quad's n-th parts.
  template <typename Value>
  static BLOCKSIEVE_DEVICE Value own_total(const Value (&parts)[kOwn]) {
    const auto trade = [](Value lower, Value upper, int distance) {
      const bool is_upper = (lane_index() & distance) != 0;
      return (is_upper ? upper : lower) + __shfl_xor_sync(kAllLanes, is_upper ? lower : upper, distance);
    };
    const Value lower = trade(parts[0], parts[1], 1);
    return trade(lower, trade(parts[2], parts[3], 1), 2);
  }

  static BLOCKSIEVE_DEVICE int8_t normalised(int64_t sum) {
    const auto value = static_cast<float>(sum);
    // The bits of magnitudes have their order.
    return as_direction(value, __uint_as_float(__reduce_max_sync(kAllLanes, __float_as_uint(fabsf(value)))));
  }

  int samples_;
  // The lane's parts, for the quad's features: of their sums, and of those weighted by the samples' indices.
  int sums_[kOwn] = {};
  int moments_[kOwn] = {};
  // Of the quad's features with the lane's eight: those of two quads, from quad 2 * (lane % 4) on.
  int products_[2][kOwn][4] = {};
};

}  // namespace blocksieve::gpu
