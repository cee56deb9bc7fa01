// Orders a video's tokens by video/stages/ordering.hpp. A launch does one level of halvings for all planes, and a CTA
// one split.
#include "cuda/runtime/launch.cuh"
#include "cuda/video/order/halving.cuh"
#include "cuda/video/order/order.hpp"

namespace blocksieve::gpu {
namespace {

constexpr int kMostWarps = Halving::kMostWarps;
// The lists of this many places fit the shared memory of every GPU.
constexpr int kMostSharedPlaces = 10'000;
// These share a launch, so that the second finds its features in the cache.
constexpr int kLastLevels = 2;

struct OrderScratch {
  FeatureTable table;
  Lists lists;  // [planes, places], for the runs that are too long for shared memory

  OrderScratch(const Ordering& ordering, Workspace& workspace)
      : table(ordering, workspace),
        lists{workspace.take<int>(ordering.all_tokens()), workspace.take<int>(ordering.all_tokens())} {}
};

// A CTA halves one run of `level`, and then its halves, down to `depth` levels in all. Its dynamic shared memory holds
// a sample, and then the lists of a run of up to `room` places.
__global__ void __launch_bounds__(kMostWarps* kWarp)
    video_order_halve(const __grid_constant__ Ordering ordering, const OrderScratch scratch, int level, int depth,
                      int room) {
  __shared__ Halving::SharedMemory shared;
  extern __shared__ Features sample[];
  const auto index = static_cast<int>(blockIdx.x >> level);
  const auto run = static_cast<int>(blockIdx.x - (index << level));
  const Plane plane = ordering.plane(index);
  const int64_t first_of_plane = ordering.first_token(plane);
  for (int node = 1; node < 1 << depth; ++node) {
    const int down = 31 - __clz(node);
    const Split split = ordering.split(plane, level + down, (run << down) + node - (1 << down));
    if (!split.exists()) continue;
    const int64_t first = first_of_plane + split.places.begin;
    int* const shared_lists = reinterpret_cast<int*>(sample);
    const Lists lists = split.places.size() <= room ? Lists{shared_lists, shared_lists + room}
                                                    : Lists{scratch.lists.ranks + first, scratch.lists.tokens + first};
    Halving(split, ordering.order(plane), scratch.table.features + first_of_plane, lists, shared).run(sample);
    __syncthreads();
  }
}

int shared_bytes_for(int room) {
  return static_cast<int>(std::max(kSamples * sizeof(Features), 2 * sizeof(int) * room));
}

// Tuned on an H100, at wan-480p and wan-720p. Each divides kMostWarps, which fill a multiprocessor's registers.
int warps_for(int places) {
  if (places > 8192) return kMostWarps;
  if (places > 3072) return kMostWarps / 2;
  if (places > 1024) return 4;
  return places > 256 ? 2 : 1;
}

}  // namespace

size_t order_workspace_bytes(const Ordering& ordering) {
  Workspace workspace;
  const OrderScratch scratch(ordering, workspace);
  return workspace.bytes();
}

void order(const Ordering& ordering, const Context& context) {
  const DeviceScope scope(ordering.q.device);
  Workspace workspace(context.workspace);
  const OrderScratch scratch(ordering, workspace);
  find_features(ordering, scratch.table, context);
  for (int level = 0, depth = 1; level < ordering.levels(); level += depth) {
    if (ordering.levels() - level == kLastLevels) depth = kLastLevels;
    const int places = ordering.layout.grid.size() >> level;
    // Runs end at the edges of blocks, so they are a little uneven.
    const int longest = places + 2 * kVideoQueries;
    const int room = longest <= kMostSharedPlaces ? longest : 0;
    const Grid grid{.ctas = static_cast<int>(ordering.planes() << level),
                    .threads = warps_for(places) * kWarp,
                    .shared_bytes = shared_bytes_for(room),
                    .most_shared_bytes = shared_bytes_for(kMostSharedPlaces)};
    launch(video_order_halve, grid, context, ordering, scratch, level, depth, room);
  }
}

}  // namespace blocksieve::gpu
