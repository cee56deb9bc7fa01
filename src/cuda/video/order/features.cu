// One kernel finds each plane's basis from its samples, and a second projects every token on it.
#include <cfloat>
#include <numbers>
#include <utility>

#include "cuda/runtime/launch.cuh"
#include "cuda/select/strays.cuh"
#include "cuda/video/order/features.cuh"

namespace blocksieve::gpu {
namespace {

constexpr int kSlab = FeatureTable::kSlab;
constexpr int kBasisThreads = kFeatures * kWarp;
constexpr int kLaneSamples = kSamples / kWarp;
static_assert(kSlab == kOffsetUnit && kSlab == kPackedSide && kFeatures == kPackedSide);
static_assert(kSlab == kWarp && kFeatures == kWarp, "a lane stands for a channel of a slab, or for a warp");

// A CTA's work on one plane. Warp w has row w of Y, a lane every 32nd score of it, and then row w of the basis.
template <typename Element>
class BasisFinder {
 public:
  struct SharedMemory {
    float slab[kSamples][kSlab + 1];  // of a sample, less its mean. The odd width spreads a column over the banks.
    float by_warp[kFeatures][kWarp];
    float finished_rows[2][kSamples];
    float offset_factors[kSamples];
    const Element* samples[2][kSamples];  // by side; null for a stray, which counts as the mean of the others
    uint32_t sizes[2 * kSamples];
    int counts[2];  // of the samples that are not null
  };

  BLOCKSIEVE_DEVICE BasisFinder(const Ordering& ordering, SharedMemory& shared, int64_t index)
      : ordering_(ordering), shared_(shared), index_(index), plane_(ordering.plane(index)), warp_(warp_index()) {}

  BLOCKSIEVE_DEVICE void run(const FeatureTable& table) {
    find_samples();
    float scores[kLaneSamples] = {};
    float square = 0;  // of the distance of the thread's sampled query
    for (int slab = 0; slab < table.slabs; ++slab) {
      const float mean = load_slab(plane_.side, slab);
      const float own_token = shared_.slab[warp_ * (kSamples / kFeatures)][lane_index()];
      const float other_mean = load_slab(other_side(plane_.side), slab);
      add_products(scores, own_token);
      if (warp_ == 0) table.basis_row(index_, slab, kFeatures)[lane_index()] = mean;
      if (plane_.side != Side::kKeys) continue;
      write_means(slab * kSlab + lane_index(), mean, other_mean);
      if (threadIdx.x >= kSamples) continue;
#pragma unroll 8
      for (int channel = 0; channel < kSlab; ++channel)
        square = fmaf(shared_.slab[threadIdx.x][channel], shared_.slab[threadIdx.x][channel], square);
    }
    if (plane_.side == Side::kKeys) find_offset_factors(sqrtf(square));
    orthonormalise(scores);

    float components[kLaneSamples] = {};
    float largest = 0;
    for (int slab = 0; slab < table.slabs; ++slab) {
      load_slab(other_side(plane_.side), slab);
      if (plane_.side == Side::kKeys) write_offsets(slab * kSlab + lane_index());
      const float basis = table.basis_row(index_, slab, warp_)[lane_index()] = weighted_sum(scores);
      load_slab(plane_.side, slab);
      add_products(components, basis);
      largest = fmaxf(largest, fabsf(basis));
    }
    float peak = 0;
#pragma unroll
    for (const float component : components) peak = fmaxf(peak, fabsf(component));
    peak = max_over_warps(max_over(kWarp, peak));
    pack(table, max_over_warps(max_over(kWarp, largest)), peak);
  }

 private:
  // Rounds the basis to the tokens' dtype, in units of its largest entry so that float16 holds it.
  BLOCKSIEVE_DEVICE void pack(const FeatureTable& table, float largest, float peak) const {
    const float unit = fmaxf(largest, FLT_MIN);
    const auto entry = [&](int channel, int feature) {
      if (channel >= ordering_.dim) return 0.0F;
      return static_cast<float>(Element(table.basis_row(index_, channel / kSlab, feature)[channel % kSlab] / unit));
    };
    float offset = 0;
    for (int slab = 0; slab < table.slabs; ++slab) {
      const float mean = table.basis_row(index_, slab, kFeatures)[lane_index()];
      offset = fmaf(entry(slab * kSlab + lane_index(), warp_), mean, offset);
    }
    offset = sum_over(kWarp, offset);
    if (lane_index() == 0) table.offsets[index_ * kFeatures + warp_] = offset;
    if (warp_ == 0) table.packed.write_tile<Element>(index_, 0, entry);
    if (threadIdx.x == 0) table.gains[index_] = feature_gain(peak) * unit;
  }

