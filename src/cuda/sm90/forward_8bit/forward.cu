// The forward pass in 8 bits on Hopper. Tasks, stages and barriers are as in forward/forward.cu, but the consumers take
// no turns. For each stage j:
//
//   Sj = Q Kj^T in int8      Pj = exp2(Sj - max Sj) in uint8      O += exp2(max Sj - m) Pj Vj in float
//
// Roles
//   forward/scheduler.cuh   one warp         the 16-bit kernel's, with one pass
//   forward/gatherer.cuh    one warp         likewise
//   producer.cuh            one thread       loads Q, and each stage's K, V and reaches into one slot of a ring
//   consumer.cuh            two warpgroups   64 queries each; they quantise Q themselves
//
// Schedule, where Oj is the product of Pj and Vj:
//
//   scheduler       task 0 1 2   task' 0' 1' 2' ...
//   producer             Q KV0 KV1 KV2   Q' KV0' ...
//   each consumer          quantise Q, S0 P0 O0, S1 P1 O1, S2 P2 O2, quantise Q', store out, S0' ...
//
// A slot is full when all of its stage has landed, and empty when Oj has ended. Each stage has its own maximum, so
// nothing goes out of range, and there is no careful pass.
#include "cuda/runtime/kernel.cuh"
#include "cuda/sm90/forward/gatherer.cuh"
#include "cuda/sm90/forward/scheduler.cuh"
#include "cuda/sm90/forward_8bit/consumer.cuh"
#include "cuda/sm90/forward_8bit/producer.cuh"

namespace blocksieve::sm90::eight_bit {
namespace {

using Budget = RegisterBudget<232>;

template <typename Config>
BLOCKSIEVE_DEVICE void run_roles(const Arguments& arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<Config::SharedMemory*>(memory);
  static_assert(sizeof shared <= kMostSharedBytes);
  shared.init();
  const int warp = gpu::warp_index();
  if (warp < kProducerWarps) {
    Budget::shrink();
    const int pipeline = Config::kPipelines == 1 ? 0 : warp % Config::kPipelines;
    if (warp < Config::kPipelines) {
      TileScheduler<Config>(arguments, shared, pipeline).run();
    } else if (warp < 2 * Config::kPipelines) {
      if (is_elected()) Producer<Config>(arguments, shared, pipeline).run();
    } else if (Config::kIsVideo && warp == kGatheringWarp) {
      gather_queries(arguments, shared, 1);
    }
  } else {
    Budget::grow();
    Consumer<Config>(arguments, shared, warp - kProducerWarps).run();
  }
}

}  // namespace

#define SM90_FORWARD_8BIT(name, dtype, dim, rows, kind, threads, shared_bytes)                                  \
  using name##_config = ByteConfig<gpu::ElementOf<dtype>, dim, rows, ForwardKind{kind} == ForwardKind::kVideo>; \
  static_assert(gpu::needs_are<name##_config, threads, shared_bytes>());                                        \
  extern "C" __global__ void __launch_bounds__(threads, 1) name(const __grid_constant__ Arguments arguments) {  \
    run_roles<name##_config>(arguments);                                                                        \
  }
BLOCKSIEVE_DEFINE_KERNELS(kForward, BLOCKSIEVE_SM90_FORWARD_8BIT, SM90_FORWARD_8BIT);

}  // namespace blocksieve::sm90::eight_bit
