// Attention on mma.sync, ldmatrix and cp.async, which every GPU from compute capability 8.0 on has.
//
// A CTA takes one tile of queries, with one buffer for keys and one for values: the values load under the first
// product and the softmax, and the next keys under the second product.
#include "cuda/common/attention.hpp"
#include "cuda/common/launch.cuh"
#include "cuda/sm80/forward.hpp"
#include "cuda/sm80/products.cuh"
#include "cuda/sm80/route.cuh"

namespace blocksieve::sm80 {
namespace {

template <typename ElementType, int kHeadDim, int kWarps, int kWarpBands>
struct Config {
  using Element = ElementType;
  static constexpr int kDim = kHeadDim;
  static constexpr int kBands = kWarpBands;
  static constexpr int kThreads = kWarps * gpu::kWarp;
  static constexpr int kRows = kWarps * kBands * gpu::kWarpRows;

  struct SharedMemory {
    Tile<kRows, kDim> queries;  // and at the end the output
    Tile<kChunk, kDim> keys;
    Tile<kChunk, kDim> values;
    Route route;
  };
  static_assert(sizeof(SharedMemory) <= kLeastSharedBytes);
};

using Scores = gpu::Sums<kChunk>;

BLOCKSIEVE_DEVICE void hide_keys(Scores& scores, const KeyRange range, int first_query, int first_key) {
  // Counted from the lane's first column, so that the others are constants.
  const int lane_key = first_key + Scores::column(0);
  const int seen[2] = {range.end(first_query + gpu::row_in_warp(0)) - lane_key,
                       range.end(first_query + gpu::row_in_warp(1)) - lane_key};
#pragma unroll
  for (int i = 0; i < Scores::kSize; ++i) {
    scores.at[i] = Scores::column(i) - Scores::column(0) < seen[Scores::side(i)] ? scores.at[i] : -INFINITY;
  }
}

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    attend(const __grid_constant__ Problem problem, const gpu::Scale scale) {
  using Element = Config::Element;
  constexpr int kBands = Config::kBands;
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Config::SharedMemory*>(memory);

  Route& route = shared.route;
  const int first_row = static_cast<int>(threadIdx.x / gpu::kWarp) * kBands * gpu::kWarpRows;
  const auto start_loading = [](auto& tile, const Tokens& tokens) {
    tile.template start_loading<Config::kThreads>(tokens);
  };

  if (threadIdx.x == 0) route.start(problem, Config::kRows);
  __syncthreads();
  if (const Stop& first = route.stops[0]; first.keys > 0) {
    start_loading(shared.queries, route.rows_of(problem.q));
    start_loading(shared.keys, Tokens::of(problem.k, first.key_offset, first.keys));
  }

  gpu::RunningMaximum<Element> softmax[kBands];
  gpu::Sums<Config::kDim + gpu::kSumColumns> out[kBands];
#pragma unroll
  for (int band = 0; band < kBands; ++band) out[band].clear();
  for (int turn = 0; route.stops[turn].keys > 0; turn ^= 1) {
    const Stop& stop = route.stops[turn];
    await_tiles();
    start_loading(shared.values, Tokens::of(problem.v, stop.value_offset, stop.keys));
    if (threadIdx.x == 0) route.find_stop(problem, turn ^ 1);
    Scores scores[kBands];
    score<Element>(scores, shared.queries, first_row, shared.keys);
    if (scale.sign <= 0 || stop.on_edge) [[unlikely]] {
#pragma unroll
      for (int band = 0; band < kBands; ++band) {
        scores[band].scale_rows({static_cast<float>(scale.sign), static_cast<float>(scale.sign)});
        hide_keys(scores[band], route.walk.range(), route.first_query + first_row + band * gpu::kWarpRows,
                  stop.first_key);
      }
    }
    gpu::Operand<Element, kChunk> weights[kBands];
    float factors[kBands][2];
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      softmax[band].take(scores[band], scale.magnitude, weights[band], factors[band]);
    }

    await_tiles();
    if (const Stop& next = route.stops[turn ^ 1]; next.keys > 0) {
      start_loading(shared.keys, Tokens::of(problem.k, next.key_offset, next.keys));
    }
    weigh(out, factors, weights, shared.values, problem.dim);
  }

#pragma unroll
  for (int band = 0; band < kBands; ++band) {
    const int row = first_row + band * gpu::kWarpRows;
    const gpu::RowTotals totals = softmax[band].finish(out[band], scale.magnitude);
    gpu::Operand<Element, Config::kDim> rows;
    totals.normalise(out[band], rows);
    shared.queries.store(row, rows, route.rows_of(problem.out));
    totals.store_lse(problem.lse, route.batch, route.head, route.first_query + row);
  }
}

struct Kernel {
  void (*function)(Problem, gpu::Scale);
  int threads;
  int rows;
  int shared_bytes;
};

template <typename Element, int kDim, int kWarps, int kBands, typename Shape = Config<Element, kDim, kWarps, kBands>>
constexpr Kernel kKernel{attend<Shape>, Shape::kThreads, Shape::kRows, sizeof(typename Shape::SharedMemory)};

template <typename Element>
Kernel choose_kernel(int dim, int rows, int shared_bytes) {
  if (dim > 128) return kKernel<Element, 256, 4, 1>;
  if (dim <= 64) return rows == 64 ? kKernel<Element, 64, 4, 1> : kKernel<Element, 64, 4, 2>;
  if (rows == 64) return kKernel<Element, 128, 4, 1>;
  // Two bands halve a warp's reads of shared memory, but four warps keep an SM busy only if it holds two such CTAs.
  constexpr Kernel kTwoBands = kKernel<Element, 128, 4, 2>;
  return 2 * kTwoBands.shared_bytes < shared_bytes ? kTwoBands : kKernel<Element, 128, 8, 1>;
}

}  // namespace

void launch_forward(const Problem& problem, int shared_bytes, const Context& context) {
  const auto choose = problem.q.dtype == BLOCKSIEVE_FLOAT16 ? choose_kernel<__half> : choose_kernel<__nv_bfloat16>;
  const Kernel kernel = choose(problem.dim, gpu::tile_rows(problem), shared_bytes);
  const int64_t tiles = problem.batch * problem.heads * ceil_div(problem.visibility.q_tokens, kernel.rows);
  gpu::launch(kernel.function, {static_cast<int>(tiles), kernel.threads, kernel.shared_bytes}, context, problem,
              gpu::Scale::of(problem));
}

}  // namespace blocksieve::sm80
