// One kernel finds each plane's basis from its samples, and a second projects every token on it.
#include "cuda/common/launch.cuh"
#include "cuda/select/features.hpp"
#include "cuda/select/float_product.cuh"
#include "cuda/select/strays.cuh"

namespace blocksieve::gpu {
namespace {

constexpr int kSlab = FeatureTable::kSlab;
constexpr int kBasisThreads = kFeatures * kWarp;
constexpr int kLaneSamples = kSamples / kWarp;
static_assert(kSlab == kWarp && kFeatures == kWarp, "a lane stands for a channel of a slab, or for a warp");

// A CTA's work on one plane. Warp w has row w of Y, a lane every 32nd score of it, and then row w of the basis.
template <typename Element>
class BasisFinder {
 public:
  struct SharedMemory {
    float slab[kSamples][kSlab + 1];  // of a sample, less its mean. The odd width spreads a column over the banks.
    float by_warp[kFeatures][kWarp];
    float finished_rows[2][kSamples];
    const Element* samples[2][kSamples];  // by side; null for a stray, which counts as the mean of the others
    uint32_t sizes[2 * kSamples];
    int counts[2];  // of the samples that are not null
  };

  BLOCKSIEVE_DEVICE BasisFinder(const Ordering& ordering, SharedMemory& shared, int64_t index)
      : ordering_(ordering),
        shared_(shared),
        index_(index),
        plane_(ordering.plane(index)),
        moving_(ordering.moving(plane_.batch)),
        warp_(warp_index()) {}

  BLOCKSIEVE_DEVICE void run(const FeatureTable& table) {
    find_samples();
    float scores[kLaneSamples] = {};
    for (int slab = 0; slab < table.slabs; ++slab) {
      const float mean = load_slab(plane_.side, slab);
      const float own_token = shared_.slab[warp_ * (kSamples / kFeatures)][lane_index()];
      const float other_mean = load_slab(other_side(plane_.side), slab);
      add_products(scores, own_token);
      if (warp_ != 0) continue;
      table.basis_row(index_, slab, kFeatures)[lane_index()] = mean;
      if (const int channel = slab * kSlab + lane_index(); plane_.side == Side::kKeys && channel < ordering_.dim) {
        *element_at<float>(ordering_.probe, plane_.batch, plane_.head, channel) = ordering_.scale * other_mean;
      }
    }
    orthonormalise(scores);

    float components[kLaneSamples] = {};
    for (int slab = 0; slab < table.slabs; ++slab) {
      load_slab(other_side(plane_.side), slab);
      const float basis = table.basis_row(index_, slab, warp_)[lane_index()] = weighted_sum(scores);
      load_slab(plane_.side, slab);
      add_products(components, basis);
    }
    float peak = 0;
#pragma unroll
    for (const float component : components) peak = fmaxf(peak, fabsf(component));
    peak = max_over_warps(max_over(kWarp, peak));
    if (threadIdx.x == 0) table.gains[index_] = feature_gain(peak);
  }

 private:
  BLOCKSIEVE_DEVICE void find_samples() {
    const auto thread = static_cast<int>(threadIdx.x);
    if (thread < 2) shared_.counts[thread] = 0;
    // Two threads share a sample, so that all have work.
    static_assert(kBasisThreads == 4 * kSamples);
    const int index = thread / 2;
    const Element* sample = nullptr;
    uint32_t size = 0;
    if (moving_.size() > 0) {
      const auto side = static_cast<Side>(index / kSamples);
      const Tensor& tokens = ordering_.tokens(side);
      const RowIndex at = ordering_.sample(plane_, side, moving_, index % kSamples);
      sample = element_at<Element>(tokens, at.batch, at.head, at.row);
#pragma unroll 8
      for (int channel = thread % 2; channel < ordering_.dim; channel += 2) {
        size = max(size, size_of(static_cast<float>(sample[channel * tokens.strides[3]])));
      }
    }
    size = max(size, __shfl_xor_sync(kAllLanes, size, 1));
    if (thread % 2 == 0) shared_.sizes[index] = size;
    __syncthreads();
    if ((find_strays(shared_.sizes + index / kChunk * kChunk) >> index % kChunk & 1) != 0) sample = nullptr;
    if (thread % 2 == 0) shared_.samples[index / kSamples][index % kSamples] = sample;
    const int count = count_bits(lanes_where(sample != nullptr)) / 2;
    if (lane_index() == 0) atomicAdd(&shared_.counts[index / kSamples], count);
    __syncthreads();
  }

