// Chooses and launches the shapes of the portable backward kernel.
#include "cuda/common/tokens/format.hpp"
#include "cuda/sm80/common/kernels.hpp"

namespace blocksieve::sm80 {
namespace {

struct BackwardKernel : gpu::AttentionKernel<BackwardArguments> {
  int rows;  // of a tile

  BackwardKernel(int32_t dtype, Side side, int dim, int tile_rows, int bands, int step)
      : AttentionKernel(kBackward, dtype, side, dim, tile_rows, bands, step), rows(tile_rows) {}
};

// These fit every GPU and every block, and have dropout, ALiBi and pooled keys.
BackwardKernel small_kernel(Side side, int32_t dtype, int dim) {
  if (dim > 128) return {dtype, side, 256, 32, 1, 16};
  return {dtype, side, gpu::width_for(dim), 64, 1, dim > 64 ? 32 : 64};
}

BackwardKernel kernel_for_keys(int32_t dtype, int dim, int rows, int shared_bytes) {
  if (dim <= 64 && rows == 128) return {dtype, Side::kKeys, 64, 128, 2, 64};
  if (dim > 64 && dim <= 128) {
    // Each shape takes the longest step that fits.
    for (const int step : {64, 16}) {
      const BackwardKernel tall(dtype, Side::kKeys, 128, 128, 2, step);
      if (rows == 128 && tall.needs.shared_bytes <= shared_bytes) return tall;
    }
    // Its four warps keep an SM busy only if that holds two such CTAs.
    for (const int step : {64, 32}) {
      const BackwardKernel narrow(dtype, Side::kKeys, 128, 64, 2, step);
      if (2 * narrow.needs.shared_bytes < shared_bytes) return narrow;
    }
  }
  return small_kernel(Side::kKeys, dtype, dim);
}

BackwardKernel kernel_for_keys(const Backward& pass, int shared_bytes) {
  if (pass.modifiers.any() || pass.pooled.any()) return small_kernel(Side::kKeys, pass.q.dtype, pass.dim);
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
                              .modifiers = pass.modifiers,
                              .pooled = pass.pooled,
                              .d_biases = setup.d_biases};
  kernel_for_keys(pass, shared_bytes).launch(arguments.sweep.tiling.count(), context, arguments);
  if (setup.dq.sums != nullptr) return;

  const BackwardKernel kernel = small_kernel(Side::kQueries, pass.q.dtype, pass.dim);
  std::swap(arguments.rows, arguments.columns);
  arguments.results[1] = setup.dq;
  arguments.sweep = gpu::Sweep::of_queries(pass, kernel.rows);
  kernel.launch(arguments.sweep.tiling.count(), context, arguments);
}

void list_backward(std::vector<KernelNeeds>& kernels, int shared_bytes) {
  gpu::list_choices(kernels, kMaxDim,
                    [&](int32_t dtype, int dim, int rows) { return kernel_for_keys(dtype, dim, rows, shared_bytes); });
  for (const Side side : {Side::kKeys, Side::kQueries}) {
    gpu::list_choices(kernels, kMaxDim,
                      [&](int32_t dtype, int dim, int /*rows*/) { return small_kernel(side, dtype, dim); });
  }
}

}  // namespace blocksieve::sm80
