// The C ABI: the machine, and a GPU for programs that have no CUDA runtime of their own.
#include "api/boundary.hpp"
#include "cpu/cpu.hpp"
#include "cuda/common/device.hpp"

using namespace blocksieve;

blocksieve_status blocksieve_cpu_isa(const char** name) {
  return api::guarded([&] { api::required("name", name) = cpu::isa_name(); });
}

blocksieve_status blocksieve_cuda_device_count(int32_t* count) {
  return api::guarded([&] { api::required("count", count) = gpu::device_count(); });
}

blocksieve_status blocksieve_cuda_describe(int32_t device, blocksieve_cuda_device_info* info) {
  return api::guarded([&] {
    const size_t size = std::min(api::required("info", info).size, sizeof(*info));
    blocksieve_cuda_device_info known = gpu::describe(device);
    known.size = size;
    std::memcpy(info, &known, size);
  });
}

blocksieve_status blocksieve_cuda_allocate(int32_t device, size_t bytes, void** data) {
  return api::guarded([&] {
    void*& result = api::required("data", data);
    result = gpu::allocate(device, bytes);
  });
}

blocksieve_status blocksieve_cuda_free(int32_t device, void* data) {
  return api::guarded([&] { gpu::release(device, data); });
}

blocksieve_status blocksieve_cuda_copy(int32_t device, void* to, const void* from, size_t bytes) {
  return api::guarded([&] { gpu::copy(device, to, from, bytes, nullptr); });
}

blocksieve_status blocksieve_cuda_time(int32_t device, void (*work)(void*), void* argument, double* seconds) {
  return api::guarded(
      [&] { api::required("seconds", seconds) = gpu::time(device, api::required("work", work), argument); });
}
