// GPUs, as the kernels' host code uses them. A `device` is BLOCKSIEVE_CUDA(index).
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace blocksieve::gpu {

struct DeviceFacts {
  int capability;  // 10 * major + minor
  int multiprocessors;
  int l2_bytes;
  int shared_bytes;  // the most that a CTA may ask for
};

// Throws, with the reason, if there is no usable GPU. Makes no context.
const std::vector<DeviceFacts>& all_facts();
// Throws too if there is no such device.
const DeviceFacts& facts(int32_t device);

// Empty if they load. Only the driver can tell whether it will compile PTX, so the first call for a device asks it.
std::string why_kernels_do_not_load(int32_t device);
// Throws an Error that is BLOCKSIEVE_UNSUPPORTED if they do not.
void load_probe(int32_t device);

// Makes a device current, and afterwards gives the thread back the context that it had.
class DeviceScope {
 public:
  explicit DeviceScope(int32_t device);
  ~DeviceScope() {
    if (restore_ != nullptr) restore_(outer_);
  }
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  void (*restore_)(void* context) = nullptr;
  void* outer_ = nullptr;
};

// Queues the writing of zeros, within a DeviceScope.
void clear(void* data, size_t bytes, void* stream);

}  // namespace blocksieve::gpu
