// Rows of a 16-bit tensor in global memory.
#pragma once

#include "cuda/common/tokens/route.hpp"
#include "cuda/warp/fragment.cuh"

namespace blocksieve::gpu {

// Writes the first `count` of a warp's 16 rows straight from registers. `to` points at the lane's two.
// Neighbouring lanes trade a word, so that a quad writes whole sectors of 32 bytes.
template <typename Element, int kColumns>
BLOCKSIEVE_DEVICE void store_band(const Operand<Element, kColumns>& rows, uint16_t* const (&to)[2], int count, int dim,
                                  int first_channel) {
  const int lane = fresh_lane_index();
  const bool is_odd = lane % 2 != 0;
  const int channel = first_channel + lane % 2 * 8 + lane % kQuad / 2 * 4;
#pragma unroll
  for (int side = 0; side < 2; ++side) {
    uint16_t* const row = to[side] + channel;
#pragma unroll
    for (int step = 0; step < kColumns / 16; ++step) {
      const uint32_t low = rows.at[4 * step + side];
      const uint32_t high = rows.at[4 * step + 2 + side];
      const uint32_t traded = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
      if (lane / kQuad + side * 8 < count && channel + 16 * step < dim) {
        *reinterpret_cast<uint2*>(row + 16 * step) = is_odd ? uint2{traded, high} : uint2{low, traded};
      }
    }
  }
}

// The tensor has vector rows.
struct Tokens {
  uint16_t* first;
  int64_t stride;
  int count;
  int dim;

  static BLOCKSIEVE_DEVICE Tokens of(const Tensor& tensor, const Run& run) {
    return {element_at<uint16_t>(tensor, run.slab, run.head, run.start), tensor.strides[2], run.count,
            static_cast<int>(tensor.shape[3])};
  }

  // Writes a warp's 16 rows as the first of these.
  template <typename Element, int kColumns>
  BLOCKSIEVE_DEVICE void store(const Operand<Element, kColumns>& rows, int first_channel = 0) const {
    uint16_t* const own = first + fresh_lane_index() / kQuad * stride;
    store_band(rows, {own, own + 8 * stride}, count, dim, first_channel);
  }
};

// A forward pass's run of q or of out, whose rows may lie anywhere in their head.
struct QueryTokens {
  uint16_t* head;
  int64_t stride;
  int start;
  int count;
  int dim;
  QueryOrder order;

  BLOCKSIEVE_DEVICE QueryTokens(const Tensor& tensor, const Run& run, const ChunkRules& rules)
      : head(element_at<uint16_t>(tensor, run.slab, run.head)),
        stride(tensor.strides[2]),
        start(run.start),
        count(run.count),
        dim(static_cast<int>(tensor.shape[3])),
        order(rules.order_of(run.slab, run.head)) {}

  // Past the count these two give the head's first.
  [[nodiscard]] BLOCKSIEVE_DEVICE int token(int index) const { return index < count ? order[start + index] : 0; }
  [[nodiscard]] BLOCKSIEVE_DEVICE uint16_t* row(int index) const { return head + token(index) * stride; }

  template <typename Element, int kColumns>
  BLOCKSIEVE_DEVICE void store(const Operand<Element, kColumns>& rows) const {
    store_band(rows, {row(row_in_warp(0)), row(row_in_warp(1))}, count, dim, 0);
  }
};

}  // namespace blocksieve::gpu
