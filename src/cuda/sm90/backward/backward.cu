// The backward pass on Hopper: a persistent, warp-specialised kernel on TMA and wgmma.
//
// A task is a tile of rows, which stay in registers, and a step is one chunk of the other side's tokens, its columns.
//
//   tiles of keys       S^T = K Q^T     P^T = exp2(scale S^T - lse)     dV += P^T dO
//                       dP^T = V dO^T   dS^T = P^T (dP^T - delta)       dK += dS^T Q
//                       and if fused    dQ += dS K, into float sums in global memory
//   tiles of queries    S = Q K^T       P = exp2(scale S - lse)
//                       dP = dO V^T     dS = P (dP - delta)             dQ += dS K
//
// Roles
//   producer.cuh     one thread       draws jobs, walks their masks, and starts the TMA loads into two rings
//   consumer.cuh     two warpgroups   64 rows each; partial_dq.cuh has their fused dQ
//   wide_consumer.cuh                 takes their place for heads of over 128
//
// Schedule of step j, where [ ] are products that run together, and i is the step before:
//
//   tiles of keys       [Sj dKi] Pj [dPj dVj] dSj
//   fused               [Sj dKi] Pj [dQi dVj] send dQi [dPj] dSj
//   modified            [Sj dKi] Pj [dVj] [dPj] dSj
//   tiles of queries    [Sj dPj dQi] Pj dSj
//
// Barriers. The producer waits on `empty`, and the consumers on `full`: when a chunk has landed.
//
//                 holds                            empty when
//   first[i]      Q or K, with its ChunkInfo       the step's dK or dQ has ended
//   second[i]     dO or V                          its dP, and its dV if any, have ended
//   own           V of a tile of keys              the tile has ended
//   d_scores[i]   dS for the fused dQ              the consumers meet here, once both have written it
#include "cuda/runtime/kernel.cuh"
#include "cuda/sm90/backward/consumer.cuh"
#include "cuda/sm90/backward/producer.cuh"
#include "cuda/sm90/backward/wide_consumer.cuh"

namespace blocksieve::sm90 {
namespace {

using Budget = RegisterBudget<240>;

template <typename Config>
BLOCKSIEVE_DEVICE void run_roles(const BackwardArguments& arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<BackwardMemory<Config>*>(memory);
  shared.init();
  const int warp = gpu::warp_index();
  if (warp < kProducerWarps) {
    Budget::shrink();
    if (warp < Config::kPipelines && is_elected()) {
      BackwardProducer<Config>(arguments, shared, Config::kPipelines == 1 ? 0 : warp).run();
    }
  } else {
    Budget::grow();
    using Consumer = std::conditional_t<Config::kIsWide, WideBackwardConsumer<Config>, BackwardConsumer<Config>>;
    Consumer(arguments, shared, warp - kProducerWarps).run();
  }
}

template <Side kSide, typename Element, int kDim, int kRows, BackwardKind kKind>
using ConfigOf = std::conditional_t<
    kKind == BackwardKind::kFused, FusedConfig<Element>,
    std::conditional_t<(kDim > kWidestKernel), WideBackwardConfig<kSide, Element>,
                       BackwardConfig<kSide, Element, kDim, kRows, kKind == BackwardKind::kModified>>>;

}  // namespace

#define SM90_BACKWARD(name, dtype, side, dim, rows, kind, threads, shared_bytes)                                       \
  using name##_config = ConfigOf<Side{side}, gpu::ElementOf<dtype>, dim, rows, BackwardKind{kind}>;                    \
  static_assert(gpu::needs_are<name##_config, threads, shared_bytes>());                                               \
  extern "C" __global__ void __launch_bounds__(threads, 1) name(const __grid_constant__ BackwardArguments arguments) { \
    run_roles<name##_config>(arguments);                                                                               \
  }
BLOCKSIEVE_DEFINE_KERNELS(kBackward, BLOCKSIEVE_SM90_BACKWARD, SM90_BACKWARD);

}  // namespace blocksieve::sm90
