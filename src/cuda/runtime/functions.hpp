// The driver's functions that the library calls. Driver 525, of CUDA 12.0, has them all.
#pragma once

#include <cuda.h>

#include "cuda/runtime/driver.hpp"

// With its suffix, if the driver exports it with one: # keeps cuda.h from choosing a later version.
#define BLOCKSIEVE_DRIVER_FUNCTION(member, symbol) \
  decltype(&symbol) member = reinterpret_cast<decltype(&symbol)>(driver_function(#symbol))

namespace blocksieve::gpu {

struct Driver {
  BLOCKSIEVE_DRIVER_FUNCTION(init, cuInit);
  BLOCKSIEVE_DRIVER_FUNCTION(error_string, cuGetErrorString);

  BLOCKSIEVE_DRIVER_FUNCTION(device_count, cuDeviceGetCount);
  BLOCKSIEVE_DRIVER_FUNCTION(device, cuDeviceGet);
  BLOCKSIEVE_DRIVER_FUNCTION(device_attribute, cuDeviceGetAttribute);
  BLOCKSIEVE_DRIVER_FUNCTION(device_name, cuDeviceGetName);

  BLOCKSIEVE_DRIVER_FUNCTION(retain_primary_context, cuDevicePrimaryCtxRetain);
  BLOCKSIEVE_DRIVER_FUNCTION(release_primary_context, cuDevicePrimaryCtxRelease_v2);
  BLOCKSIEVE_DRIVER_FUNCTION(current_context, cuCtxGetCurrent);
  BLOCKSIEVE_DRIVER_FUNCTION(set_current_context, cuCtxSetCurrent);
  BLOCKSIEVE_DRIVER_FUNCTION(context_id, cuCtxGetId);
  BLOCKSIEVE_DRIVER_FUNCTION(current_device, cuCtxGetDevice);

  BLOCKSIEVE_DRIVER_FUNCTION(load_library, cuLibraryLoadData);
  BLOCKSIEVE_DRIVER_FUNCTION(find_kernel, cuLibraryGetKernel);
  BLOCKSIEVE_DRIVER_FUNCTION(load_kernel, cuKernelGetFunction);
  BLOCKSIEVE_DRIVER_FUNCTION(kernel_attribute, cuKernelGetAttribute);
  BLOCKSIEVE_DRIVER_FUNCTION(set_kernel_attribute, cuKernelSetAttribute);
  BLOCKSIEVE_DRIVER_FUNCTION(exchange_capture_mode, cuThreadExchangeStreamCaptureMode);
  BLOCKSIEVE_DRIVER_FUNCTION(launch, cuLaunchKernelEx);

  BLOCKSIEVE_DRIVER_FUNCTION(create_pool, cuMemPoolCreate);
  BLOCKSIEVE_DRIVER_FUNCTION(set_pool_attribute, cuMemPoolSetAttribute);
  BLOCKSIEVE_DRIVER_FUNCTION(allocate, cuMemAllocFromPoolAsync);
  BLOCKSIEVE_DRIVER_FUNCTION(free, cuMemFreeAsync);
  BLOCKSIEVE_DRIVER_FUNCTION(copy, cuMemcpyAsync);
  BLOCKSIEVE_DRIVER_FUNCTION(set_bytes, cuMemsetD8Async);
  BLOCKSIEVE_DRIVER_FUNCTION(wait_for_stream, cuStreamSynchronize);

  BLOCKSIEVE_DRIVER_FUNCTION(create_event, cuEventCreate);
  BLOCKSIEVE_DRIVER_FUNCTION(destroy_event, cuEventDestroy_v2);
  BLOCKSIEVE_DRIVER_FUNCTION(record_event, cuEventRecord);
  BLOCKSIEVE_DRIVER_FUNCTION(wait_for_event, cuEventSynchronize);
  BLOCKSIEVE_DRIVER_FUNCTION(elapsed_time, cuEventElapsedTime);

  int version;
};

// The first call loads the driver. Throws, with the reason, if it is missing or too old.
const Driver& driver();

// Throws an Error that says what was being done.
void check(CUresult status, const char* doing);
// What the driver says of a status.
const char* meaning_of(CUresult status);

CUdevice handle_of(int32_t device);

}  // namespace blocksieve::gpu
