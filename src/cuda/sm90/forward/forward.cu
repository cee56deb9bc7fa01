#include "cuda/runtime/launch.cuh"
#include "cuda/sm90/common/tensor_map.hpp"
#include "cuda/sm90/forward/consumer.cuh"
#include "cuda/sm90/forward/producer.cuh"
#include "cuda/sm90/forward/scheduler.cuh"

namespace blocksieve::sm90 {
namespace {

using Budget = RegisterBudget<232>;

template <typename Config>
__global__ void __launch_bounds__(kThreads, 1) sm90_forward(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<ForwardMemory<Config>*>(memory);
  shared.init();
  const int warp = gpu::warp_index();
  if (warp < kConsumerWarps) {
    Budget::shrink();
    const int pipeline = Config::kPipelines == 1 ? 0 : warp % Config::kPipelines;
    if (warp < Config::kPipelines) {
      if (is_elected()) Producer<Config>(arguments, shared, pipeline).run();
    } else if (warp < 2 * Config::kPipelines) {
      if (is_elected()) TileScheduler<Config>(arguments, shared, pipeline).run();
    }
  } else {
    Budget::grow();
    consume(arguments, shared, warp - kConsumerWarps);
  }
}

gpu::Kernel<Arguments> choose_kernel(int32_t dtype, int dim, int rows) {
  return with_shape<ForwardConfig>(dtype, dim, rows, []<typename Config>(std::type_identity<Config>) {
    return gpu::Kernel<Arguments>::of<Config>(sm90_forward<Config>);
  });
}

}  // namespace

void launch_forward(const Problem& problem, const Plan& plan, const Context& context) {
  const gpu::DeviceFacts& device = gpu::facts(problem.q.device);
  const Visibility& rules = problem.visibility;
  const int rows = plan.sweep.tiling.rows();
  const int64_t head_bytes = int64_t{rules.kv_tokens} * problem.dim * 2 * element_bytes(problem.k.dtype);
  const bool sees_whole_rows = rules.left == kUnbounded && rules.right == kUnbounded && rules.streaming.enabled == 0;
  const Arguments arguments{.q = map_rows(problem.q, rows),
                            .k = problem.has_keys() ? map_chunks(problem.k) : CUtensorMap{},
                            .v = problem.has_keys() ? map_chunks(problem.v) : CUtensorMap{},
                            .out = map_rows(problem.out, gpu::kWarpRows),
                            .out_rows = problem.out,
                            .lse = problem.lse,
                            .plan = plan,
                            .scale = gpu::Scale::of(problem),
                            .chunks = problem.chunks,
                            .staggered = rows == kConsumerRows && sees_whole_rows && 2 * head_bytes > device.l2_bytes,
                            .most_workers = pipelines_for(rows) * device.multiprocessors};
  gpu::launch(choose_kernel(problem.q.dtype, problem.dim, rows), plan.ctas, context, arguments,
              device.driver_version >= kFirstDriverForEarlyStart);
}

void list_forward(std::vector<KernelNeeds>& kernels) { gpu::list_choices(kernels, kWidestKernel, choose_kernel); }

}  // namespace blocksieve::sm90
