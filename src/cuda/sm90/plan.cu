// Tiles go in their natural order, head after head, so that those running together share keys in the L2 cache. A tile
// moves forward only if it would otherwise start too late to end with the rest, which at the end is longest-first.
#include <cooperative_groups.h>

#include <cub/block/block_scan.cuh>

#include "cuda/common/launch.cuh"
#include "cuda/sm90/plan.hpp"

namespace blocksieve::sm90 {
namespace {

constexpr int kPlanCtas = 8;
constexpr int kPlanThreads = 1024;
constexpr int kCountingLanes = 4;
constexpr int kBucketsPerThread = 4;
constexpr int kBuckets = kBucketsPerThread * kPlanThreads;

// What a tile costs beside its chunks, in chunks.
constexpr int kTileOverhead = 2;
// A tile starts while every worker still has this many times its cost ahead.
constexpr float kLead = 4;

struct Costs {
  float total;
  float largest;

  static __device__ Costs join(const Costs& a, const Costs& b) {
    return {a.total + b.total, fmaxf(a.largest, b.largest)};
  }
};

__device__ void count_chunks(const Plan& plan, const Visibility& rules) {
  // Whole warps go round the loop, for the sake of the sum.
  constexpr int kTilesPerWarp = gpu::kWarp / kCountingLanes;
  gpu::for_each_group(ceil_div(plan.tiles, kTilesPerWarp) * kTilesPerWarp, kCountingLanes, [&](int64_t item) {
    const int tile = std::min(static_cast<int>(item), plan.tiles - 1);
    const int part = gpu::lane_index() % kCountingLanes;
    const int chunks = plan.tiling.tile(tile, rules.q_tokens).walk(rules).count(part, kCountingLanes);
    plan.chunks[tile] = gpu::sum_over(kCountingLanes, chunks);
  });
}

// Half a tile runs on one consumer, in about two thirds of the whole's time. That wastes work, so it is kept for the
// few tiles that would end long after all others, or else for a last round that would leave most workers idle.
struct Halving {
  int first = 0;  // this many at the front of the order
  int last = 0;   // and this many at its end

  __device__ Halving(const Plan& plan, int long_tiles) {
    if (plan.tiling.rows == kConsumerRows) return;
    const int last_round = plan.tiles % plan.workers;
    if (long_tiles > 0 && 2 * long_tiles <= plan.workers) {
      first = long_tiles;
    } else if (2 * last_round <= plan.workers) {
      last = last_round;
    }
#ifdef X_NO_HALVES
    first = last = 0;
#endif
  }

  __device__ void write_jobs(const Plan& plan, int tile, int rank) const {
    const int into_last = rank - (plan.tiles - last);
    Job* const job = plan.jobs + rank + std::min(rank, first) + std::max(into_last, 0);
    const bool halved = rank < first || into_last >= 0;
    job[0] = {tile, plan.chunks[tile], halved ? Part::kFirstHalf : Part::kWhole, 0, kNoJob};
    if (halved) job[1] = {tile, plan.chunks[tile], Part::kSecondHalf, 0, kNoJob};
  }
};

// A counting sort, by one CTA. Each thread has a run of neighbouring tiles.
__device__ void order_tiles(const Plan& plan) {
  using CostScan = cub::BlockScan<Costs, kPlanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using CountScan = cub::BlockScan<int, kPlanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ CostScan::TempStorage cost_storage;
  __shared__ CountScan::TempStorage count_storage;
  __shared__ int buckets[kPlanThreads][kBucketsPerThread];
  __shared__ int long_tiles;

  const int thread = static_cast<int>(threadIdx.x);
  const int run = ceil_div(plan.tiles, kPlanThreads);
  const int begin = std::min(thread * run, plan.tiles);
  const int end = std::min(begin + run, plan.tiles);
  const auto cost_of = [&](int tile) { return static_cast<float>(plan.chunks[tile] + kTileOverhead); };

  for (int& count : buckets[thread]) count = 0;
  if (thread == 0) long_tiles = 0;
  Costs own{};
  for (int tile = begin; tile < end; ++tile) own = Costs::join(own, {cost_of(tile), cost_of(tile)});
  Costs before{};
  Costs all{};
  CostScan(cost_storage).ExclusiveScan(own, before, Costs{}, [](auto a, auto b) { return Costs::join(a, b); }, all);

  // The second term keeps tiles of equal cost in their natural order.
  const auto urgency = [&](float cost, float remaining) {
    return fmaxf(remaining, kLead * plan.workers * cost) + remaining / 16;
  };
  const float buckets_per_urgency = kBuckets / urgency(all.largest, all.total);
  const auto for_own_tiles = [&](const auto& visit) {
    float remaining = all.total - before.total;
    for (int tile = begin; tile < end; remaining -= cost_of(tile++)) {
      const int level = static_cast<int>(urgency(cost_of(tile), remaining) * buckets_per_urgency);
      const int bucket = std::clamp(kBuckets - 1 - level, 0, kBuckets - 1);
      visit(tile, atomicAdd(&buckets[bucket / kBucketsPerThread][bucket % kBucketsPerThread], 1));
    }
  };

  for_own_tiles([&](int tile, int /*place_in_bucket*/) {
    if (cost_of(tile) * plan.workers > 1.1F * all.total) atomicAdd(&long_tiles, 1);
  });
  __syncthreads();
  CountScan(count_storage).ExclusiveSum(buckets[thread], buckets[thread]);
  __syncthreads();
  const Halving halving(plan, long_tiles);
  for_own_tiles([&](int tile, int rank) { halving.write_jobs(plan, tile, rank); });
  if (thread == 0) *plan.queue = {.jobs = plan.tiles + halving.first + halving.last, .next = plan.workers};
}

// One cluster, so that counting and ordering need only one launch.
__global__ void __cluster_dims__(kPlanCtas, 1, 1) __launch_bounds__(kPlanThreads)
    plan_tiles(const Plan plan, const Visibility rules) {
  cudaTriggerProgrammaticLaunchCompletion();
  count_chunks(plan, rules);
  cooperative_groups::this_cluster().sync();
  if (blockIdx.x == 0) order_tiles(plan);
}

}  // namespace

Tiling::Tiling(const Problem& problem)
    : rows(problem.visibility.mask.block[0] % (2 * kConsumerRows) == 0 ? 2 * kConsumerRows : kConsumerRows),
      per_head(ceil_div(problem.visibility.q_tokens, rows)),
      heads(static_cast<int>(problem.heads)) {}

Plan::Plan(const Problem& problem, Workspace& workspace)
    : tiling(problem),
      tiles(static_cast<int>(problem.batch) * tiling.heads * tiling.per_head),
      ctas(static_cast<int>(std::min<int64_t>(gpu::facts(problem.q.device).multiprocessors,
                                              int64_t{tiles} * tiling.rows / kConsumerRows))),
      workers(ctas * pipelines_for(tiling.rows)),
      chunks(workspace.take<int>(tiles)),
      jobs(workspace.take<Job>(tiles + workers / 2)),
      queue(workspace.take<Queue>(1)) {}

void fill_plan(const Plan& plan, const Visibility& rules, const Context& context) {
  gpu::launch(plan_tiles, {.ctas = kPlanCtas, .threads = kPlanThreads}, context, plan, rules);
}

}  // namespace blocksieve::sm90
