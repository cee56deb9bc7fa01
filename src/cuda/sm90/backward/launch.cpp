#include "cuda/common/tokens/format.hpp"
#include "cuda/sm90/backward/backward.hpp"

namespace blocksieve::sm90 {
namespace {

using BackwardKernel = gpu::AttentionKernel<BackwardArguments>;

BackwardKernel backward_kernel(Side side, int32_t dtype, int dim, int rows, bool modified) {
  return {kBackward, dtype, side, gpu::width_for(dim), rows, modified ? BackwardKind::kModified : BackwardKind::kPlain};
}

BackwardKernel fused_kernel(int32_t dtype) {
  return {kBackward, dtype, Side::kKeys, kWidestKernel, kConsumers * kConsumerRows, BackwardKind::kFused};
}

}  // namespace

void launch_backward(const gpu::BackwardSetup& setup, const BackwardPlans& plans, const Context& context) {
  const Backward& pass = setup.pass;
  BackwardArguments arguments{.rows = {map_rows(pass.k, kChunk), map_rows(pass.v, kChunk)},
                              .columns = {map_chunks(pass.q), map_chunks(pass.d_out)},
                              .results = {setup.dk, setup.dv},
                              .shared_dq = setup.dq,
                              .statistics = setup.statistics,
                              .plan = plans.keys,
                              .scale_in_base_two = setup.scale_in_base_two,
                              .modifiers = pass.modifiers,
                              .pooled = pass.pooled,
                              .d_biases = setup.d_biases};
  const auto kernel_for = [&](Side side) {
    return backward_kernel(side, pass.q.dtype, pass.dim, arguments.plan.sweep.tiling.rows(), is_modified(pass));
  };
  const BackwardKernel for_keys = plans.queries ? kernel_for(Side::kKeys) : fused_kernel(pass.q.dtype);
  for_keys.launch(arguments.plan.ctas, context, arguments, true);
  if (!plans.queries) return;

  arguments.rows[0] = map_rows(pass.q, kChunk);
  arguments.rows[1] = map_rows(pass.d_out, kChunk);
  arguments.columns[0] = map_chunks(pass.k);
  arguments.columns[1] = map_chunks(pass.v);
  arguments.results[0] = setup.dq;
  arguments.plan = *plans.queries;
  kernel_for(Side::kQueries).launch(arguments.plan.ctas, context, arguments, true);
}

void list_backward(std::vector<KernelNeeds>& kernels) {
  for (const Side side : {Side::kKeys, Side::kQueries}) {
    const int only_rows = side == Side::kKeys ? kChunk : 2 * kChunk;
    gpu::list_choices(kernels, kMaxDim, [&](int32_t dtype, int dim, int rows) {
      return backward_kernel(side, dtype, dim, dim > kWidestKernel ? only_rows : rows, false);
    });
    gpu::list_choices(kernels, kWidestKernel, [&](int32_t dtype, int dim, int /*rows*/) {
      return backward_kernel(side, dtype, dim, only_rows, true);
    });
  }
  for (const int32_t dtype : {BLOCKSIEVE_BFLOAT16, BLOCKSIEVE_FLOAT16}) kernels.push_back(fused_kernel(dtype).needs);
}

}  // namespace blocksieve::sm90
