// Int8 scores with E4M3 values. This file has targets of its own, from 8.9 on, and no PTX.
#include <algorithm>
#include <array>

#include "cuda/sm80/forward_8bit/forward.cuh"

namespace blocksieve::sm80 {

bool has_fp8_kernels(int capability) {
  // Machine code serves later minor versions too.
  return std::ranges::any_of(std::array{__CUDA_ARCH_LIST__},
                             [&](int target) { return target / 100 == capability / 10 && target / 10 <= capability; });
}

void launch_fp8(const Problem& problem, const TileOrder& order, const Context& context) {
  EightBitKernels<Fp8Values>::launch(problem, order, context);
}

void list_fp8(std::vector<KernelNeeds>& kernels) { EightBitKernels<Fp8Values>::list(kernels); }

}  // namespace blocksieve::sm80