  // Gives the mean of the lane's channel.
  BLOCKSIEVE_DEVICE float load_slab(Side side, int slab) {
    const int channel = slab * kSlab + lane_index();
    const auto sample = [&](int i) { return shared_.samples[static_cast<int>(side)][i * kFeatures + warp_]; };
    const int64_t offset = channel * ordering_.tokens(side).strides[3];
    float values[kLaneSamples] = {};
#pragma unroll
    for (int i = 0; i < kLaneSamples; ++i) {
      if (channel < ordering_.dim && sample(i) != nullptr) values[i] = static_cast<float>(sample(i)[offset]);
    }
    const float share = 1.0F / static_cast<float>(max(shared_.counts[static_cast<int>(side)], 1));
    float part = 0;
#pragma unroll
    for (const float value : values) part = fmaf(value, share, part);
    shared_.by_warp[warp_][lane_index()] = part;
    __syncthreads();
    float mean = 0;
    for (const auto& parts : shared_.by_warp) mean += parts[lane_index()];
#pragma unroll
    for (int i = 0; i < kLaneSamples; ++i) {
      shared_.slab[i * kFeatures + warp_][lane_index()] = sample(i) != nullptr ? values[i] - mean : 0;
    }
    __syncthreads();
    return mean;
  }

  // Of each of the lane's samples with the vector whose channels the lanes hold.
  BLOCKSIEVE_DEVICE void add_products(float (&sums)[kLaneSamples], float own_channel) const {
#pragma unroll 4
    for (int channel = 0; channel < kSlab; ++channel) {
      const float factor = __shfl_sync(kAllLanes, own_channel, channel);
#pragma unroll
      for (int i = 0; i < kLaneSamples; ++i)
        sums[i] = fmaf(shared_.slab[i * kWarp + lane_index()][channel], factor, sums[i]);
    }
  }

  // Of all samples, in the lane's channel.
  [[nodiscard]] BLOCKSIEVE_DEVICE float weighted_sum(const float (&weights)[kLaneSamples]) const {
    float sum = 0;
#pragma unroll 2
    for (int lane = 0; lane < kWarp; ++lane) {
#pragma unroll
      for (int i = 0; i < kLaneSamples; ++i) {
        sum = fmaf(shared_.slab[i * kWarp + lane][lane_index()], __shfl_sync(kAllLanes, weights[i], lane), sum);
      }
    }
    return sum;
  }

  static BLOCKSIEVE_DEVICE float dot(const float (&first)[kLaneSamples], const float (&second)[kLaneSamples]) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kLaneSamples; ++i) sum = fmaf(first[i], second[i], sum);
    return sum_over(kWarp, sum);
  }

  BLOCKSIEVE_DEVICE void orthonormalise(float (&scores)[kLaneSamples]) {
    const float least = kLeastNovelty * max_over_warps(sqrtf(dot(scores, scores)));
    for (int row = 0; row < kFeatures; ++row) {
      float* const finished = shared_.finished_rows[row % 2] + lane_index();
      if (warp_ == row) {
        const float length = sqrtf(dot(scores, scores));
#pragma unroll
        for (int i = 0; i < kLaneSamples; ++i)
          finished[i * kWarp] = scores[i] = length > least ? scores[i] / length : 0;
      }
      __syncthreads();
      if (warp_ <= row) continue;
      float unit[kLaneSamples];
#pragma unroll
      for (int i = 0; i < kLaneSamples; ++i) unit[i] = finished[i * kWarp];
      const float overlap = dot(scores, unit);
#pragma unroll
      for (int i = 0; i < kLaneSamples; ++i) scores[i] = fmaf(unit[i], -overlap, scores[i]);
    }
  }

  BLOCKSIEVE_DEVICE float max_over_warps(float of_warp) {
    if (lane_index() == 0) shared_.by_warp[0][warp_] = of_warp;
    __syncthreads();
    const float largest = max_over(kWarp, shared_.by_warp[0][lane_index()]);
    __syncthreads();
    return largest;
  }

  const Ordering& ordering_;
  SharedMemory& shared_;
  int64_t index_;
  Plane plane_;
  Interval moving_;
  int warp_;
};

template <typename Element>
__global__ void __launch_bounds__(kBasisThreads)
    find_bases(const __grid_constant__ Ordering ordering, const FeatureTable table) {
  __shared__ typename BasisFinder<Element>::SharedMemory shared;
  BasisFinder<Element>(ordering, shared, blockIdx.x).run(table);
}

BLOCKSIEVE_HOST_DEVICE int runs_per_plane(const Ordering& ordering) {
  return ceil_div(ordering.visibility.q_tokens, kWarp);
}

