#include "cuda/common/launch.cuh"
#include "cuda/sm90/backward_consumer.cuh"
#include "cuda/sm90/backward_producer.cuh"
#include "cuda/sm90/shapes.cuh"
#include "cuda/sm90/tensor_map.hpp"

namespace blocksieve::sm90 {
namespace {

using Budget = Registers<240>;

template <typename Config>
__global__ void __launch_bounds__(kThreads, 1) differentiate(const __grid_constant__ BackwardArguments arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<BackwardMemory<Config>*>(memory);
  shared.init();
  const int warp = gpu::warp_index();
  if (warp < kConsumerWarps) {
    Budget::give();
    if (warp < Config::kPipelines && is_elected()) {
      BackwardProducer<Config>(arguments, shared, Config::kPipelines == 1 ? 0 : warp).run();
    }
  } else {
    Budget::take();
    BackwardConsumer<Config>(arguments, shared, warp - kConsumerWarps).run();
  }
}

using Kernel = gpu::Kernel<BackwardArguments>;

template <Side kSide>
struct Kernels {
  template <typename Element, int kDim, int kRows>
  using Config = BackwardConfig<kSide, Element, kDim, kRows>;

  static Kernel choose(int32_t dtype, int dim, int rows) {
    return with_shape<Config>(dtype, dim, rows, []<typename Chosen>(std::type_identity<Chosen>) {
      return Kernel::of<Chosen>(differentiate<Chosen>);
    });
  }

  static void launch(const Backward& pass, const BackwardArguments& arguments, const Context& context) {
    gpu::launch(choose(pass.q.dtype, pass.dim, arguments.plan.sweep.tiling.rows()), arguments.plan.ctas, context,
                arguments, gpu::facts(pass.q.device).driver_version >= kFirstDriverForEarlyStart);
  }
};

}  // namespace

void launch_backward(const gpu::BackwardSetup& setup, const BackwardPlans& plans, const Context& context) {
  const Backward& pass = setup.pass;
  const BackwardArguments of_keys{.rows = {map_rows(pass.k, kChunk), map_rows(pass.v, kChunk)},
                                  .columns = {map_chunks(pass.q), map_chunks(pass.d_out)},
                                  .results = {setup.dk, setup.dv},
                                  .statistics = setup.statistics,
                                  .plan = plans.keys,
                                  .scale_in_base_two = setup.scale_in_base_two};
  Kernels<Side::kKeys>::launch(pass, of_keys, context);
  const BackwardArguments of_queries{.rows = {map_rows(pass.q, kChunk), map_rows(pass.d_out, kChunk)},
                                     .columns = {map_chunks(pass.k), map_chunks(pass.v)},
                                     .results = {setup.dq, setup.dq},
                                     .statistics = setup.statistics,
                                     .plan = plans.queries,
                                     .scale_in_base_two = setup.scale_in_base_two};
  Kernels<Side::kQueries>::launch(pass, of_queries, context);
}

void list_backward(std::vector<KernelNeeds>& kernels) {
  gpu::list_choices(kernels, kWidestKernel, Kernels<Side::kKeys>::choose);
  gpu::list_choices(kernels, kWidestKernel, Kernels<Side::kQueries>::choose);
}

}  // namespace blocksieve::sm90
