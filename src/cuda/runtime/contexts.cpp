// Finds the GPUs, and makes one current.
#include <mutex>
#include <set>

#include "core/error.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/runtime/functions.hpp"
#include "cuda/runtime/runtime.hpp"

namespace blocksieve::gpu {
namespace {

DeviceFacts read_facts(CUdevice handle) {
  const auto attribute = [handle](CUdevice_attribute which) {
    int value = 0;
    check(driver().device_attribute(&value, which, handle), "reading the GPU's properties");
    return value;
  };
  return {.capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                        attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR),
          .multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT),
          .l2_bytes = attribute(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE),
          .shared_bytes = attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)};
}

struct Devices {
  std::vector<CUdevice> handles;
  std::vector<DeviceFacts> facts;

  Devices() {
    if (const CUresult status = driver().init(0); status != CUDA_SUCCESS) {
      throw Error(BLOCKSIEVE_UNSUPPORTED, text("no usable GPU: ", meaning_of(status)));
    }
    int count = 0;
    check(driver().device_count(&count), "counting the GPUs");
    for (int index = 0; index < count; ++index) {
      check(driver().device(&handles.emplace_back(), index), "counting the GPUs");
      facts.push_back(read_facts(handles.back()));
    }
  }
};

const Devices& devices() {
  static const Devices found;
  return found;
}

// The first reference is kept for good, as the CUDA runtime keeps its own. Later calls still take one, since that
// revives a context that the program has reset.
CUcontext primary_context(CUdevice handle) {
  static std::mutex mutex;
  static std::set<CUdevice> kept;
  const std::scoped_lock lock(mutex);
  CUcontext context = nullptr;
  check(driver().retain_primary_context(&context, handle), "choosing the GPU");
  if (!kept.insert(handle).second) check(driver().release_primary_context(handle), "choosing the GPU");
  return context;
}

// A context stays current after the program has reset it, and only loses its id.
bool has_live_context_on(CUdevice handle) {
  CUdevice current{};
  unsigned long long id = 0;
  return driver().current_device(&current) == CUDA_SUCCESS && current == handle &&
         driver().context_id(nullptr, &id) == CUDA_SUCCESS;
}

}  // namespace

const std::vector<DeviceFacts>& all_facts() { return devices().facts; }

CUdevice handle_of(int32_t device) {
  facts(device);
  return devices().handles[device - BLOCKSIEVE_CUDA(0)];
}

blocksieve_cuda_device_info describe(int32_t device) {
  const DeviceFacts& known = facts(device);
  blocksieve_cuda_device_info info{};
  check(driver().device_name(info.name, sizeof(info.name) - 1, handle_of(device)), "reading the GPU's properties");
  info.capability = known.capability;
  info.multiprocessors = known.multiprocessors;
  info.runtime_version = CUDA_VERSION;
  info.driver_version = driver().version;
  return info;
}

// A context that the caller has on this device stays current, since its memory and its streams belong to that one.
DeviceScope::DeviceScope(int32_t device) {
  const CUdevice wanted = handle_of(device);
  if (has_live_context_on(wanted)) return;
  CUcontext outer = nullptr;
  check(driver().current_context(&outer), "choosing the GPU");
  check(driver().set_current_context(primary_context(wanted)), "choosing the GPU");
  outer_ = outer;
  restore_ = [](void* context) { driver().set_current_context(static_cast<CUcontext>(context)); };
}

}  // namespace blocksieve::gpu