// A warp's 32 tokens, as two bands, times a basis. The order of a sum's terms is free, and so is that of the features.
// So a lane can feed the tensor cores the neighbouring channels that it loads, and store the features that it gets.
template <typename Element>
class Projection {
 public:
  // A lane has a quarter of this many tokens.
  static constexpr int kLaneTokens = 4;
  static BLOCKSIEVE_DEVICE int token(int i) { return i / 2 * kWarpRows + row_in_warp(i % 2); }
  static BLOCKSIEVE_DEVICE int quarter() { return lane_index() % kQuad; }

  // `rows` are those of FeatureTable::bases, for one slab.
  BLOCKSIEVE_DEVICE void add_slab(const Piece (&pieces)[kLaneTokens], const float* rows) {
    const auto channels_of = [&](int row) { return reinterpret_cast<const Channels*>(rows + row * kSlab)[quarter()]; };
    const Channels mean = channels_of(kFeatures);
    float centred[kLaneTokens][Piece::kChannels];
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) {
      pieces[i].template widen_to<Element>(centred[i]);
#pragma unroll
      for (int channel = 0; channel < Piece::kChannels; ++channel) centred[i][channel] -= mean.at[channel];
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const Channels basis = channels_of(group * 8 + lane_index() / kQuad);
#pragma unroll
      for (int i = 0; i < kBands * Piece::kChannels; i += 2) {
        const int band = i / Piece::kChannels;
        const int channel = i % Piece::kChannels;
        const float* const upper = centred[2 * band] + channel;
        const float* const lower = centred[2 * band + 1] + channel;
        multiply_floats(sums_[band][group], {upper[0], lower[0], upper[1], lower[1]},
                        {basis.at[channel], basis.at[channel + 1]});
      }
    }
  }

  // The lane's quarter of the features of its i-th token.
  [[nodiscard]] BLOCKSIEVE_DEVICE uint64_t features(int i, float gain) const {
    uint64_t packed = 0;
#pragma unroll
    for (int feature = 0; feature < 2 * kGroups; ++feature) {
      const float sum = sums_[i / 2][feature / 2][i % 2 * 2 + feature % 2];
      packed |= uint64_t{static_cast<uint8_t>(as_feature(sum * gain))} << 8 * feature;
    }
    return packed;
  }

 private:
  static constexpr int kBands = kWarp / kWarpRows;
  static constexpr int kGroups = kFeatures / 8;

  float sums_[kBands][kGroups][4] = {};
};

// A warp takes a run of 32 tokens.
template <typename Format>
__global__ void project_tokens(const __grid_constant__ Ordering ordering, const FeatureTable table) {
  using Run = Projection<typename Format::Element>;
  const int tokens = ordering.visibility.q_tokens;
  for_each_warp(ordering.planes() * runs_per_plane(ordering), [&](int64_t flat) {
    const int64_t index = flat / runs_per_plane(ordering);
    const int first = static_cast<int>(flat % runs_per_plane(ordering)) * kWarp;
    const Plane plane = ordering.plane(index);
    const Interval moving = ordering.moving(plane.batch);
    const typename Format::Rows rows(ordering.tokens(plane.side), plane.batch, plane.head);
    if (first + lane_index() < tokens) ordering.order(plane)[first + lane_index()] = first + lane_index();

    Run run;
    for (int slab = 0; slab < table.slabs; ++slab) {
      Piece pieces[Run::kLaneTokens];
#pragma unroll
      for (int i = 0; i < Run::kLaneTokens; ++i) {
        const int token = first + Run::token(i);
        pieces[i] = moving.has(token) ? rows.read(token, slab * kSlab + Run::quarter() * Piece::kChannels) : Piece{};
      }
      run.add_slab(pieces, table.basis_row(index, slab, 0));
    }
    const float gain = table.gains[index];
#pragma unroll
    for (int i = 0; i < Run::kLaneTokens; ++i) {
      if (const int token = first + Run::token(i); moving.has(token)) {
        reinterpret_cast<uint64_t*>(table.features + index * tokens + token)[Run::quarter()] = run.features(i, gain);
      }
    }
  });
}

}  // namespace

void find_features(const Ordering& ordering, const FeatureTable& table, const Context& context) {
  with_format({ordering.q, ordering.k}, [&]<typename Format>(Format /*unused*/) {
    launch(find_bases<typename Format::Element>, {static_cast<int>(ordering.planes()), kBasisThreads}, context,
           ordering, table);
    launch(project_tokens<Format>, Grid::covering(ordering.planes() * runs_per_plane(ordering) * kWarp), context,
           ordering, table);
  });
}

}  // namespace blocksieve::gpu
