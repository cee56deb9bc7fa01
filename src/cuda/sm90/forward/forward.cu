// The forward pass in 16 bits on Hopper: a persistent, warp-specialised kernel on TMA and wgmma.
//
// A job is a tile of queries, in the order that the plan has chosen (common/plan.cu). Once drawn, it is a task. Its
// keys come in stages: one or two chunks of 64 from anywhere in the tile's row of the mask. For each stage j:
//
//   Sj = Q Kj^T       Pj = exp2(scale Sj - m)       [O | l] += Pj [Vj | 1]       and at the end  out = O / l
//
// Roles
//   scheduler.cuh   one warp         draws jobs, and lists their stages in batches, ahead of the producer
//   chunk_list.cuh                   how its lanes share the walk along a row of the mask
//   producer.cuh    one thread       starts the TMA loads: Q into its buffer, K and V into a ring of slots
//   gatherer.cuh    one warp         loads a video's Q, through its order
//   consumer.cuh    two warpgroups   64 queries each, with Q, S, P and O in registers; epilogue.cuh stores O
//   wide_consumer.cuh                takes their place for heads of over 128
//
// config.cuh lays out the ring. With a video's slope, a task ends with the turn [Q slope, O2], and tilt.cuh adds its
// term. The 8-bit kernel shares the scheduler, the pipeline and the epilogue. docs/maintainers/tuning.md has a
// glossary.
//
// With tiles of 128 queries the consumers share one pipeline (pipeline.cuh). With tiles of 64 each has its own, with a
// scheduler and a producer. Either way they play ping-pong: one's softmax runs under the other's products.
//
// Schedule, for a task of three stages and the start of the next ('). [ ] is a turn at the tensor cores, and Oj is the
// product of Pj and Vj.
//
//   scheduler    task 0 1 2   task' 0' 1' 2' ...
//   producer          Q K0 K1 V0 K2 V1   Q' K0' V2 K1' V0' ...
//   consumer 0             [S0] P0   [S1 O0] P1      [S2 O1] P2      [S0' O2] out P0'
//   consumer 1                  [S0] P0      [S1 O0] P1      [S2 O1] P2       [S0' O2] out P0'
//
// Barriers. All but the last are a pair of mbarriers: the writer waits on `empty`, and the reader on `full`.
//
//                      from       to         full when                   empty when
//   scheduled_tasks    scheduler  producer   the task is written         the producer has published it
//   scheduled_stages   scheduler  producer   all lanes have written      the batch's keys are on their way
//   task               producer   consumers  Q has landed                Q is in registers, and the last O has left
//   slots[i]           producer   consumers  Kj or Vj has landed         the product that reads it has ended
//   ping-pong          consumer   consumer   a named barrier each: the other has started its turn's products
//
// Where this differs from FlashAttention-3
//   - The mask decides what to load, so the scheduler has a warp of its own, and tells of stages as well as tiles.
//   - The tensor cores sum l, through columns of ones behind V.
//   - m is the first stage's maximum, for the whole row: O is rescaled only if a weight overflows fp16.
//   - Rows that go out of range that way are recorded. A careful pass in the same launch does them again with the
//     online softmax. It is nearly always empty.
//   - A very long row is summed in segments (carry.cuh).
//   - Tasks are chained: a task's last product shares a turn with the next one's first, so the pipeline never drains.
//   - Q passes through its buffer into registers, and the task before's O leaves through the same buffer.
#include "cuda/runtime/kernel.cuh"
#include "cuda/sm90/forward/consumer.cuh"
#include "cuda/sm90/forward/gatherer.cuh"
#include "cuda/sm90/forward/producer.cuh"
#include "cuda/sm90/forward/scheduler.cuh"
#include "cuda/sm90/forward/wide_consumer.cuh"

namespace blocksieve::sm90 {
namespace {

using Budget = RegisterBudget<232>;

template <typename Config>
BLOCKSIEVE_DEVICE void run_roles(const Arguments& arguments) {
  extern __shared__ __align__(1024) std::byte memory[];
  auto& shared = *reinterpret_cast<ForwardMemory<Config>*>(memory);
  static_assert(sizeof shared <= kMostSharedBytes);
  shared.init();
  const int warp = gpu::warp_index();
  if (warp < kProducerWarps) {
    Budget::shrink();
    const int pipeline = Config::kPipelines == 1 ? 0 : warp % Config::kPipelines;
    if (warp < Config::kPipelines) {
      if (is_elected()) Producer<Config>(arguments, shared, pipeline).run();
    } else if (warp < 2 * Config::kPipelines) {
      TileScheduler<Config>(arguments, shared, pipeline).run();
    } else if (Config::kIsVideo && warp == kGatheringWarp) {
      gather_queries(arguments, shared, Producer<Config>::kPasses);
    }
  } else {
    Budget::grow();
    consume(arguments, shared, warp - kProducerWarps);
  }
}

}  // namespace

#define SM90_FORWARD(name, dtype, dim, rows, kind, threads, shared_bytes)                                            \
  using name##_config =                                                                                              \
      std::conditional_t<(dim) <= kWidestKernel, ForwardConfig<gpu::ElementOf<dtype>, dim, rows, ForwardKind{kind}>, \
                         WideConfig<gpu::ElementOf<dtype>, ForwardKind{kind}>>;                                      \
  static_assert(gpu::needs_are<name##_config, threads, shared_bytes>());                                             \
  extern "C" __global__ void __launch_bounds__(threads, 1) name(const __grid_constant__ Arguments arguments) {       \
    run_roles<name##_config>(arguments);                                                                             \
  }
BLOCKSIEVE_DEFINE_KERNELS(kForward, BLOCKSIEVE_SM90_FORWARD, SM90_FORWARD);

}  // namespace blocksieve::sm90
