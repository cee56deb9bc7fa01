// Defining a kernel, and sharing any number of items among its threads.
#pragma once

#include <cstdint>

#include "cuda/runtime/kernel.hpp"
#include "cuda/warp/warp.cuh"

// The host finds a kernel by its name alone, so these hold the device to the parameters that the host will pass.
#define BLOCKSIEVE_CHECK_KERNEL(kernel, name) static_assert(decltype(kernel)::kFits<decltype(name)>)
#define BLOCKSIEVE_TYPE_OF_KERNEL(name, ...) , decltype(name)

// `DEFINE(name, values...)` defines one kernel of the list.
#define BLOCKSIEVE_DEFINE_KERNELS(family, LIST, DEFINE) \
  LIST(DEFINE) static_assert(::blocksieve::gpu::kAllFit<decltype(family)::Member LIST(BLOCKSIEVE_TYPE_OF_KERNEL)>)

namespace blocksieve::gpu {

template <typename Member, typename... Functions>
inline constexpr bool kAllFit = (Member::template kFits<Functions> && ...);

// By a kernel that did not start early, or has waited: so no more than two run at a time.
BLOCKSIEVE_DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

// In a kernel that starts early, which hides its launch. Ahead of this call a thread may not write what the
// kernel before it uses, nor read what that writes. The kernel after it may then start. Code for an older target is
// never started early.
BLOCKSIEVE_DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
  let_next_kernel_start();
#endif
}

// Calls `work(item)` for every item, each on `group` neighbouring threads.
template <typename Work>
__device__ void for_each_group(int64_t items, int group, const Work& work) {
  const int64_t step = int64_t{gridDim.x} * blockDim.x / group;
  for (int64_t item = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) / group; item < items; item += step) work(item);
}

template <typename Work>
__device__ void for_each_thread(int64_t items, const Work& work) {
  for_each_group(items, 1, work);
}

// The compiler knows that all lanes have the same item, and keeps what follows from it in uniform registers.
template <typename Work>
__device__ void for_each_warp(int64_t items, const Work& work) {
  const int64_t warps = blockDim.x / kWarp;
  for (int64_t item = blockIdx.x * warps + warp_index(); item < items; item += gridDim.x * warps) work(item);
}

}  // namespace blocksieve::gpu
