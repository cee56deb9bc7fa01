// The backward pass on mma.sync. A CTA keeps one tile of rows, and streams the columns past it through two stages.
//
// The accumulators of both dK and dV would leave a warp room for only 16 rows, and it would be bound by shared memory.
// So two warps share their rows, 32 in the larger shapes, and each has one role. On a tile of keys:
//
//   role        first half of a step                          second half
//   weights     S^T = K Q^T, P^T = exp2(scale S^T - lse)      dV += P^T dO
//   gradients   the step before's dQ += dS K; dP^T = V dO^T   dS^T = P^T (dP^T - delta), dK += dS^T Q
//
// One's exponentials thus run under the other's products. P passes between them through shared memory, where dS then
// takes its place: `weights` waits on kWeightsFree before it writes, and `gradients` on kWeightsReady before it reads.
//
// The partial dq are added atomically, in any order. For repeatable bits they are left out, and the same kernel runs on
// tiles of queries, where dK's place is taken by dQ.
#include "cuda/common/backward/gradient.cuh"
#include "cuda/common/edge_mask.cuh"
#include "cuda/common/modifiers.cuh"
#include "cuda/runtime/kernel.cuh"
#include "cuda/sm80/backward/chunk_iterator.cuh"
#include "cuda/sm80/common/kernels.hpp"
#include "cuda/sm80/common/products.cuh"

namespace blocksieve::sm80 {

template <typename ElementType, Side kTileSide, int kHeadDim, int kTileRows, int kWarpBands, int kStepColumns>
struct BackwardConfig {
  using Element = ElementType;
  static constexpr Side kSide = kTileSide;
  static constexpr int kDim = kHeadDim;
  static constexpr int kRows = kTileRows;
  static constexpr int kBands = kWarpBands;
  static constexpr int kStep = kStepColumns;
  static constexpr int kPairs = kRows / (kBands * gpu::kWarpRows);
  static constexpr int kThreads = 2 * kPairs * gpu::kWarp;
  static constexpr bool kModifies = kBands == 1;
  // The first threads load the columns: the role of weights has one product fewer. The largest shapes gain nothing by
  // it.
  static constexpr int kLoaders = kBands > 1 && kRows* kStep <= kChunk* kChunk ? kThreads / 2 : kThreads;
  static constexpr int kRingSteps = 4;  // the one before, this one, and the next two

  // Each pair of tensors is (q, d_out) or (k, v). Role i multiplies rows[i] with columns[i].
  struct SharedMemory {
    Tile<kRows, kDim> rows[2];
    Tile<kStep, kDim> columns[2][2];  // by stage
    Tile<kRows, kChunk> weights;      // P, and in its place dS
    gpu::Statistics statistics[2];    // by stage on a tile of keys; else only the first, for the rows
    ChunkIterator<kSide, kStep, kRingSteps> iterator;
    // Of each step in the ring, since they change with the query head.
    gpu::Range<kSide> ranges[kRingSteps];
    int query_heads[kRingSteps];
    int query_chunks[kRingSteps];
  };
};

template <typename Config>
class BackwardTile {
  using Element = Config::Element;
  static constexpr Side kSide = Config::kSide;
  static constexpr bool kOfKeys = kSide == Side::kKeys;
  static constexpr int kBands = Config::kBands;
  static constexpr int kStep = Config::kStep;
  using Scores = gpu::Accumulator<kStep>[kBands];
  using Weights = gpu::Operand<Element, kStep>[kBands];

 public:
  BLOCKSIEVE_DEVICE BackwardTile(const BackwardArguments& arguments, Config::SharedMemory& shared)
      : args_(arguments), shared_(shared), pair_(gpu::warp_index() % Config::kPairs) {}

  BLOCKSIEVE_DEVICE void run() {
    if (!shared_.iterator.start(args_.sweep)) return;
#pragma unroll 1
    for (int step = 0; step < 2; ++step) find_step(step);
    __syncthreads();
    if (step_at(0).exists()) {
      for (int i = 0; i < 2; ++i) {
        shared_.rows[i].template start_loading<Config::kThreads>(Tokens::of(args_.rows[i], shared_.iterator.rows()));
      }
      if constexpr (!kOfKeys) start_loading_statistics(0);
      start_loading_columns<Config::kThreads>(0);
    }
    if (gpu::warp_index() < Config::kPairs) {
      run_role<kWeights>();
    } else {
      run_role<kGradients>();
    }
  }

 private:
  enum Role : uint8_t { kWeights, kGradients };

  // Named barriers; __syncthreads has 0. One role arrives, and the other waits.
  static constexpr int kWeightsFree = 1;
  static constexpr int kWeightsReady = 2;

