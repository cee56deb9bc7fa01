// What the forward kernels share, in 16 bits and in 8.
//
// A CTA takes one tile of queries, and has two buffers: while the products read one, the other loads.
#pragma once

#include "cuda/sm80/common/kernels.hpp"
#include "cuda/sm80/common/products.cuh"
#include "cuda/sm80/forward/chunk_list.cuh"

namespace blocksieve::sm80 {

// A warp has kBands runs of 16 rows. Two halve its reads of shared memory.
template <typename ElementType, int kHeadDim, int kTileRows>
struct ForwardShape {
  using Element = ElementType;
  static constexpr int kDim = kHeadDim;
  static constexpr int kRows = kTileRows;
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * gpu::kWarp;
  static constexpr int kBands = kRows / kWarps / gpu::kWarpRows;
  // That share a multiprocessor's registers.
  static constexpr int kCtas = [] {
    if (kBands > 1 || kDim > 128) return 2;
    return kDim > 64 ? 3 : 4;
  }();

  // Within the tile.
  static BLOCKSIEVE_DEVICE int first_row(int band) {
    return (static_cast<int>(fresh_thread_index() / gpu::kWarp) * kBands + band) * gpu::kWarpRows;
  }
};

}  // namespace blocksieve::sm80
