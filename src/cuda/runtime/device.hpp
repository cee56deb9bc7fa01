// GPUs and their memory, for code that includes no CUDA header. A `device` is BLOCKSIEVE_CUDA(index).
#pragma once

#include <cstddef>
#include <cstdint>

#include "blocksieve.h"

namespace blocksieve::gpu {

// Throws, with the reason, where there is none.
int device_count();
blocksieve_cuda_device_info describe(int32_t device);

void* allocate(int32_t device, size_t bytes);
void release(int32_t device, void* data);
// Waits for the copy.
void copy(int32_t device, void* to, const void* from, size_t bytes, void* stream);
double time(int32_t device, void (&work)(void*), void* argument);

}  // namespace blocksieve::gpu
