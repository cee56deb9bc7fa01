#include "cuda/common/attention.hpp"
#include "cuda/runtime/launch.cuh"
#include "cuda/sm80/common/tile_order.hpp"

namespace blocksieve::sm80 {
namespace {

constexpr int kOctaves = 32;
constexpr int kThreads = kOctaves * gpu::kWarp;

// Octave 0 has the longest tiles.
__global__ void sm80_measure_tiles(const __grid_constant__ TileOrder order) {
  gpu::for_each_warp(order.sorted_count(), [&](int64_t i) {
    const gpu::Tiling::Tile tile = order.sweep.tiling.tile(order.unsorted(order.first_sorted + static_cast<int>(i)));
    const int partial =
        tile.rows > 0 ? gpu::Route<Side::kQueries>(order.sweep, tile).count(order.sweep, gpu::lane_index(), gpu::kWarp)
                      : 0;
    const int chunks = gpu::sum_over(gpu::kWarp, partial);
    if (gpu::lane_index() == 0) order.octaves[i] = __clz(chunks | 1);
  });
}

// A stable counting sort by one CTA, in which each warp lists the tiles of one octave.
__global__ void __launch_bounds__(kThreads, 1) sm80_sort_tiles(const __grid_constant__ TileOrder order) {
  __shared__ int octaves[TileOrder::kMostSorted];
  __shared__ int counts[kOctaves];
  const auto thread = static_cast<int>(threadIdx.x);
  const int tiles = order.sorted_count();
  if (thread < kOctaves) counts[thread] = 0;
  __syncthreads();
  for (int i = thread; i < tiles; i += kThreads) {
    octaves[i] = order.octaves[i];
    atomicAdd(&counts[octaves[i]], 1);
  }
  __syncthreads();

  const int octave = gpu::warp_index();
  const int lane = gpu::lane_index();
  if (counts[octave] == 0) return;
  int listed = gpu::sum_over(gpu::kWarp, lane < octave ? counts[lane] : 0);
#pragma unroll 4
  for (int i = lane; i - lane < tiles; i += gpu::kWarp) {
    const bool is_own = i < tiles && octaves[i] == octave;
    const uint32_t own = gpu::lanes_where(is_own);
    if (is_own) order.sorted[listed + count_bits(own & ((1U << lane) - 1))] = i;
    listed += count_bits(own);
  }
}

// Only the shapes of 64 rows have registers for wide heads, dropout and ALiBi.
int rows_for(const Problem& problem) {
  return problem.modifiers.any() || problem.dim > 128 ? kChunk : gpu::tile_rows(problem, Side::kQueries);
}

// Tiles that all start at once need no order, and without a mask the rules give a good one.
int tiles_to_sort(const gpu::Sweep& sweep, int32_t device) {
  const int tiles = sweep.tiling.count();
  if (sweep.rules.mask.bits == nullptr || tiles <= 2 * gpu::facts(device).multiprocessors) return 0;
  return std::min(tiles, TileOrder::kMostSorted);
}

}  // namespace

TileOrder::TileOrder(const Problem& problem, Workspace& workspace)
    : sweep(gpu::Sweep::of_queries(problem, rows_for(problem))),
      first_sorted(sweep.tiling.count() - tiles_to_sort(sweep, problem.q.device)),
      octaves(workspace.take<int>(sorted_count())),
      sorted(workspace.take<int>(sorted_count())) {}

void sort_tiles(const TileOrder& order, const Context& context) {
  if (order.sorted_count() == 0) return;
  gpu::launch(sm80_measure_tiles, gpu::Grid::covering(int64_t{order.sorted_count()} * gpu::kWarp), context, order);
  gpu::launch(sm80_sort_tiles, {.ctas = 1, .threads = kThreads}, context, order);
}

}  // namespace blocksieve::sm80
