// Finds each plane's basis from its samples, by video/stages/ordering.hpp. A short video waits for this kernel's
// latency, so its three products are on the tensor cores.
#include <cfloat>

#include "cuda/runtime/kernel.cuh"
#include "cuda/select/strays.cuh"
#include "cuda/video/order/features.hpp"
#include "cuda/video/packed.cuh"
#include "cuda/warp/shared.cuh"

namespace blocksieve::gpu {
namespace {

constexpr int kSlab = FeatureTable::kSlab;
constexpr int kBasisThreads = kBasisWarps * kWarp;
static_assert(kSlab == kOffsetUnit && kSlab == kPackedSide && kFeatures == kPackedSide);
static_assert(kBasisThreads == 2 * kSamples && kSamples >= kMaxDim && kFeatures == 2 * kBasisWarps);

// A CTA's work on one plane. A warp has a band of each side's samples, and two rows of Y.
template <typename Format>
class BasisFinder {
  using Element = Format::Element;
  using Eight = float[Piece::kChannels];

 public:
  // What has two entries is by side.
  struct SharedMemory {
    // The padding spreads a column over the banks.
    union alignas(16) {
      float rows[kFeatures][kSamples + 8];          // of Y, or of the warps' sums
      uint32_t units[kFeatures][kSamples / 2 + 4];  // Y once it is orthonormal, in pairs
    };
    float means[2][kMaxDim];
    uint16_t* samples[2][kSamples];  // null for a stray, which counts as the mean of the others
    uint32_t sizes[2 * kSamples];
    float distances[kSamples];
    float offsets[kFeatures];
    float of_warps[kBasisWarps];
  };

  BLOCKSIEVE_DEVICE BasisFinder(const Ordering& ordering, const FeatureTable& table, SharedMemory& shared)
      : ordering_(ordering), table_(table), shared_(shared), plane_(own_plane(ordering)), warp_(warp_index()) {}

  BLOCKSIEVE_DEVICE void run() {
    const Side other = other_side(plane_.side);
    find_samples();
    // Only now, since the next kernel's loads would hold up those of the samples.
    let_next_kernel_start();
    const float shares[2] = {share_of_a_sample(Side::kQueries), share_of_a_sample(Side::kKeys)};
    find_means(Side::kQueries, shares[0]);
    find_means(Side::kKeys, shares[1]);
    if (blockIdx.x >= ordering_.planes()) {
      describe_head();
      return;
    }
    if (threadIdx.x < table_.slabs * kSlab) basis(kFeatures, threadIdx.x) = mean(plane_.side)[threadIdx.x];

    // The other side's mean leaves Y in `orthonormalise`.
    pack([&](int channel, int row) {
      return centred(plane_.side, channel)(sample(plane_.side, row * (kSamples / kFeatures)), kCentredFactor);
    });
    const TileAccumulator scores = times_packed(other);
#pragma unroll
    for (int i = 0; i < 2 * Piece::kChannels; ++i)
      shared_.rows[own_eight() + i / 2][own_sample(i % 2)] = scores.at(i % 2, i / 2);
    __syncthreads();
    orthonormalise(other, other == Side::kQueries ? shares[0] : shares[1]);
    finish(fmaxf(max_over_warps(find_basis(other)), FLT_MIN));
  }

