// Attention on mma.sync, ldmatrix and cp.async, which every GPU from compute capability 8.0 on has.
//
// A CTA takes one tile of queries, with one buffer for keys and one for values: the values load under the first
// product and the softmax, and the next keys under the second product.
#include "cuda/common/attention.hpp"
#include "cuda/common/chunk_note.cuh"
#include "cuda/common/edge.cuh"
#include "cuda/common/launch.cuh"
#include "cuda/sm80/guide.cuh"
#include "cuda/sm80/kernels.hpp"
#include "cuda/sm80/modifiers.cuh"
#include "cuda/sm80/products.cuh"

namespace blocksieve::sm80 {

template <typename ElementType, int kHeadDim, int kWarps, int kWarpBands>
struct ForwardConfig {
  using Element = ElementType;
  static constexpr int kDim = kHeadDim;
  static constexpr int kBands = kWarpBands;
  static constexpr int kThreads = kWarps * gpu::kWarp;
  static constexpr int kRows = kWarps * kBands * gpu::kWarpRows;
  static constexpr bool kModifies = kRows == kChunk;

  struct SharedMemory {
    Tile<kRows, kDim> queries;  // and at the end the output
    Tile<kChunk, kDim> keys;
    Tile<kChunk, kDim> values;
    Guide<Side::kQueries, kChunk, 2> guide;
    gpu::ChunkNote notes[2];  // of the stops, if there are rules for chunks
  };
  static_assert(sizeof(SharedMemory) <= kLeastSharedBytes);
};

namespace {

struct Arguments {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor out;
  Tensor lse;
  gpu::Sweep sweep;
  gpu::Scale scale;
  Modifiers modifiers;
  ChunkRules chunks;
};

template <typename SharedMemory>
BLOCKSIEVE_DEVICE void find_stop(const Arguments& args, SharedMemory& shared, int turn) {
  if (threadIdx.x != 0) return;
  auto& guide = shared.guide;
  guide.find_stop(turn, args.sweep, args.k, args.v);
  Stop& stop = guide.stops[turn];
  if (args.chunks.any() && stop.exists()) [[unlikely]] {
    const gpu::Run keys = guide.route.columns(0, 0);
    stop.on_edge |=
        shared.notes[turn].take(args.chunks, keys.slab, keys.head, guide.route.walk(), stop.first / kChunk, 0);
  }
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1) attend(const __grid_constant__ Arguments args) {
  using Scores = gpu::Sums<kChunk>;
  using Element = Config::Element;
  constexpr int kBands = Config::kBands;
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Config::SharedMemory*>(memory);

  auto& guide = shared.guide;
  const bool has_bias = Config::kModifies && is_given(args.modifiers.slopes);
  // A bias is added to scores that are already scaled.
  const gpu::Scale scale = has_bias ? gpu::Scale{1, 1} : args.scale;
  const int first_row = static_cast<int>(threadIdx.x / gpu::kWarp) * kBands * gpu::kWarpRows;
  const auto start_loading = [](auto& tile, const Tokens& tokens) {
    tile.template start_loading<Config::kThreads>(tokens);
  };

  if (!guide.start(args.sweep)) return;
  find_stop(args, shared, 0);
  __syncthreads();
  if (const auto& first = guide.stops[0]; first.exists()) {
    start_loading(shared.queries, Tokens::of(args.q, guide.rows()));
    start_loading(shared.keys, first.tokens[0]);
  }

  gpu::RunningMaximum<Element> softmax[kBands];
  gpu::Sums<Config::kDim + gpu::kSumColumns> out[kBands];
#pragma unroll
  for (int band = 0; band < kBands; ++band) out[band].clear();
  for (int turn = 0; guide.stops[turn].exists(); turn ^= 1) {
    const auto& stop = guide.stops[turn];
    await_tiles();
    start_loading(shared.values, stop.tokens[1]);
    find_stop(args, shared, turn ^ 1);
    Scores scores[kBands];
    score<Element>(scores, shared.queries, first_row, shared.keys);
    const auto place = [&] {
      return Place<Side::kQueries>{guide.route, guide.route.query_head(), first_row, stop.first};
    };
    if (has_bias) place().add_bias(scores[0], args.scale.magnitude * args.scale.sign, args.modifiers);
    gpu::Operand<Element, kChunk> weights[kBands];
    float factors[kBands][2];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      // This branch also keeps ptxas from starting on both bands at once, and spilling.
      if (scale.sign <= 0 || stop.on_edge) [[unlikely]] {
        scores[band].scale_rows({static_cast<float>(scale.sign), static_cast<float>(scale.sign)});
        if (args.chunks.any()) shared.notes[turn].apply(scores[band], args.scale.inverse);
        gpu::hide<kChunk>(scores[band], guide.route.range(),
                          guide.route.tile().first + first_row + band * gpu::kWarpRows, {stop.first}, -INFINITY);
      }
      softmax[band].take(scores[band], scale.magnitude, weights[band], factors[band]);
    }
    sum_weights(out, factors, weights);
    if (Config::kModifies && args.modifiers.drops()) {
      place().drop(scores[0], 1, args.modifiers);
      weights[0].round_from(scores[0]);
    }

    await_tiles();
    if (const auto& next = guide.stops[turn ^ 1]; next.exists()) {
      start_loading(shared.keys, next.tokens[0]);
    }
    weigh(out, factors, weights, shared.values, static_cast<int>(args.v.shape[3]));
  }

#pragma unroll
  for (int band = 0; band < kBands; ++band) {
    const int row = first_row + band * gpu::kWarpRows;
    const gpu::RowTotals totals = softmax[band].finish(out[band], scale.magnitude);
    gpu::Operand<Element, Config::kDim> rows;
    if constexpr (Config::kModifies) out[band].scale_rows({args.modifiers.kept_factor, args.modifiers.kept_factor});
    totals.normalise(out[band], rows);
    shared.queries.store(row, rows, Tokens::of(args.out, guide.rows()));
    totals.store_lse(args.lse, guide.rows().from(row));
  }
}

using Kernel = gpu::Kernel<Arguments>;

template <typename Element, int kDim, int kWarps, int kBands>
Kernel kernel_of() {
  using Config = ForwardConfig<Element, kDim, kWarps, kBands>;
  return Kernel::of<Config>(attend<Config>);
}

template <typename Element>
Kernel choose_shape(int dim, int rows, int shared_bytes) {
  if (dim > 128) return kernel_of<Element, 256, 4, 1>();
  if (dim <= 64) return rows == 64 ? kernel_of<Element, 64, 4, 1>() : kernel_of<Element, 64, 4, 2>();
  if (rows == 64) return kernel_of<Element, 128, 4, 1>();
  // Two bands halve a warp's reads of shared memory, but four warps keep an SM busy only if it holds two such CTAs.
  const Kernel two_bands = kernel_of<Element, 128, 4, 2>();
  return 2 * two_bands.needs.shared_bytes < shared_bytes ? two_bands : kernel_of<Element, 128, 8, 1>();
}

Kernel choose_kernel(int32_t dtype, int dim, int rows, int shared_bytes) {
  return (dtype == BLOCKSIEVE_FLOAT16 ? choose_shape<__half> : choose_shape<__nv_bfloat16>)(dim, rows, shared_bytes);
}

}  // namespace

void launch_forward(const Problem& problem, int shared_bytes, const Context& context) {
  const int rows = problem.modifiers.any() ? kChunk : gpu::tile_rows(problem, Side::kQueries);
  const Kernel kernel = choose_kernel(problem.q.dtype, problem.dim, rows, shared_bytes);
  const Arguments arguments{.q = problem.q,
                            .k = problem.k,
                            .v = problem.v,
                            .out = problem.out,
                            .lse = problem.lse,
                            .sweep = gpu::Sweep::of_queries(problem, kernel.rows),
                            .scale = gpu::Scale::of(problem),
                            .modifiers = problem.modifiers,
                            .chunks = problem.chunks};
  gpu::launch(kernel, arguments.sweep.tiling.count(), context, arguments);
}

void list_forward(std::vector<KernelNeeds>& kernels, int shared_bytes) {
  gpu::list_choices(kernels, kMaxDim,
                    [&](int32_t dtype, int dim, int rows) { return choose_kernel(dtype, dim, rows, shared_bytes); });
}

}  // namespace blocksieve::sm80
