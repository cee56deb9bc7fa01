// Projects every token on its plane's basis. A warp takes a run of keys, and the queries that stand at them in each
// query head, so that one reading of both also gives the own scores.
#include <numbers>

#include "cuda/runtime/kernel.cuh"
#include "cuda/video/order/features.hpp"
#include "cuda/video/packed.cuh"
#include "cuda/warp/shared.cuh"

namespace blocksieve::gpu {
namespace {

// The lane's quarter of the features of one of its rows.
BLOCKSIEVE_DEVICE uint2 own_features(const TileAccumulator& sums, int side, const Channels& offsets, float gain) {
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < Piece::kChannels; ++i) {
    words[i / 4] |= uint32_t{static_cast<uint8_t>(as_feature((sums.at(side, i) - offsets.at[i]) * gain))}
                    << 8 * (i % 4);
  }
  return {words[0], words[1]};
}

// A warp's run of one plane's tokens, from `first` on, which may be negative.
template <typename Format, int kSlabs>
class PlaneRun {
 public:
  BLOCKSIEVE_DEVICE PlaneRun(const Ordering& ordering, const Plane& plane, int first, const Interval& present)
      : ordering_(ordering),
        plane_(plane),
        rows_(ordering.tokens(plane.side), plane.batch, plane.head),
        first_(first),
        present_(present) {}

  // `token` is the one that starts at the lane's place.
  BLOCKSIEVE_DEVICE void start(int token) const {
    if (const int place = first_ + lane_index(); Interval{0, ordering_.layout.tokens(plane_.side)}.has(place)) {
      ordering_.order(plane_)[place] = token;
    }
    if (present_.size() == 0) return;
#pragma unroll
    for (int i = 0; i < 2 * kRunKeys / kWarpRows; ++i) rows_.prefetch(nearest_present(i / 2, i % 2));
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE int token(int band, int side) const {
    return first_ + band * kWarpRows + row_in_warp(side);
  }

  // Some token of the run must be present. A row that is not gets one that is.
  [[nodiscard]] BLOCKSIEVE_DEVICE Band<kSlabs> read(int band) const {
    Band<kSlabs> tokens;
#pragma unroll
    for (int side = 0; side < 2; ++side) tokens.read(side, rows_, nearest_present(band, side));
    return tokens;
  }

  BLOCKSIEVE_DEVICE void write_features(int band, const BandOperand<kSlabs>& tokens, const FeatureTable& table,
                                        const Piece* basis) const {
    const int64_t index = ordering_.index_of(plane_);
    const TileAccumulator sums = tokens.template times<typename Format::Element>(basis);
    const auto offsets = *reinterpret_cast<const Channels*>(table.offsets + index * kFeatures + own_eight());
    const float gain = table.gains[index];
    Features* const features = table.features + ordering_.first_token(plane_);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const uint2 own = own_features(sums, side, offsets, gain);
      if (present_.has(token(band, side)))
        reinterpret_cast<uint2*>(features + token(band, side))[lane_index() % kQuad] = own;
    }
  }

 private:
  [[nodiscard]] BLOCKSIEVE_DEVICE int nearest_present(int band, int side) const {
    return std::min(std::max(token(band, side), present_.begin), present_.end - 1);
  }

  const Ordering& ordering_;
  Plane plane_;
  Format::Rows rows_;
  int first_;
  Interval present_;  // of the run
};

template <typename Element, int kSlabs>
BLOCKSIEVE_DEVICE void centre(Band<kSlabs>& keys, const FeatureTable& table, int64_t plane) {
  using Pair = Operand<Element, Piece::kChannels>::Pair;
  const uint32_t factor = narrow<Element>(kCentredFactor, kCentredFactor);
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) {
    const Channels mean =
        slab < table.slabs ? *reinterpret_cast<const Channels*>(table.basis_row(plane, slab, kFeatures) + own_eight())
                           : Channels{};
#pragma unroll
    for (int i = 0; i < Piece::kChannels; ++i) {
      const uint32_t term =
          narrow<Element>(-kCentredFactor * mean.at[i / 2 * 2], -kCentredFactor * mean.at[i / 2 * 2 + 1]);
      auto& pair = reinterpret_cast<Pair&>(keys.at[i % 2][slab].words[i / 2]);
      pair = __hfma2(pair, reinterpret_cast<const Pair&>(factor), reinterpret_cast<const Pair&>(term));
    }
  }
}