 private:
  // Behind those of the planes, each key head has one more CTA, for its other results.
  static BLOCKSIEVE_DEVICE Plane own_plane(const Ordering& ordering) {
    const int64_t further = blockIdx.x - ordering.planes();
    if (further < 0) return ordering.plane(blockIdx.x);
    return {Side::kKeys, further / ordering.kv_heads, further % ordering.kv_heads};
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE int own_sample(int row) const { return warp_ * kWarpRows + row_in_warp(row); }
  [[nodiscard]] BLOCKSIEVE_DEVICE uint16_t*& sample(Side side, int index) const {
    return shared_.samples[static_cast<int>(side)][index];
  }
  [[nodiscard]] BLOCKSIEVE_DEVICE float* mean(Side side) const { return shared_.means[static_cast<int>(side)]; }
  [[nodiscard]] BLOCKSIEVE_DEVICE float& basis(int feature, int channel) const {
    return table_.basis_row(blockIdx.x, channel / kSlab, feature)[channel % kSlab];
  }
  [[nodiscard]] BLOCKSIEVE_DEVICE float* of_head(const Tensor& list, int row = 0) const {
    return element_at<float>(list, plane_.batch, plane_.head, row);
  }

  // The lane's channels of a slab, in one of its two rows. A stray has zeros.
  [[nodiscard]] BLOCKSIEVE_DEVICE Piece read(Side side, int row, int slab) const {
    uint16_t* const token = sample(side, own_sample(row));
    return token == nullptr ? Piece{}
                            : typename Format::Rows(ordering_.tokens(side), token).read(0, slab * kSlab + own_eight());
  }

  // The same less the mean.
  BLOCKSIEVE_DEVICE void read_centred(Side side, int row, int slab, Eight& values) const {
    read(side, row, slab).template widen_to<Element>(values);
    if (sample(side, own_sample(row)) == nullptr) return;
#pragma unroll
    for (int i = 0; i < Piece::kChannels; ++i) values[i] -= mean(side)[slab * kSlab + own_eight() + i];
  }

  // Gives a sample's value in one channel less the mean, times a factor. A stray and padding have zeros.
  struct CentredChannel {
    int64_t offset;
    float mean;
    bool exists;

    BLOCKSIEVE_DEVICE float operator()(const uint16_t* token, float factor) const {
      const bool counts = exists && token != nullptr;
      return factor * (counts ? static_cast<float>(__ldg(reinterpret_cast<const Element*>(token) + offset)) : mean) -
             factor * mean;
    }
  };

  [[nodiscard]] BLOCKSIEVE_DEVICE CentredChannel centred(Side side, int channel) const {
    return {channel * ordering_.tokens(side).strides[3], mean(side)[channel], channel < ordering_.dim};
  }

  // A thread has a sample.
  BLOCKSIEVE_DEVICE void find_samples() const {
    const auto side = static_cast<Side>(threadIdx.x / kSamples);
    const auto index = static_cast<int>(threadIdx.x % kSamples);
    sample(side, index) = nullptr;
    if (const Places places = ordering_.places(plane_.batch, side); places.moving().size() > 0) {
      const RowIndex at = ordering_.sample(plane_, side, places, index);
      sample(side, index) = element_at<uint16_t>(ordering_.tokens(side), at.batch, at.head, at.row);
    }
    __syncthreads();
    find_sizes();
    __syncthreads();
    if ((find_strays(shared_.sizes + threadIdx.x / kChunk * kChunk) >> index % kChunk & 1) != 0)
      sample(side, index) = nullptr;
    __syncthreads();
  }

  BLOCKSIEVE_DEVICE void find_sizes() const {
    uint32_t sizes[4] = {};
#pragma unroll 2
    for (int slab = 0; slab < table_.slabs; ++slab) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Eight values;
        read(static_cast<Side>(i / 2), i % 2, slab).template widen_to<Element>(values);
#pragma unroll
        for (const float value : values) sizes[i] = max(sizes[i], size_of(value));
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      for (int distance = 1; distance < kQuad; distance *= 2)
        sizes[i] = max(sizes[i], __shfl_xor_sync(kAllLanes, sizes[i], distance));
      if (own_eight() == 0) shared_.sizes[i / 2 * kSamples + own_sample(i % 2)] = sizes[i];
    }
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE float share_of_a_sample(Side side) const {
    const int count =
        __syncthreads_count(static_cast<int>(threadIdx.x < kSamples && sample(side, threadIdx.x) != nullptr));
    return 1.0F / static_cast<float>(max(count, 1));
  }

  // `add(row, slab, sums)` adds the terms of one of the lane's samples. Gives each channel's thread its sum.
  template <typename Add>
  BLOCKSIEVE_DEVICE float sum_over_samples(const Add& add) const {
#pragma unroll 2
    for (int slab = 0; slab < table_.slabs; ++slab) {
      Eight sums = {};
      add(0, slab, sums);
      add(1, slab, sums);
      shared_.rows[warp_][slab * kSlab + own_eight() + lane_index() / kQuad] = sum_over_quads(sums);
    }
    __syncthreads();
    float sum = 0;
    if (threadIdx.x >= ordering_.dim) return sum;
#pragma unroll
    for (int warp = 0; warp < kBasisWarps; ++warp) sum += shared_.rows[warp][threadIdx.x];
    return sum;
  }

  BLOCKSIEVE_DEVICE void find_means(Side side, float share) const {
    const float own = sum_over_samples([&](int row, int slab, Eight& sums) {
      Eight values;
      read(side, row, slab).template widen_to<Element>(values);
#pragma unroll
      for (int i = 0; i < Piece::kChannels; ++i) sums[i] = fmaf(values[i], share, sums[i]);
    });
    if (threadIdx.x < kMaxDim) mean(side)[threadIdx.x] = own;
    __syncthreads();
  }

  BLOCKSIEVE_DEVICE void describe_head() const {
    float factors[2];
    find_offset_factors(factors);
    const float variance = sum_over_samples([&](int row, int slab, Eight& sums) {
      Channels offset;
      read_centred(Side::kQueries, row, slab, offset.at);
#pragma unroll
      for (int i = 0; i < Piece::kChannels; ++i) {
        offset.at[i] *= factors[row];
        sums[i] = fmaf(offset.at[i], offset.at[i] / kSamples, sums[i]);
      }
      *reinterpret_cast<Channels*>(of_head(ordering_.offsets, own_sample(row)) + slab * kSlab + own_eight()) = offset;
    });
    const auto channel = static_cast<int>(threadIdx.x);
    if (channel >= ordering_.dim) return;
    of_head(ordering_.variances)[channel] = variance;
    of_head(ordering_.key_mean)[channel] = mean(Side::kKeys)[channel];
    of_head(ordering_.probe)[channel] = ordering_.scale * mean(Side::kQueries)[channel];
  }

  // Of the lane's two rows.
  BLOCKSIEVE_DEVICE void find_offset_factors(float (&factors)[2]) const {
    float distances[2] = {};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
#pragma unroll 2
      for (int slab = 0; slab < table_.slabs; ++slab) {
        Eight values;
        read_centred(Side::kQueries, row, slab, values);
#pragma unroll
        for (const float value : values) distances[row] = fmaf(value, value, distances[row]);
      }
      distances[row] = sqrtf(sum_over(kQuad, distances[row]));
      if (own_eight() == 0) shared_.distances[own_sample(row)] = distances[row];
    }
    __syncthreads();
    const auto thread = static_cast<int>(threadIdx.x);
    const bool has_head = thread < kSamples && thread < ordering_.heads / ordering_.kv_heads;
    const float least = -max_over_warps(has_head ? -ordering_.mean_in_head(shared_.distances, thread) : -INFINITY);
#pragma unroll
    for (int row = 0; row < 2; ++row) factors[row] = ordering_.scale * offset_factor(distances[row], least);
  }

