// What code that is shared by the host and the GPU needs.
#pragma once

#include <bit>
#include <cstdint>

#ifdef __CUDACC__
#define BLOCKSIEVE_HOST_DEVICE __host__ __device__ __forceinline__
#else
#define BLOCKSIEVE_HOST_DEVICE inline
#endif

namespace blocksieve {

template <typename Int>
BLOCKSIEVE_HOST_DEVICE constexpr Int ceil_div(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

BLOCKSIEVE_HOST_DEVICE int count_bits(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __popc(word);
#else
  return std::popcount(word);
#endif
}

// `word` is not zero.
BLOCKSIEVE_HOST_DEVICE int lowest_bit(uint32_t word) {
#ifdef __CUDA_ARCH__
  return __ffs(static_cast<int>(word)) - 1;
#else
  return std::countr_zero(word);
#endif
}

}  // namespace blocksieve
