#include "cuda/runtime/functions.hpp"

#include "core/error.hpp"

namespace blocksieve::gpu {
namespace {

// Before the table is filled, so that an old driver is told by its version and not by a function that it lacks.
int checked_version() {
  BLOCKSIEVE_DRIVER_FUNCTION(read_version, cuDriverGetVersion);
  int version = 0;
  read_version(&version);
  // Machine code runs on every driver of its toolkit's major version.
  if (constexpr int kMajor = CUDA_VERSION / 1000; version / 1000 < kMajor) {
    throw Error(BLOCKSIEVE_UNSUPPORTED,
                text("no usable GPU: the driver version is insufficient: it is for CUDA ", version / 1000, ".",
                     version % 1000 / 10, ", and this build needs ", kMajor, ".0 or later"));
  }
  return version;
}

}  // namespace

const Driver& driver() {
  static const Driver table = [] {
    const int version = checked_version();
    return Driver{.version = version};
  }();
  return table;
}

const char* meaning_of(CUresult status) {
  const char* meaning = nullptr;
  return driver().error_string(status, &meaning) == CUDA_SUCCESS ? meaning : "an unknown error";
}

void check(CUresult status, const char* doing) {
  switch (status) {
    case CUDA_SUCCESS:
      return;
    case CUDA_ERROR_NO_BINARY_FOR_GPU:
    case CUDA_ERROR_NOT_FOUND:  // of a kernel, in a module that has no code for the GPU
      throw Error(BLOCKSIEVE_UNSUPPORTED, "this build has no kernels for this GPU's compute capability");
    case CUDA_ERROR_INVALID_IMAGE:
    case CUDA_ERROR_INVALID_PTX:
    case CUDA_ERROR_JIT_COMPILATION_DISABLED:
    case CUDA_ERROR_JIT_COMPILER_NOT_FOUND:
    case CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
      throw Error(BLOCKSIEVE_UNSUPPORTED,
                  text("the driver cannot compile or load this build's kernels for this GPU: ", meaning_of(status)));
    default:
      throw Error(status == CUDA_ERROR_OUT_OF_MEMORY ? BLOCKSIEVE_OUT_OF_MEMORY : BLOCKSIEVE_CUDA_ERROR,
                  text("CUDA failed while ", doing, ": ", meaning_of(status)));
  }
}

}  // namespace blocksieve::gpu
