// Tiles go head after head, so that those running together share keys in the L2 cache, and within a head the longest
// first, so that its tiles end together. A tile leaves its head only if it would start too late to end with the rest.
// With Plan::keeps_order, that is the only tile that moves.
#include <cooperative_groups.h>
#include <cooperative_groups/scan.h>

#include <cub/block/block_scan.cuh>

#include "cuda/runtime/kernel.cuh"
#include "cuda/sm90/common/plan.hpp"

namespace blocksieve::sm90 {
namespace {

namespace cg = cooperative_groups;

constexpr int kCountingLanes = 2;
constexpr int kBucketsPerThread = 4;
constexpr int kBuckets = kBucketsPerThread * kPlanThreads;
constexpr int kNoBucket = -1;

// What a tile costs beside its chunks, in chunks.
constexpr int kTileOverhead = 2;

struct Costs {
  float total;
  float largest;

  static __device__ Costs join(const Costs& a, const Costs& b) {
    return {a.total + b.total, fmaxf(a.largest, b.largest)};
  }
};

template <Side kSide>
__device__ void count_chunks(const Plan& plan) {
  // Whole warps go round the loop, for the sake of the sum.
  constexpr int kTilesPerWarp = gpu::kWarp / kCountingLanes;
  gpu::for_each_group(ceil_div(plan.tiles, kTilesPerWarp) * kTilesPerWarp, kCountingLanes, [&](int64_t item) {
    const int number = std::min(static_cast<int>(item), plan.tiles - 1);
    const int part = gpu::lane_index() % kCountingLanes;
    const Tiling::Tile tile = plan.sweep.tiling.tile(number);
    const int chunks = tile.rows > 0 ? gpu::Route<kSide>(plan.sweep, tile).count(plan.sweep, part, kCountingLanes) : 0;
    plan.chunks[number] = gpu::sum_over(kCountingLanes, chunks);
  });
}

// Half a tile runs on one consumer, in about two thirds of the whole's time. That wastes work, so it is kept for the
// few tiles that would end long after all others, or else for a last round that would leave most workers idle.
struct Halving {
  int first = 0;  // this many at the front of the order
  int last = 0;   // and this many at its end

  __device__ Halving(const Plan& plan, int long_tiles) {
    if (!plan.halves) return;
    if (long_tiles > 0 && 2 * long_tiles <= plan.workers) {
      first = long_tiles;
    } else {
      last = plan.halved_at_end();
    }
  }

  __device__ void write_jobs(const Plan& plan, int tile, int chunks, int rank) const {
    const int into_last = rank - (plan.tiles - last);
    Job* const job = plan.jobs + rank + std::min(rank, first) + std::max(into_last, 0);
    const bool halved = rank < first || into_last >= 0;
    job[0] = Job::of(tile, chunks, halved ? Part::kFirstHalf : Part::kWhole);
    if (halved) job[1] = Job::of(tile, chunks, Part::kSecondHalf);
  }
};

// Says how early a tile must start, as a bucket of the sort. Time is measured in the cost that is still to be started.
class Urgency {
 public:
  // A tile starts while each worker still has 1 to 4 times its cost ahead. A long lead evens the end out better, but
  // mixes the heads of that many rounds in the cache, so it is held to a fifth of the rounds.
  __device__ Urgency(const Plan& plan, const Costs& all)
      : plan_(plan),
        largest_(all.largest),
        lead_(fminf(fmaxf(0.2F * plan.tiles, plan.workers), 4.0F * plan.workers)),
        buckets_per_cost_(kBuckets / measure(all.total, all.largest, all.total)) {}

  // `remaining` is the cost of the tiles from this one on, in their natural order.
  [[nodiscard]] __device__ int bucket(int tile, float cost, float remaining) const {
    const float* const head = plan_.cost_from_head + tile / plan_.sweep.tiling.per_head();
    const float in_head = plan_.keeps_order ? remaining : head[1] + (head[0] - head[1]) * __fdividef(cost, largest_);
    return std::clamp(kBuckets - 1 - static_cast<int>(measure(in_head, cost, remaining) * buckets_per_cost_), 0,
                      kBuckets - 1);
  }

 private:
  // The last term keeps tiles of equal cost in their natural order.
  [[nodiscard]] __device__ float measure(float in_head, float cost, float remaining) const {
    return fmaxf(in_head, lead_ * cost) + remaining / 16;
  }

