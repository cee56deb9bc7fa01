// A warp finds the strays of a group of tokens: see select/strays.hpp.
#pragma once

#include "cuda/warp/warp.cuh"
#include "select/strays.hpp"

namespace blocksieve::gpu {

// Bit n is for token n. `sizes` is in shared memory, and has kChunk entries; 0 where there is no token.
BLOCKSIEVE_DEVICE uint64_t find_strays(const uint32_t* sizes) {
  const uint32_t own[2] = {sizes[lane_index()], sizes[kWarp + lane_index()]};
  const auto peers_of = [&](uint32_t size) {
    return count_bits(lanes_where(is_peer(own[0], size))) + count_bits(lanes_where(is_peer(own[1], size)));
  };
  const int all = peers_of(0);
  const uint32_t largest = __reduce_max_sync(kAllLanes, max(own[0], own[1]));
  if (!is_stray(largest, peers_of(largest), all)) return 0;
  uint64_t strays = 0;
#pragma unroll 1
  for (int token = 0; token < kChunk; ++token) {
    strays |= static_cast<uint64_t>(is_stray(sizes[token], peers_of(sizes[token]), all)) << token;
  }
  return strays;
}

}  // namespace blocksieve::gpu