  // Into the plane's packed basis.
  template <typename Value>
  BLOCKSIEVE_DEVICE void pack(const Value& value) const {
    write_tile<Element>(table_.packed, blockIdx.x, 0, value);
    __syncthreads();
  }

  // The warp's band of a side times that.
  [[nodiscard]] BLOCKSIEVE_DEVICE TileAccumulator times_packed(Side side) const {
    TileAccumulator sums{};
    for (int slab = 0; slab < table_.slabs; slab += 2) {
      Band<2> band;
#pragma unroll
      for (int i = 0; i < 4; ++i) band.at[i % 2][i / 2] = read(side, i % 2, slab + i / 2);
      sums = BandOperand<2>(band).times<Element>(tile_at(table_.packed, blockIdx.x, 0) + slab * kQuad * kWarp, sums);
    }
    return sums;
  }

  // A lane's part of a row of Y, which half a warp has.
  struct RowPart {
    static constexpr int kLanes = kBasisThreads / kFeatures;
    static constexpr int kSize = kSamples / kLanes;
    alignas(16) float at[kSize];

    static BLOCKSIEVE_DEVICE int sample(int i) { return (i / 4 * kLanes + lane_index() % kLanes) * 4 + i % 4; }

    BLOCKSIEVE_DEVICE void read(const float* row) {
#pragma unroll
      for (int i = 0; i < kSize; i += 4)
        reinterpret_cast<float4&>(at[i]) = reinterpret_cast<const float4&>(row[sample(i)]);
    }
    BLOCKSIEVE_DEVICE void write(float* row) const {
#pragma unroll
      for (int i = 0; i < kSize; i += 4)
        reinterpret_cast<float4&>(row[sample(i)]) = reinterpret_cast<const float4&>(at[i]);
    }