  const Plan& plan_;
  float largest_;
  float lead_;
  float buckets_per_cost_;
};

// Each warp has a run of tiles. All its lanes call `visit(tile, cost)` together; past the last tile the cost is 0.
template <typename Visit>
__device__ void for_own_tiles(const Plan& plan, const Visit& visit) {
  const int run = ceil_div(plan.tiles, kPlanThreads) * gpu::kWarp;
  const int begin = gpu::warp_index() * run;
  const int end = std::min(begin + run, plan.tiles);
  const auto cost_of = [&](int tile) { return tile < end ? plan.chunks[tile] + kTileOverhead : 0; };
  int next_cost = cost_of(begin + gpu::lane_index());
  for (int first = begin; first < end; first += gpu::kWarp) {
    const int tile = first + gpu::lane_index();
    const int cost = next_cost;
    next_cost = cost_of(tile + gpu::kWarp);
    visit(tile, cost);
  }
}

// Adds 1 to the lane's bucket, if it has one, and gives the count before. Lanes that share a bucket add together.
__device__ int count_in(int* counts, int bucket) {
  const uint32_t sharers = __match_any_sync(gpu::kAllLanes, bucket);
  const int before_lane = count_bits(sharers & ((1U << gpu::lane_index()) - 1));
  const int before_warp = bucket != kNoBucket && before_lane == 0 ? atomicAdd(&counts[bucket], count_bits(sharers)) : 0;
  return __shfl_sync(gpu::kAllLanes, before_warp, lowest_bit(sharers)) + before_lane;
}

// A counting sort, by one CTA.
__device__ void order_tiles(const Plan& plan) {
  using CostScan = cub::BlockScan<Costs, kPlanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  using CountScan = cub::BlockScan<int, kPlanThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ CostScan::TempStorage cost_storage;
  __shared__ CountScan::TempStorage count_storage;
  __shared__ int buckets[kPlanThreads][kBucketsPerThread];
  __shared__ int long_tiles;

  for (int& count : buckets[threadIdx.x]) count = 0;
  if (threadIdx.x == 0) long_tiles = 0;
  Costs own{};
  for_own_tiles(plan, [&](int /*tile*/, float cost) { own = Costs::join(own, {cost, cost}); });
  Costs before{};
  Costs all{};
  CostScan(cost_storage).ExclusiveScan(own, before, Costs{}, [](auto a, auto b) { return Costs::join(a, b); }, all);

  const auto with_remaining = [&](const auto& visit) {
    float remaining = all.total - __shfl_sync(gpu::kAllLanes, before.total, 0);
    for_own_tiles(plan, [&](int tile, int cost) {
      visit(tile, cost, remaining - cg::exclusive_scan(cg::tiled_partition<gpu::kWarp>(cg::this_thread_block()), cost));
      remaining -= __reduce_add_sync(gpu::kAllLanes, cost);
    });
  };
  with_remaining([&](int tile, int cost, float remaining) {
    if (cost > 0 && tile % plan.sweep.tiling.per_head() == 0)
      plan.cost_from_head[tile / plan.sweep.tiling.per_head()] = remaining;
  });
  if (threadIdx.x == 0) plan.cost_from_head[plan.tiles / plan.sweep.tiling.per_head()] = 0;
  __syncthreads();

  const Urgency urgency(plan, all);
  int* const counts = &buckets[0][0];
  with_remaining([&](int tile, int cost, float remaining) {
    const int bucket = cost > 0 ? urgency.bucket(tile, cost, remaining) : kNoBucket;
    const int place = count_in(counts, bucket);
    if (cost > 0) plan.places[tile] = {bucket, place};
    if (static_cast<float>(cost) * plan.workers > 1.1F * all.total) atomicAdd(&long_tiles, 1);
  });
  __syncthreads();
  CountScan(count_storage).ExclusiveSum(buckets[threadIdx.x], buckets[threadIdx.x]);
  __syncthreads();
  const Halving halving(plan, long_tiles);
#pragma unroll 2
  for (int tile = static_cast<int>(threadIdx.x); tile < plan.tiles; tile += kPlanThreads) {
    const Place place = plan.places[tile];
    halving.write_jobs(plan, tile, plan.chunks[tile], counts[place.bucket] + place.in_bucket);
  }
  if (threadIdx.x == 0) *plan.queue = {.jobs = plan.tiles + halving.first + halving.last, .next = plan.workers};
}

template <Side kSide>
BLOCKSIEVE_DEVICE void make_plan(const Plan& plan) {
  gpu::wait_for_earlier_kernels();
  count_chunks<kSide>(plan);
  cg::cluster_group::sync();
  if (blockIdx.x == 0) order_tiles(plan);
}

}  // namespace

// One cluster, so that counting and ordering need only one launch.
#define SM90_PLAN(name, side)                                                                     \
  extern "C" __global__ void __cluster_dims__(kPlanCtas, 1, 1) __launch_bounds__(kPlanThreads, 1) \
      name(const __grid_constant__ Plan plan) {                                                   \
    make_plan<Side{side}>(plan);                                                                  \
  }
BLOCKSIEVE_DEFINE_KERNELS(kPlan, BLOCKSIEVE_SM90_PLAN, SM90_PLAN);

}  // namespace blocksieve::sm90