  BLOCKSIEVE_DEVICE void find_samples() {
    const auto thread = static_cast<int>(threadIdx.x);
    if (thread < 2) shared_.counts[thread] = 0;
    // Two threads share a sample, so that all have work.
    static_assert(kBasisThreads == 4 * kSamples);
    const int index = thread / 2;
    const Element* sample = nullptr;
    uint32_t size = 0;
    const auto side = static_cast<Side>(index / kSamples);
    if (const Places places = ordering_.places(plane_.batch, side); places.moving().size() > 0) {
      const Tensor& tokens = ordering_.tokens(side);
      const RowIndex at = ordering_.sample(plane_, side, places, index % kSamples);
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

  [[nodiscard]] BLOCKSIEVE_DEVICE float& of_head(const Tensor& list, int channel, int row = 0) const {
    return element_at<float>(list, plane_.batch, plane_.head, row)[channel];
  }

  BLOCKSIEVE_DEVICE void write_means(int channel, float key_mean, float query_mean) const {
    if (warp_ != 0 || channel >= ordering_.dim) return;
    of_head(ordering_.key_mean, channel) = key_mean;
    of_head(ordering_.probe, channel) = ordering_.scale * query_mean;
  }

  // By all threads, of which the first have a sample each.
  BLOCKSIEVE_DEVICE void find_offset_factors(float distance) {
    const auto thread = static_cast<int>(threadIdx.x);
    if (thread < kSamples) shared_.offset_factors[thread] = distance;
    __syncthreads();
    const bool has_head = thread < kSamples && thread < ordering_.heads / ordering_.kv_heads;
    const float mean = has_head ? ordering_.mean_in_head(shared_.offset_factors, thread) : INFINITY;
    const float least = -max_over_warps(max_over(kWarp, -mean));
    if (thread < kSamples) shared_.offset_factors[thread] = ordering_.scale * offset_factor(distance, least);
  }

  // Of the lane's channel, while the slab has the queries.
  BLOCKSIEVE_DEVICE void write_offsets(int channel) const {
    const auto offset = [&](int sample) { return shared_.offset_factors[sample] * shared_.slab[sample][lane_index()]; };
    for (int sample = warp_; sample < kSamples; sample += kFeatures)
      of_head(ordering_.offsets, channel, sample) = offset(sample);
    if (warp_ != 0 || channel >= ordering_.dim) return;
    float variance = 0;
#pragma unroll 8
    for (int sample = 0; sample < kSamples; ++sample)
      variance = fmaf(offset(sample), offset(sample) / kSamples, variance);
    of_head(ordering_.variances, channel) = variance;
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
  int warp_;
};

template <typename Element>
__global__ void __launch_bounds__(kBasisThreads)
    video_order_bases(const __grid_constant__ Ordering ordering, const FeatureTable table) {
  __shared__ typename BasisFinder<Element>::SharedMemory shared;
  BasisFinder<Element>(ordering, shared, blockIdx.x).run(table);
}

// Runs of 32 tokens go stretch by stretch through a key head and its query heads, counted from the last token. So the
// queries find their own keys in the cache.
class RunOrder {
 public:
  BLOCKSIEVE_HOST_DEVICE explicit RunOrder(const Ordering& ordering)
      : ordering_(ordering),
        group_(static_cast<int>(ordering.heads / ordering.kv_heads)),
        stretches_(ceil_div(ordering.layout.kv_tokens, kStretchRuns * kWarp)) {}

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int64_t count() const { return ordering_.planes() * stretches_ * kStretchRuns; }

  // The plane's index, and the run's first token, which may be negative.
  [[nodiscard]] BLOCKSIEVE_DEVICE std::pair<int64_t, int> run(int64_t flat) const {
    const auto [flat_head, stretch, member] = RowIndex::of(flat / kStretchRuns, stretches_, group_ + 1);
    const int64_t kv_head = flat_head % ordering_.kv_heads;
    const int64_t index = flat_head / ordering_.kv_heads * (ordering_.heads + ordering_.kv_heads) +
                          (member == 0 ? ordering_.heads + kv_head : kv_head * group_ + member - 1);
    const auto runs_behind = static_cast<int>(stretch * kStretchRuns + flat % kStretchRuns);
    return {index, ordering_.layout.tokens(member == 0 ? Side::kKeys : Side::kQueries) - (runs_behind + 1) * kWarp};
  }

 private:
  static constexpr int kStretchRuns = 32;

  const Ordering& ordering_;
  int group_;
  int stretches_;
};

// The 16 tokens from `first` on. A row that is not among the `wanted` gets one that is.
template <int kSlabs, typename Rows>
BLOCKSIEVE_DEVICE Band<kSlabs> read_band(const Rows& rows, int first, const Interval& wanted, int shift = 0) {
  Band<kSlabs> band;
#pragma unroll
  for (int side = 0; side < 2; ++side)
    band.read(side, rows, std::min(std::max(first + row_in_warp(side), wanted.begin), wanted.end - 1) + shift);
  return band;
}

// Of the lane's two rows of a band: q . (k - the mean key), in base 2.
template <typename Element, int kSlabs>
BLOCKSIEVE_DEVICE void find_own_scores(float (&scores)[2], const Band<kSlabs>& queries, const Band<kSlabs>& keys,
                                       const FeatureTable& table, int64_t plane_of_keys, float scale) {
  float sums[2] = {};
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    if (slab >= table.slabs) break;
    const auto mean = *reinterpret_cast<const Channels*>(table.basis_row(plane_of_keys, slab, kFeatures) + own_eight());
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      float query[Piece::kChannels];
      float key[Piece::kChannels];
      queries.at[side][slab].template widen_to<Element>(query);
      keys.at[side][slab].template widen_to<Element>(key);
#pragma unroll
      for (int c = 0; c < Piece::kChannels; ++c) sums[side] = fmaf(query[c], key[c] - mean.at[c], sums[side]);
    }
  }
#pragma unroll
  for (int side = 0; side < 2; ++side)
    scores[side] = scale * std::numbers::log2e_v<float> * sum_over(kQuad, sums[side]);
}

// The lane's quarter of the features of one of its rows.
BLOCKSIEVE_DEVICE uint64_t own_features(const TileAccumulator& sums, int side, const Channels& offsets, float gain) {
  uint64_t packed = 0;
#pragma unroll
  for (int i = 0; i < Piece::kChannels; ++i) {
    packed |= uint64_t{static_cast<uint8_t>(as_feature((sums.at(side, i) - offsets.at[i]) * gain))} << 8 * i;
  }
  return packed;
}

// Calls `write(side, token)` for those of the lane's two rows that are among the `wanted`.
template <typename Write>
BLOCKSIEVE_DEVICE void for_wanted_rows(int first, const Interval& wanted, const Write& write) {
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    if (const int token = first + row_in_warp(side); wanted.has(token)) write(side, token);
  }
}

// A warp takes a run of 32 tokens, a band at a time.
template <typename Format, int kSlabs>
__global__ void __launch_bounds__(Grid::kCoveringThreads, kSlabs > 4 ? 2 : 3)
    video_order_features(const __grid_constant__ Ordering ordering, const FeatureTable table) {
  using Element = Format::Element;
  const RunOrder runs(ordering);
  for_each_warp(runs.count(), [&](int64_t flat) {
    const auto [index, first] = runs.run(flat);
    if (first <= -kWarp) return;
    const Plane plane = ordering.plane(index);
    const typename Format::Rows rows(ordering.tokens(plane.side), plane.batch, plane.head);
#pragma unroll
    for (int i = 0; i < 4; ++i) rows.prefetch(std::max(first + i / 2 * kWarpRows + row_in_warp(i % 2), 0));
    const Places places = ordering.places(plane.batch, plane.side);
    if (const int place = first + lane_index(); place >= 0) ordering.order(plane)[place] = places.token_at(place);
    const Interval present = places.present().within({first, first + kWarp});
    if (present.size() == 0) return;

    const int shift = ordering.layout.shift(Side::kQueries);
    const bool has_queries = plane.side == Side::kQueries;
    const Interval seeing_own_keys = present.within({0, has_queries ? ordering.layout.length(plane.batch) - shift : 0});
    const int64_t kv_head = has_queries ? ordering.kv_head(plane.head) : plane.head;
    const typename Format::Rows all_keys(ordering.k, plane.batch, kv_head);
    Features* const features = table.features + ordering.first_token(plane);
#pragma unroll
    for (int done = 0; done < kWarp; done += kWarpRows) {
      const int band = first + done;
      const Band<kSlabs> tokens = read_band<kSlabs>(rows, band, present);
      if (seeing_own_keys.size() > 0) {
        float scores[2];
        find_own_scores<Element>(scores, tokens, read_band<kSlabs>(all_keys, band, seeing_own_keys, shift), table,
                                 index - plane.head + ordering.heads + kv_head, ordering.scale);
        for_wanted_rows(band, seeing_own_keys, [&](int side, int token) {
          if (own_eight() == 0) *element_at<float>(ordering.own_scores, plane.batch, plane.head, token) = scores[side];
        });
      }
      const TileAccumulator sums = BandOperand<kSlabs>(tokens).template times<Element>(table.packed.tile_at(index, 0));
      const auto offsets = *reinterpret_cast<const Channels*>(table.offsets + index * kFeatures + own_eight());
      for_wanted_rows(band, present, [&](int side, int token) {
        reinterpret_cast<uint64_t*>(features + token)[lane_index() % kQuad] =
            own_features(sums, side, offsets, table.gains[index]);
      });
    }
  });
}

}  // namespace

void find_features(const Ordering& ordering, const FeatureTable& table, const Context& context) {
  with_format({ordering.q, ordering.k}, [&]<typename Format>(Format /*unused*/) {
    launch(video_order_bases<typename Format::Element>, {static_cast<int>(ordering.planes()), kBasisThreads}, context,
           ordering, table);
    launch(with_slabs(ordering.dim, [](auto slabs) { return &video_order_features<Format, slabs()>; }),
           Grid::covering(RunOrder(ordering).count() * kWarp), context, ordering, table);
  });
}

}  // namespace blocksieve::gpu
