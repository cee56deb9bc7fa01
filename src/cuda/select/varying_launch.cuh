// Launching a kernel whose dynamic shared memory varies from call to call.
#pragma once

#include "cuda/common/launch.cuh"

namespace blocksieve::gpu {

// `most_bytes` is the same for all launches of a kernel. Its limit is global, so lowering it could fail the launch of
// another thread, or of a captured graph.
template <typename... Parameters, typename... Arguments>
void launch_varying(void (*kernel)(Parameters...), const Grid& grid, int most_bytes, const Context& context,
                    const Arguments&... arguments) {
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, most_bytes),
        "reserving shared memory");
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(grid.ctas);
  config.blockDim = dim3(grid.threads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = static_cast<cudaStream_t>(context.stream);
  check(cudaLaunchKernelEx(&config, kernel, arguments...), "launching a kernel");
}

}  // namespace blocksieve::gpu