    // Of the whole rows.
    [[nodiscard]] BLOCKSIEVE_DEVICE float dot(const RowPart& other) const {
      float sums[2] = {};
#pragma unroll
      for (int i = 0; i < kSize; ++i) sums[i % 2] = fmaf(at[i], other.at[i], sums[i % 2]);
      return sum_over(kLanes, sums[0] + sums[1]);
    }
  };

  // Leaves the rows in bfloat16, for its range. A step waits for one sum over lanes, since the row that it takes out of
  // the others has not been divided by its length.
  BLOCKSIEVE_DEVICE void orthonormalise(Side other, float share) const {
    const auto row = static_cast<int>(threadIdx.x / RowPart::kLanes);
    RowPart own;
    own.read(shared_.rows[row]);
    RowPart shares;
#pragma unroll
    for (int i = 0; i < RowPart::kSize; ++i) shares.at[i] = sample(other, RowPart::sample(i)) != nullptr ? share : 0;
    const float of_mean = own.dot(shares);
#pragma unroll
    for (int i = 0; i < RowPart::kSize; ++i) own.at[i] -= shares.at[i] > 0 ? of_mean : 0;
    const float least = kLeastNovelty * kLeastNovelty * max_over_warps(own.dot(own));
#pragma unroll 1
    for (int done = 0; done < kFeatures - 1; ++done) {
      if (row == done) own.write(shared_.rows[row]);
      __syncthreads();
      if (2 * warp_ + 1 <= done) continue;
      RowPart earlier;
      earlier.read(shared_.rows[done]);
      const float square = earlier.dot(earlier);
      const float overlap = __fdividef(own.dot(earlier), square);
      if (row <= done || !(square > least)) continue;
#pragma unroll
      for (int i = 0; i < RowPart::kSize; ++i) own.at[i] = fmaf(earlier.at[i], -overlap, own.at[i]);
    }
    const float square = own.dot(own);
    const float factor = rsqrtf(square);
    __syncthreads();
#pragma unroll
    for (int i = 0; i < RowPart::kSize; i += 2) {
      shared_.units[row][RowPart::sample(i) / 2] =
          square > least && factor > 0 ? narrow<__nv_bfloat16>(own.at[i] * factor, own.at[i + 1] * factor) : 0;
    }
    __syncthreads();
  }

