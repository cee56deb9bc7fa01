// Int8 scores with 16-bit values, for every GPU.
#include "cuda/sm80/forward_8bit/forward.cuh"

namespace blocksieve::sm80 {

void launch_int8(const Problem& problem, const TileOrder& order, const Context& context) {
  EightBitKernels<WideValues>::launch(problem, order, context);
}

void list_int8(std::vector<KernelNeeds>& kernels) { EightBitKernels<WideValues>::list(kernels); }

}  // namespace blocksieve::sm80
