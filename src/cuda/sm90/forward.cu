#include "cuda/common/launch.cuh"
#include "cuda/sm90/consumer.cuh"
#include "cuda/sm90/producer.cuh"
#include "cuda/sm90/tensor_map.hpp"

namespace blocksieve::sm90 {
namespace {

constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;
// Older drivers cannot capture an early start in a CUDA graph.
constexpr int kFirstDriverForEarlyStart = 12030;

template <typename Config>
__global__ void __launch_bounds__(kThreads, 1) attend(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<SharedMemory<Config>*>(memory);
  shared.init();
  const int warp = gpu::warp_index();
  if (warp < kConsumerWarps) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" : : "n"(kProducerRegisters));
    if (warp < Config::kPipelines && is_elected()) {
      Producer<Config>(arguments, shared, Config::kPipelines == 1 ? 0 : warp).run();
    }
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" : : "n"(kConsumerRegisters));
    consume(arguments, shared, warp - kConsumerWarps);
  }
}

struct Kernel {
  void (*function)(Arguments);
  int shared_bytes;
};

template <typename Config>
constexpr Kernel kKernel{attend<Config>, sizeof(SharedMemory<Config>)};

template <typename Element>
Kernel choose_kernel(int dim, int rows) {
  if (dim <= 64) return rows == 64 ? kKernel<Config<Element, 64, 64>> : kKernel<Config<Element, 64, 128>>;
  return rows == 64 ? kKernel<Config<Element, 128, 64>> : kKernel<Config<Element, 128, 128>>;
}

}  // namespace

void launch_forward(const Problem& problem, const Plan& plan, const Context& context) {
  const gpu::DeviceFacts& device = gpu::facts(problem.q.device);
  const Visibility& rules = problem.visibility;
  const int64_t head_bytes = int64_t{rules.kv_tokens} * problem.dim * 2 * element_bytes(problem.k.dtype);
  const Arguments arguments{
      .q = map_rows(problem.q, plan.tiling.rows),
      .k = rules.kv_tokens > 0 ? map_chunks(problem.k) : CUtensorMap{},
      .v = rules.kv_tokens > 0 ? map_chunks(problem.v) : CUtensorMap{},
      .out = map_rows(problem.out, gpu::kWarpRows),
      .lse = problem.lse,
      .rules = rules,
      .plan = plan,
      .heads_per_kv_head = static_cast<int>(problem.heads / problem.kv_heads),
      .scale = gpu::Scale::of(problem),
      .staggered = plan.tiling.rows == kConsumerRows && !rules.causal && 2 * head_bytes > device.l2_bytes};
  const Kernel kernel = problem.q.dtype == BLOCKSIEVE_FLOAT16
                            ? choose_kernel<__half>(problem.dim, plan.tiling.rows)
                            : choose_kernel<__nv_bfloat16>(problem.dim, plan.tiling.rows);
  const gpu::Grid grid{.ctas = plan.ctas,
                       .threads = kThreads,
                       .shared_bytes = kernel.shared_bytes,
                       .starts_early = device.driver_version >= kFirstDriverForEarlyStart};
  gpu::launch(kernel.function, grid, context, arguments);
}

}  // namespace blocksieve::sm90
