// Orders a video's tokens by video/stages/ordering.hpp. A launch does one level of halvings for all planes, until the
// runs fit shared memory. One more does the rest. Both kernels give a split the same result.

#include "cuda/runtime/kernel.cuh"
#include "cuda/video/order/halving.cuh"
#include "cuda/video/order/order.hpp"
#include "cuda/video/order/subtree.cuh"

namespace blocksieve::gpu {
namespace {

// The run of a level that a CTA takes.
struct OwnRun {
  Plane plane;
  Split split;
  int64_t first_of_plane;

  BLOCKSIEVE_DEVICE OwnRun(const Ordering& ordering, int level)
      : plane(ordering.plane(blockIdx.x >> level)),
        split(ordering.split(plane, level, static_cast<int>(blockIdx.x & ((1U << level) - 1)))),
        first_of_plane(ordering.first_token(plane)) {}
};

}  // namespace

// Dynamic shared memory holds a sample, and then the lists of a run of up to `room` places.
extern "C" __global__ void __launch_bounds__(Halving::kMostWarps* kWarp)
    sieve_video_order_halve(const __grid_constant__ Ordering ordering, const OrderScratch scratch, int level,
                            int room) {
  __shared__ Halving::SharedMemory shared;
  extern __shared__ Features sample[];
  const OwnRun run(ordering, level);
  if (!run.split.exists()) return;
  const int64_t first = run.first_of_plane + run.split.places.begin;
  int* const shared_lists = reinterpret_cast<int*>(sample);
  const Lists lists = run.split.places.size() <= room
                          ? Lists{shared_lists, shared_lists + room}
                          : Lists{scratch.lists.ranks + first, scratch.lists.tokens + first};
  Halving(run.split, ordering.order(run.plane), scratch.table.features + run.first_of_plane, lists, shared).run(sample);
}
BLOCKSIEVE_CHECK_KERNEL(kHalve, sieve_video_order_halve);

extern "C" __global__ void __launch_bounds__(Subtree::kMostWarps* kWarp, 2)
    sieve_video_order_subtrees(const __grid_constant__ Ordering ordering, const OrderScratch scratch, int level,
                               int room) {
  __shared__ Subtree::SharedMemory shared;
  extern __shared__ Subtree::TeamMemory team_memory[];
  const OwnRun run(ordering, level);
  if (!run.split.exists()) return;
  Subtree(run.split, run.plane.side, shared, team_memory, room)
      .run(ordering.order(run.plane), scratch.table.features + run.first_of_plane,
           scratch.lists.tokens + run.first_of_plane);
}
BLOCKSIEVE_CHECK_KERNEL(kHalveSubtrees, sieve_video_order_subtrees);

}  // namespace blocksieve::gpu