  template <Role kRole>
  BLOCKSIEVE_DEVICE void run_role() {
    constexpr bool kHasResult = kOfKeys || kRole == kGradients;
    gpu::Accumulator<Config::kDim> result[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) result[band].clear();
    constexpr bool kSumsRows = kOfKeys && kRole == kGradients;
    float d_biases[2] = {};
    for (int step = 0;; ++step) {
      begin_step<kRole>(step);
      if (!step_at(step).exists()) break;
      if constexpr (kRole == kGradients) arrive(kWeightsFree);

      Scores scores;
      Weights weights;
      // S^T = K Q^T, or dP^T = V dO^T
      gemm_nt<Element>(scores, shared_.rows[kRole], first_row(0), shared_.columns[step % 2][kRole]);
      if constexpr (kRole == kWeights) recompute_weights(step, scores, weights);
      if constexpr (kRole == kGradients) softmax_backward(step, scores, weights);
      if (kSumsRows && has_pooled_keys()) weights[0].add_rows_to(d_biases);
      // dV += P^T dO, or dK += dS^T Q
      if constexpr (kHasResult)
        add_gemm_nn(result, weights, shared_.columns[step % 2][1 - kRole], args_.results[kRole].width);
      if constexpr (kRole == kWeights) find_step(step + 2);
    }

    const auto& route = shared_.iterator.route;
#pragma unroll
    for (int band = 0; kHasResult && band < kBands; ++band) {
      gpu::store_gradient<Element, kSide>(args_.results[kRole], route.tile(), route.sequence(), first_row(band),
                                          result[band]);
    }
    if (kSumsRows && has_pooled_keys()) {
      gpu::store_d_biases<Element>(args_.d_biases, route.tile(), route.sequence(), first_row(0), d_biases);
    }
  }

  // Starts the next step's loads, and finishes the step before. It is also called once past the last step.
  template <Role kRole>
  BLOCKSIEVE_DEVICE void begin_step(int step) {
    wait_tiles();
    if constexpr (kRole == kWeights || Config::kLoaders == Config::kThreads) {
      if (step_at(step + 1).exists()) start_loading_columns<Config::kLoaders>(step + 1);
    }
    if constexpr (kOfKeys && kRole == kGradients) {
      if (step > 0 && args_.shared_dq.sums != nullptr) add_partial_dq(step - 1);
    }
  }

  static BLOCKSIEVE_DEVICE void arrive(int barrier) {
    asm volatile("bar.arrive %0, %1;" : : "r"(barrier), "n"(Config::kThreads) : "memory");
  }
  static BLOCKSIEVE_DEVICE void wait(int barrier) {
    asm volatile("bar.sync %0, %1;" : : "r"(barrier), "n"(Config::kThreads) : "memory");
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE int first_row(int band) const { return (pair_ * kBands + band) * gpu::kWarpRows; }
  [[nodiscard]] static BLOCKSIEVE_DEVICE int slot(int step) { return step & (Config::kRingSteps - 1); }
  [[nodiscard]] BLOCKSIEVE_DEVICE const Step& step_at(int step) const { return shared_.iterator.steps[slot(step)]; }

  BLOCKSIEVE_DEVICE void find_step(int step) {
    if (threadIdx.x != 0) return;
    auto& iterator = shared_.iterator;
    iterator.find_step(slot(step), args_.sweep, args_.columns[0], args_.columns[1]);
    if (step_at(step).on_edge) shared_.ranges[slot(step)] = iterator.route.range();
    if constexpr (Config::kModifies) shared_.query_heads[slot(step)] = iterator.route.query_head();
    const int first_query = kOfKeys ? step_at(step).first : iterator.route.tile().first;
    shared_.query_chunks[slot(step)] = args_.statistics.first_entry(iterator.route) + first_query / kChunk;
  }

  BLOCKSIEVE_DEVICE void start_loading_statistics(int step) {
    if (threadIdx.x >= sizeof(gpu::Statistics) / sizeof(uint4)) return;
    const auto* from = reinterpret_cast<const uint4*>(args_.statistics.entries + shared_.query_chunks[slot(step)]);
    start_copy(gpu::shared_address(reinterpret_cast<uint4*>(&shared_.statistics[step % 2]) + threadIdx.x),
               from + threadIdx.x, true);
  }

  template <int kThreads>
  BLOCKSIEVE_DEVICE void start_loading_columns(int step) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      shared_.columns[step % 2][i].template start_loading<kThreads>(step_at(step).tokens[i]);
    }
    if constexpr (kOfKeys) start_loading_statistics(step);
  }

