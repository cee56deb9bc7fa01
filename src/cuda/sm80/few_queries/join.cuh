// Joins what the parts of the keys have given to a row: the warps' parts within a CTA, and the CTAs' in a second
// kernel.
#pragma once

#include "cuda/common/softmax.cuh"
#include "cuda/sm80/few_queries/few_queries.hpp"

namespace blocksieve::sm80 {

// One of a key head's rows.
struct QueryRow {
  int head;
  int query;

  BLOCKSIEVE_DEVICE QueryRow(const FewQueries& job, int kv_head, int row)
      : head(kv_head * job.group + row % job.group), query(row / job.group) {}

  template <typename Element>
  [[nodiscard]] BLOCKSIEVE_DEVICE Element* in(const Tensor& tensor, const Sequence& sequence) const {
    return element_at<Element>(tensor, sequence.slab, head, sequence.queries.start + query);
  }
};

// By a warp, for kJoinedChannels of a row. Each run of eight lanes has a part at a time.
class JoinedRow {
 public:
  // Of four in every `step` of these parts. `first` is the PartialRow of part 0, and the
  // others follow at this distance.
  BLOCKSIEVE_DEVICE JoinedRow(const std::byte* first, int64_t distance, Interval parts, int step, int first_channel,
                              float scale)
      : channel_(first_channel + gpu::lane_index() % kLanes * kOwn) {
    static_assert(kLanes * kPartsOfAWarp == gpu::kWarp);
    // Nothing is unrolled: the keys and values have pushed this code out of the cache, and fetching it takes the
    // longest.
#pragma unroll 1
    for (int part = parts.begin + gpu::lane_index() / kLanes; part < parts.end; part += step) {
      const auto* const row = reinterpret_cast<const PartialRow*>(first + part * distance);
      add(*row, reinterpret_cast<const float4*>(row + 1)[channel_ / kOwn], scale);
    }
#pragma unroll 1
    for (int apart = kLanes; apart < gpu::kWarp; apart *= 2) {
      const auto other = [apart](float own) { return __shfl_xor_sync(gpu::kAllLanes, own, apart); };
      add({other(row_.top), other(row_.sum), other(row_.exact_sum)},
          {other(sums_.x), other(sums_.y), other(sums_.z), other(sums_.w)}, scale);
    }
  }

  // From now on its channels start here.
  BLOCKSIEVE_DEVICE void move_to(int first_channel) { channel_ = first_channel + channel_ % kJoinedChannels; }

  BLOCKSIEVE_DEVICE void store_partial(std::byte* to, bool with_totals) const {
    if (gpu::lane_index() >= kLanes) return;
    auto* const row = reinterpret_cast<PartialRow*>(to);
    if (with_totals && gpu::lane_index() == 0) *row = row_;
    reinterpret_cast<float4*>(row + 1)[channel_ / kOwn] = sums_;
  }

  template <typename Element>
  BLOCKSIEVE_DEVICE void store_result(const FewQueries& job, const Sequence& sequence, const QueryRow& at) const {
    if (gpu::lane_index() >= kLanes || channel_ >= job.out.shape[3]) return;
    const float inverse = row_.sum == 0 ? 0 : __fdividef(1, row_.sum);
    *reinterpret_cast<uint2*>(at.in<Element>(job.out, sequence) + channel_) = {
        gpu::narrow<Element>(sums_.x * inverse, sums_.y * inverse),
        gpu::narrow<Element>(sums_.z * inverse, sums_.w * inverse)};
    if (channel_ != 0 || !is_given(job.lse)) return;
    const gpu::RowTotals totals{.sum = {row_.sum},
                                .exact_sum = {row_.exact_sum},
                                .offset = {fmaf(row_.top, job.scale, -gpu::OnlineSoftmax<Element>::kTopExponent)},
                                .in_range = true,
                                .pooled_sum = {}};
    *at.in<float>(job.lse, sequence) = totals.log_sum(0);
  }

 private:
  static constexpr int kOwn = 4;  // channels
  static constexpr int kLanes = kJoinedChannels / kOwn;

  BLOCKSIEVE_DEVICE void add(const PartialRow row, const float4 sums, float scale) {
    const float top = fmaxf(row_.top, row.top);
    const float own = gpu::fast_exp2((row_.top - top) * scale);
    const float given = gpu::fast_exp2((row.top - top) * scale);
    const auto joined = [&](float mine, float theirs) { return fmaf(mine, own, theirs * given); };
    row_ = {top, joined(row_.sum, row.sum), joined(row_.exact_sum, row.exact_sum)};
    sums_ = {joined(sums_.x, sums.x), joined(sums_.y, sums.y), joined(sums_.z, sums.z), joined(sums_.w, sums.w)};
  }

  int channel_;
  PartialRow row_{-FLT_MAX, 0, 0};
  float4 sums_{};
};

}  // namespace blocksieve::sm80
