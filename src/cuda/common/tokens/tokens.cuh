// Rows of a 16-bit tensor in global memory.
#pragma once

#include "cuda/common/tokens/route.hpp"
#include "cuda/warp/fragment.cuh"

namespace blocksieve::gpu {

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

  // Writes a warp's 16 rows as the first of these, straight from registers.
  // Neighbouring lanes trade a word, so that a quad writes whole sectors of 32 bytes.
  template <typename Element, int kColumns>
  BLOCKSIEVE_DEVICE void store(const Operand<Element, kColumns>& rows, int first_channel = 0) const {
    const bool is_odd = lane_index() % 2 != 0;
    const int channel = first_channel + lane_index() % 2 * 8 + lane_index() % kQuad / 2 * 4;
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      uint16_t* const row = first + row_in_warp(side) * stride + channel;
#pragma unroll
      for (int step = 0; step < kColumns / 16; ++step) {
        const uint32_t low = rows.at[4 * step + side];
        const uint32_t high = rows.at[4 * step + 2 + side];
        const uint32_t traded = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
        if (row_in_warp(side) < count && channel + 16 * step < dim) {
          *reinterpret_cast<uint2*>(row + 16 * step) = is_odd ? uint2{traded, high} : uint2{low, traded};
        }
      }
    }
  }
};

}  // namespace blocksieve::gpu
