// What the threads of a warp do together.
#pragma once

#include <cstdint>

#include "cuda/warp/sizes.hpp"

#define BLOCKSIEVE_DEVICE __device__ __forceinline__

namespace blocksieve::gpu {

inline constexpr uint32_t kAllLanes = ~0U;

BLOCKSIEVE_DEVICE int lane_index() { return static_cast<int>(threadIdx.x % kWarp); }

// threadIdx.x, in such a way that the compiler keeps nothing that follows from it in registers between two calls.
BLOCKSIEVE_DEVICE uint32_t fresh_thread_index() {
  uint32_t thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  return thread;
}

BLOCKSIEVE_DEVICE int fresh_lane_index() { return static_cast<int>(fresh_thread_index() % kWarp); }

// Tells the compiler that all lanes hold this value, so that it and what follows from it stay in uniform registers.
BLOCKSIEVE_DEVICE int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// By all lanes: if only some call it, the warp hangs.
BLOCKSIEVE_DEVICE int warp_index() { return uniform(static_cast<int>(threadIdx.x / kWarp)); }

BLOCKSIEVE_DEVICE bool any_lane(bool holds) { return __any_sync(kAllLanes, static_cast<int>(holds)) != 0; }
BLOCKSIEVE_DEVICE bool all_lanes(bool holds) { return __all_sync(kAllLanes, static_cast<int>(holds)) != 0; }
BLOCKSIEVE_DEVICE uint32_t lanes_where(bool holds) { return __ballot_sync(kAllLanes, static_cast<int>(holds)); }

// These two reduce over each aligned run of `lanes` lanes, and give all of them the result.
template <typename Value>
BLOCKSIEVE_DEVICE Value sum_over(int lanes, Value value) {
#pragma unroll
  for (int distance = 1; distance < lanes; distance *= 2) value += __shfl_xor_sync(kAllLanes, value, distance);
  return value;
}

BLOCKSIEVE_DEVICE float max_over(int lanes, float value) {
#pragma unroll
  for (int distance = 1; distance < lanes; distance *= 2) {
    value = fmaxf(value, __shfl_xor_sync(kAllLanes, value, distance));
  }
  return value;
}

}  // namespace blocksieve::gpu