template <typename Format, int kSlabs>
BLOCKSIEVE_DEVICE void find_features(const Ordering& ordering, const FeatureTable& table, int group) {
  using Element = Format::Element;
  using Run = PlaneRun<Format, kSlabs>;
  const auto ctas_of_head = static_cast<uint32_t>(ceil_div(ordering.layout.kv_tokens, int{kCtaKeys}));
  const uint32_t flat_head = blockIdx.x / ctas_of_head;
  const auto kv_heads = static_cast<uint32_t>(ordering.kv_heads);
  const Plane of_keys{Side::kKeys, flat_head / kv_heads, flat_head % kv_heads};
  const auto first_key = static_cast<int>(blockIdx.x % ctas_of_head * kCtaKeys + warp_index() * kRunKeys);
  const int shift = ordering.layout.shift(Side::kQueries);
  const int first_query = first_key - shift;
  const Places key_places = ordering.places(of_keys.batch, Side::kKeys);
  const Places query_places = ordering.places(of_keys.batch, Side::kQueries);
  const Interval present_keys = key_places.present().within({first_key, first_key + kRunKeys});
  const Interval present_queries = query_places.present().within({first_query, first_query + kRunKeys});

  const Run key_run(ordering, of_keys, first_key, present_keys);
  const auto query_head = [&](int member) { return of_keys.head * group + member; };
  const auto query_run = [&](int member) {
    return Run(ordering, {Side::kQueries, of_keys.batch, query_head(member)}, first_query, present_queries);
  };
  key_run.start(key_places.token_at(first_key + lane_index()));
  const int own_query = query_places.token_at(first_query + lane_index());
#pragma unroll 1
  for (int member = 0; member < group; ++member) query_run(member).start(own_query);
  // The first CTAs' tokens have then come in while the bases were found.
  wait_for_earlier_kernels();
  // The bases of the keys and of the first query head. From the L1 cache the kernel takes 8% longer.
  __shared__ Piece bases[2][kSlabs * kQuad * kWarp];
  const auto basis_of = [&](const Plane& plane) { return tile_at(table.packed, ordering.index_of(plane), 0); };
  const Piece* const from[2] = {basis_of(of_keys), basis_of({Side::kQueries, of_keys.batch, query_head(0)})};
#pragma unroll
  for (int i = 0; i < 2 * kSlabs; ++i) {
    const uint32_t piece = i / 2 * kCoveringThreads + threadIdx.x;
    start_copy(shared_address(&bases[i % 2][piece]), from[i % 2] + piece, true);
  }
  wait_tiles();

#pragma unroll 1
  for (int band = 0; band < kRunKeys / kWarpRows; ++band) {
    Band<kSlabs> keys{};
    if (present_keys.size() > 0) {
      keys = key_run.read(band);
      key_run.write_features(band, BandOperand<kSlabs>(keys), table, bases[0]);
      centre<Element>(keys, table, ordering.index_of(of_keys));
    }
#pragma unroll 1
    for (int member = 0; member < group && present_queries.size() > 0; ++member) {
      const Run run = query_run(member);
      const BandOperand<kSlabs> queries(run.read(band));
      run.write_features(band, queries, table,
                         member == 0 ? bases[1] : basis_of({Side::kQueries, of_keys.batch, query_head(member)}));
      const float2 products = queries.template row_products<Element>(keys);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int token = run.token(band, side);
        if (!BandOperand<kSlabs>::has_row_products() || !present_queries.has(token) || !present_keys.has(token + shift))
          continue;
        *element_at<float>(ordering.own_scores, of_keys.batch, query_head(member), token) =
            ordering.scale / kCentredFactor * std::numbers::log2e_v<float> * (side == 0 ? products.x : products.y);
      }
    }
  }
}

}  // namespace

#define VIDEO_ORDER_FEATURES(name, dtype, is_vector, width)                                                    \
  extern "C" __global__ void __launch_bounds__(kCoveringThreads, (width) > 128 ? 2 : 3)                        \
      name(const __grid_constant__ Ordering ordering, const __grid_constant__ FeatureTable table, int group) { \
    find_features<Format<dtype, is_vector>, (width) / kPackedSide>(ordering, table, group);                    \
  }
BLOCKSIEVE_DEFINE_KERNELS(kFindFeatures, BLOCKSIEVE_VIDEO_ORDER_FEATURES, VIDEO_ORDER_FEATURES);

}  // namespace blocksieve::gpu
