// In a build with no CUDA compiler, everything that needs a GPU says so.
#include "core/error.hpp"
#include "cuda/runtime/device.hpp"
#include "cuda/select/masks.hpp"
#include "cuda/video/operations.hpp"

namespace blocksieve::gpu {
namespace {

[[noreturn]] void refuse() {
  throw Error(BLOCKSIEVE_UNSUPPORTED,
              "this build of Blocksieve is CPU-only; build it with nvcc on the PATH to use a GPU");
}

}  // namespace

int device_count() { refuse(); }
blocksieve_cuda_device_info describe(int32_t /*device*/) { refuse(); }
void* allocate(int32_t /*device*/, size_t /*bytes*/) { refuse(); }
void release(int32_t /*device*/, void* /*data*/) { refuse(); }
void copy(int32_t /*device*/, void* /*to*/, const void* /*from*/, size_t /*bytes*/, void* /*stream*/) { refuse(); }
double time(int32_t /*device*/, void (& /*work*/)(void*), void* /*argument*/) { refuse(); }
const MaskOperations& mask_operations() { refuse(); }
const TokenOperations& token_operations() { refuse(); }

}  // namespace blocksieve::gpu
