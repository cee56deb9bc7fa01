// A walk, taken by all lanes of a warp at once. One thread would take longer over a stage than the tensor cores do.
#pragma once

#include <cooperative_groups.h>
#include <cooperative_groups/scan.h>

#include "core/walk.hpp"
#include "cuda/warp/warp.cuh"

namespace blocksieve::sm90::eight_bit {

class WarpChunkList {
  // In a round, each lane looks at this many chunks.
  static constexpr int kWindow = 16;
  static constexpr uint32_t kSize = (kWindow + 1) * gpu::kWarp;

 public:
  using Ring = int[kSize];

  BLOCKSIEVE_DEVICE WarpChunkList(const Walk& walk, Ring& ring) : walk_(walk), ring_(ring) {}

  // Gives each lane one of the next visited chunks, in order; after the last, the walk's end.
  BLOCKSIEVE_DEVICE int next() {
    while (listed_ < taken_ + gpu::kWarp && unseen_ < walk_.end()) list_round();
    __syncwarp();
    const uint32_t own = taken_ + gpu::lane_index();
    const int chunk = own < listed_ ? ring_[own % kSize] : walk_.end();
    taken_ += gpu::kWarp;
    __syncwarp();
    return chunk;
  }

 private:
  BLOCKSIEVE_DEVICE void list_round() {
    namespace cg = cooperative_groups;
    const int first = unseen_ + gpu::lane_index() * kWindow;
    Walk walk = walk_;
    walk.seek(first);
    uint32_t visited = 0;
    int chunk = 0;
    while ((chunk = walk.next()) < std::min(first + kWindow, walk.end())) visited |= 1U << (chunk - first);
    unseen_ = __shfl_sync(gpu::kAllLanes, chunk, gpu::kWarp - 1);

    const auto warp = cg::tiled_partition<gpu::kWarp>(cg::this_thread_block());
    uint32_t place = listed_ + cg::exclusive_scan(warp, count_bits(visited));
    for (; visited != 0; visited &= visited - 1) ring_[place++ % kSize] = first + lowest_bit(visited);
    listed_ = __shfl_sync(gpu::kAllLanes, place, gpu::kWarp - 1);
  }

  const Walk& walk_;
  Ring& ring_;
  int unseen_ = 0;
  uint32_t listed_ = 0;
  uint32_t taken_ = 0;
};

}  // namespace blocksieve::sm90::eight_bit
