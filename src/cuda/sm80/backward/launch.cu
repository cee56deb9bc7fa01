// Chooses and launches the shapes of the portable backward kernel.
#include "cuda/common/attention.hpp"
#include "cuda/runtime/launch.cuh"
#include "cuda/sm80/backward/backward.cuh"

namespace blocksieve::sm80 {
namespace {

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1) sm80_backward(const __grid_constant__ BackwardArguments args) {
  extern __shared__ __align__(128) std::byte memory[];
  BackwardTile<Config>(args, *reinterpret_cast<Config::SharedMemory*>(memory)).run();
}

using Kernel = gpu::Kernel<BackwardArguments>;

template <typename Element, Side kSide, int kDim, int kRows, int kBands, int kStep>
Kernel kernel_of() {
  using Config = BackwardConfig<Element, kSide, kDim, kRows, kBands, kStep>;
  return Kernel::of<Config>(sm80_backward<Config>);
}

// These fit every GPU and every block, and have dropout and ALiBi.
template <typename Element, Side kSide>
Kernel small_shape(int dim) {
  if (dim > 128) return kernel_of<Element, kSide, 256, 32, 1, 16>();
  return dim > 64 ? kernel_of<Element, kSide, 128, 64, 1, 32>() : kernel_of<Element, kSide, 64, 64, 1, 64>();
}

template <Side kSide>
Kernel small_kernel(int32_t dtype, int dim) {
  return dtype == BLOCKSIEVE_FLOAT16 ? small_shape<__half, kSide>(dim) : small_shape<__nv_bfloat16, kSide>(dim);
}

template <typename Element>
Kernel shape_for_keys(int dim, int rows, int shared_bytes) {
  if (dim <= 64 && rows == 128) return kernel_of<Element, Side::kKeys, 64, 128, 2, 64>();
  if (dim > 64 && dim <= 128) {
    // Each shape takes the longest step that fits.
    for (const Kernel& tall :
         {kernel_of<Element, Side::kKeys, 128, 128, 2, 64>(), kernel_of<Element, Side::kKeys, 128, 128, 2, 16>()}) {
      if (rows == 128 && tall.needs.shared_bytes <= shared_bytes) return tall;
    }
    // Its four warps keep an SM busy only if that holds two such CTAs.
    for (const Kernel& narrow :
         {kernel_of<Element, Side::kKeys, 128, 64, 2, 64>(), kernel_of<Element, Side::kKeys, 128, 64, 2, 32>()}) {
      if (2 * narrow.needs.shared_bytes < shared_bytes) return narrow;
    }
  }
  return small_shape<Element, Side::kKeys>(dim);
}

Kernel kernel_for_keys(int32_t dtype, int dim, int rows, int shared_bytes) {
  return (dtype == BLOCKSIEVE_FLOAT16 ? shape_for_keys<__half> : shape_for_keys<__nv_bfloat16>)(dim, rows,
                                                                                                shared_bytes);
}

Kernel kernel_for_keys(const Backward& pass, int shared_bytes) {
  if (pass.modifiers.any()) return small_kernel<Side::kKeys>(pass.q.dtype, pass.dim);
  return kernel_for_keys(pass.q.dtype, pass.dim, gpu::tile_rows(pass, Side::kKeys), shared_bytes);
}

}  // namespace

gpu::BackwardLayout backward_layout(const Backward& pass, int shared_bytes) {
  // Atomics take four floats from 9.0 on. A GPU that is given less shared memory than it has stands in for an older
  // one.
  const gpu::DeviceFacts& device = gpu::facts(pass.q.device);
  const bool adds_four = device.capability >= 90 && shared_bytes >= device.shared_bytes;
  return {.key_rows = kernel_for_keys(pass, shared_bytes).rows,
          .sums_dq = gpu::may_sum_dq(pass),
          .pads_in_front = false,
          .dq_run = adds_four ? gpu::SumRun::kFour : gpu::SumRun::kOne};
}

void launch_backward(const gpu::BackwardSetup& setup, int shared_bytes, const Context& context) {
  const Backward& pass = setup.pass;
  BackwardArguments arguments{.rows = {pass.k, pass.v},
                              .columns = {pass.q, pass.d_out},
                              .results = {setup.dv, setup.dk},
                              .shared_dq = setup.dq,
                              .sweep = setup.keys,
                              .statistics = setup.statistics,
                              .scale_in_base_two = setup.scale_in_base_two,
                              .modifiers = pass.modifiers};
  gpu::launch(kernel_for_keys(pass, shared_bytes), arguments.sweep.tiling.count(), context, arguments);
  if (setup.dq.sums != nullptr) return;

  const Kernel kernel = small_kernel<Side::kQueries>(pass.q.dtype, pass.dim);
  std::swap(arguments.rows, arguments.columns);
  arguments.results[1] = setup.dq;
  arguments.sweep = gpu::Sweep::of_queries(pass, kernel.rows);
  gpu::launch(kernel, arguments.sweep.tiling.count(), context, arguments);
}

void list_backward(std::vector<KernelNeeds>& kernels, int shared_bytes) {
  gpu::list_choices(kernels, kMaxDim,
                    [&](int32_t dtype, int dim, int rows) { return kernel_for_keys(dtype, dim, rows, shared_bytes); });
  for (const auto small : {small_kernel<Side::kKeys>, small_kernel<Side::kQueries>}) {
    gpu::list_choices(kernels, kMaxDim, [&](int32_t dtype, int dim, int /*rows*/) { return small(dtype, dim); });
  }
}

}  // namespace blocksieve::sm80
