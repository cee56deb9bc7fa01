// Memory, copies and timing.
#include <limits>
#include <map>
#include <memory>
#include <mutex>

#include "cuda/runtime/device.hpp"
#include "cuda/runtime/functions.hpp"
#include "cuda/runtime/runtime.hpp"

namespace blocksieve::gpu {
namespace {

CUdeviceptr address_of(const void* data) { return reinterpret_cast<CUdeviceptr>(data); }

// A pool of our own, which keeps what is freed: the default one gives it back at every wait, and a timed call would
// then pay for mapping its output again.
CUmemoryPool pool_of(int32_t device) {
  static std::mutex mutex;
  static std::map<int32_t, CUmemoryPool> pools;
  const std::scoped_lock lock(mutex);
  CUmemoryPool& pool = pools[device];
  if (pool != nullptr) return pool;
  CUmemPoolProps wanted{};
  wanted.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
  wanted.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  wanted.location.id = device - BLOCKSIEVE_CUDA(0);
  check(driver().create_pool(&pool, &wanted), "making a memory pool");
  cuuint64_t kept_bytes = std::numeric_limits<cuuint64_t>::max();
  check(driver().set_pool_attribute(pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept_bytes), "making a memory pool");
  return pool;
}

auto new_event() {
  CUevent event = nullptr;
  check(driver().create_event(&event, CU_EVENT_DEFAULT), "making an event");
  return std::unique_ptr<CUevent_st, decltype(Driver::destroy_event)>(event, driver().destroy_event);
}

}  // namespace

void* allocate(int32_t device, size_t bytes) {
  const DeviceScope scope(device);
  CUdeviceptr address = 0;
  if (bytes > 0) check(driver().allocate(&address, bytes, pool_of(device), nullptr), "allocating GPU memory");
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr): the driver's addresses are integers
}

void release(int32_t device, void* data) {
  const DeviceScope scope(device);
  if (data != nullptr) check(driver().free(address_of(data), nullptr), "freeing GPU memory");
}

void copy(int32_t device, void* to, const void* from, size_t bytes, void* stream) {
  const DeviceScope scope(device);
  auto* const queue = static_cast<CUstream>(stream);
  if (bytes > 0) check(driver().copy(address_of(to), address_of(from), bytes, queue), "copying");
  check(driver().wait_for_stream(queue), "waiting for the GPU");
}

void clear(void* data, size_t bytes, void* stream) {
  check(driver().set_bytes(address_of(data), 0, bytes, static_cast<CUstream>(stream)), "clearing GPU memory");
}

double time(int32_t device, void (&work)(void*), void* argument) {
  const DeviceScope scope(device);
  const auto start = new_event();
  const auto stop = new_event();
  check(driver().record_event(start.get(), nullptr), "recording an event");
  work(argument);
  check(driver().record_event(stop.get(), nullptr), "recording an event");
  check(driver().wait_for_event(stop.get()), "waiting for the GPU");
  float milliseconds = 0;
  check(driver().elapsed_time(&milliseconds, start.get(), stop.get()), "reading a time");
  return milliseconds / 1e3;
}

}  // namespace blocksieve::gpu