  // `field` is lse or delta.
  template <typename Field>
  [[nodiscard]] BLOCKSIEVE_DEVICE gpu::PerQuery<kSide> per_query(Field field, int step, int band) const {
    static_assert(kOfKeys || Config::kRows <= kChunk);
    if constexpr (!kOfKeys)
      return {shared_.statistics[0].*field, shared_.iterator.route.tile().first + first_row(band)};
    return {shared_.statistics[step % 2].*field, kStep == kChunk ? 0 : step_at(step).first % kChunk};
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE gpu::Place<kSide> place(int step) const {
    const gpu::Tiling::Tile& tile = shared_.iterator.route.tile();
    return {tile.batch, shared_.query_heads[slot(step)], tile.first + first_row(0), step_at(step).first};
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE bool has_pooled_keys() const { return Config::kModifies && args_.pooled.any(); }

  // P = exp2(scale S - lse)
  BLOCKSIEVE_DEVICE void recompute_weights(int step, Scores& scores, Weights& weights) {
    const bool has_bias = has_pooled_keys() || (Config::kModifies && is_given(args_.modifiers.slopes));
    const auto& route = shared_.iterator.route;
    if (has_pooled_keys()) {
      const float2 terms = place(step).own_terms(args_.pooled, kOfKeys ? step_at(step).first : route.tile().first);
      gpu::Place<kSide>::add_terms(scores[0], args_.scale_in_base_two, terms);
    } else if (has_bias) {
      place(step).add_bias(scores[0], args_.scale_in_base_two, args_.modifiers, route.sequence().shift());
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      gpu::recompute_weights(scores[band], has_bias ? 1 : args_.scale_in_base_two,
                             per_query(&gpu::Statistics::lse, step, band));
    }
    if (step_at(step).on_edge) [[unlikely]] {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        gpu::mask_edge<kStep>(scores[band], shared_.ranges[slot(step)], route.tile().first + first_row(band),
                              {step_at(step).first}, 0);
      }
    }
    wait(kWeightsFree);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      weights[band].round_from(scores[band]);
      shared_.weights.write(first_row(band), weights[band]);
    }
    arrive(kWeightsReady);
    if (Config::kModifies && kOfKeys && args_.modifiers.drops()) {
      place(step).drop(scores[0], 1, args_.modifiers);
      weights[0].round_from(scores[0]);
    }
  }

  // dS = P (dP - delta)
  BLOCKSIEVE_DEVICE void softmax_backward(int step, Scores& d_weights, Weights& weights) {
    if (Config::kModifies && args_.modifiers.drops())
      place(step).drop(d_weights[0], args_.modifiers.kept_factor, args_.modifiers);
    wait(kWeightsReady);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      shared_.weights.read(first_row(band), weights[band]);
      gpu::softmax_backward(weights[band], d_weights[band], per_query(&gpu::Statistics::delta, step, band));
      if constexpr (kOfKeys) shared_.weights.write(first_row(band), weights[band]);
    }
  }

  // dQ += dS K. Each warp takes all of the step's queries, and some of the channels.
  BLOCKSIEVE_DEVICE void add_partial_dq(int step) {
    constexpr int kWarpChannels = Config::kDim / Config::kPairs;
    constexpr int kChannels = std::min(kWarpChannels, gpu::Gradient::kWidthUnit);
    constexpr int kQueryBands = kStep / gpu::kWarpRows;
    const int first_query = kStep == kChunk ? 0 : step_at(step).first % kChunk;
    const gpu::Gradient& dq = args_.shared_dq;
#pragma unroll 1
    for (int channel = pair_ * kWarpChannels; channel < std::min((pair_ + 1) * kWarpChannels, dq.width);
         channel += kChannels) {
      gpu::Accumulator<kChannels> partial[kQueryBands];
      gemm_tn<Element>(partial, shared_.weights, shared_.rows[0], channel);
#pragma unroll
      for (int band = 0; band < kQueryBands; ++band) {
        float* const sums =
            gpu::band_sums(dq, shared_.query_chunks[slot(step)], first_query + band * gpu::kWarpRows, channel) +
            gpu::lane_offset(dq.run, gpu::lane_index());
#pragma unroll
        for (int i = 0; i < partial[band].kSize; i += 4) {
          gpu::add_four(dq.run, sums + gpu::sum_offset(dq.run, i), &partial[band].at[i]);
        }
      }
    }
  }

  const BackwardArguments& args_;
  Config::SharedMemory& shared_;
  int pair_;
};

#define SM80_BACKWARD(name, dtype, side, dim, rows, bands, step, threads, shared_bytes)                           \
  using name##_config = BackwardConfig<gpu::ElementOf<dtype>, Side{side}, dim, rows, bands, step>;                \
  static_assert(gpu::needs_are<name##_config, threads, shared_bytes>());                                          \
  extern "C" __global__ void __launch_bounds__(threads, 1) name(const __grid_constant__ BackwardArguments args) { \
    extern __shared__ __align__(128) std::byte memory[];                                                          \
    BackwardTile<name##_config>(args, *reinterpret_cast<name##_config::SharedMemory*>(memory)).run();             \
  }
BLOCKSIEVE_DEFINE_KERNELS(kBackward, BLOCKSIEVE_SM80_BACKWARD, SM80_BACKWARD);

}  // namespace blocksieve::sm80
