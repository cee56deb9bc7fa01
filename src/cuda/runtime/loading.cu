#include <map>
#include <mutex>

#include "cuda/runtime/loading.hpp"
#include "cuda/runtime/runtime.hpp"

namespace blocksieve::gpu {
namespace {

// It has the targets of the small kernels that every back end needs.
__global__ void loading_probe() {}

}  // namespace

std::string why_kernels_do_not_load(int32_t device) {
  static std::mutex mutex;
  static std::map<int32_t, std::string> reasons;
  const std::scoped_lock lock(mutex);
  if (const auto known = reasons.find(device); known != reasons.end()) return known->second;
  const DeviceScope scope(device);
  cudaFuncAttributes unused{};
  const cudaError_t status = cudaFuncGetAttributes(&unused, loading_probe);
  const std::string reason = why_no_code(status);
  if (reason.empty()) check(status, "loading the kernels");
  return reasons[device] = reason;
}

}  // namespace blocksieve::gpu