  // Y times the other side's samples. A warp takes eight channels at a time. Gives the lane's largest entry.
  [[nodiscard]] BLOCKSIEVE_DEVICE float find_basis(Side other) const {
    using Sums = Accumulator<Piece::kChannels>;
    float largest = 0;
    for (int channel = warp_ * Piece::kChannels; channel < table_.slabs * kSlab;
         channel += kBasisWarps * Piece::kChannels) {
      const CentredChannel own = centred(other, channel + lane_index() / kQuad);
      Sums sums[2] = {};
#pragma unroll 8
      for (int first = 0; first < kSamples; first += kWarpRows) {
        const auto pair = [&](int index) {
          return narrow<__nv_bfloat16>(own(sample(other, index), 1), own(sample(other, index + 1), 1));
        };
        const uint32_t right[2] = {pair(first + Sums::column(0)), pair(first + Sums::column(0) + 8)};
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          uint32_t left[4];
          read_matrices(left, shared_address(&shared_.units[half * kWarpRows + lane_index() % kWarpRows]
                                                           [first / 2 + lane_index() / kWarpRows * 4]));
          multiply_add<__nv_bfloat16>(sums[half].at, left, right);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * Sums::kSize; ++i) {
        const float entry = sums[i / Sums::kSize].at[i % Sums::kSize];
        basis(i / Sums::kSize * kWarpRows + row_in_warp(Sums::side(i)), channel + Sums::column(i % 2)) = entry;
        largest = fmaxf(largest, fabsf(entry));
      }
    }
    return largest;
  }

  // Rounds the basis to the tokens' dtype, in units of its largest entry so that float16 holds it.
  BLOCKSIEVE_DEVICE void finish(float unit) const {
    const float inverse = 1 / unit;
    const auto entry = [&](int channel, int feature) {
      // With no branch, so that the loads overlap.
      const float factor = channel < ordering_.dim ? inverse : 0;
      return static_cast<float>(Element(basis(feature, std::min(channel, ordering_.dim - 1)) * factor));
    };
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int feature = half * kBasisWarps + warp_;
      float offset = 0;
#pragma unroll 4
      for (int channel = lane_index(); channel < table_.slabs * kSlab; channel += kSlab)
        offset = fmaf(entry(channel, feature), mean(plane_.side)[channel], offset);
      offset = sum_over(kWarp, offset);
      if (lane_index() == 0) table_.offsets[blockIdx.x * kFeatures + feature] = shared_.offsets[feature] = offset;
    }
    pack(entry);
    const TileAccumulator components = times_packed(plane_.side);
    float peak = 0;
#pragma unroll
    for (int i = 0; i < 2 * Piece::kChannels; ++i) {
      if (sample(plane_.side, own_sample(i % 2)) == nullptr) continue;
      peak = fmaxf(peak, fabsf(components.at(i % 2, i / 2) - shared_.offsets[own_eight() + i / 2]));
    }
    peak = max_over_warps(peak);
    if (threadIdx.x == 0) table_.gains[blockIdx.x] = feature_gain(peak * unit) * unit;
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE float max_over_warps(float value) const {
    const float of_warp = max_over(kWarp, value);
    if (lane_index() == 0) shared_.of_warps[warp_] = of_warp;
    __syncthreads();
    const float largest = max_over(kBasisWarps, shared_.of_warps[lane_index() % kBasisWarps]);
    __syncthreads();
    return largest;
  }

  const Ordering& ordering_;
  const FeatureTable& table_;
  SharedMemory& shared_;
  Plane plane_;
  int warp_;
};

template <typename Format>
BLOCKSIEVE_DEVICE void find_basis(const Ordering& ordering, const FeatureTable& table) {
  __shared__ typename BasisFinder<Format>::SharedMemory shared;
  BasisFinder<Format>(ordering, table, shared).run();
}

}  // namespace

#define VIDEO_ORDER_BASES(name, dtype, is_vector)                                                   \
  extern "C" __global__ void __launch_bounds__(kBasisThreads)                                       \
      name(const __grid_constant__ Ordering ordering, const __grid_constant__ FeatureTable table) { \
    find_basis<Format<dtype, is_vector>>(ordering, table);                                          \
  }
BLOCKSIEVE_DEFINE_KERNELS(kFindBases, BLOCKSIEVE_VIDEO_ORDER_BASES, VIDEO_ORDER_BASES);

}  // namespace blocksieve::gpu
