#include "cuda/video/order/order.hpp"

#include <bit>

#include "cuda/runtime/launch.hpp"
#include "cuda/runtime/runtime.hpp"

namespace blocksieve::gpu {
namespace {

// The lists of this many places fit the shared memory of every GPU.
constexpr int kMostSharedPlaces = 10'000;
// Two CTAs share a multiprocessor for runs up to this length. Tuned on an H200, at wan-480p and wan-720p.
constexpr int kMostNarrowPlaces = 12'288;

void find_features(const Ordering& ordering, const FeatureTable& table, const Context& context) {
  const auto [dtype, is_vector] = TokenFormat{ordering.q, ordering.k};
  const int64_t key_heads = ordering.batch * ordering.kv_heads;
  launch(kFindBases(dtype, is_vector), {static_cast<int>(ordering.planes() + key_heads), kBasisWarps * kWarp}, context,
         ordering, table);
  launch(kFindFeatures(dtype, is_vector, width_for(ordering.dim)),
         Grid{static_cast<int>(key_heads * ceil_div(ordering.layout.kv_tokens, kCtaKeys)), kCoveringThreads}.early(),
         context, ordering, table, static_cast<int>(ordering.heads / ordering.kv_heads));
}

int shared_bytes_for(int room) {
  return static_cast<int>(std::max(kSamples * sizeof(Features), 2 * sizeof(int) * room));
}

void halve(const Ordering& ordering, const OrderScratch& scratch, int level, const Context& context) {
  const int longest = ordering.longest_run(level);
  const int room = longest <= kMostSharedPlaces ? longest : 0;
  const int warps = longest > kMostNarrowPlaces ? kMostHalvingWarps : kMostHalvingWarps / 2;
  const Grid grid{.ctas = static_cast<int>(ordering.planes() << level),
                  .threads = warps * kWarp,
                  .shared_bytes = shared_bytes_for(room),
                  .most_shared_bytes = shared_bytes_for(kMostSharedPlaces)};
  launch(kHalve, grid, context, ordering, scratch, level, room);
}

// Gives false if the runs of this level are still too long.
bool try_subtrees(const Ordering& ordering, const OrderScratch& scratch, int level, const Context& context) {
  const int room = ordering.longest_run(level);
  const auto warps = static_cast<int>(std::bit_ceil<uint32_t>(ceil_div(room, SubtreeShape::kLanePlaces * kWarp)));
  const int offered = facts(ordering.q.device).shared_bytes - SubtreeShape::kStaticBytes;
  if (warps > SubtreeShape::kMostWarps || SubtreeShape::shared_bytes(warps, room) > offered) return false;
  const Grid grid{.ctas = static_cast<int>(ordering.planes() << level),
                  .threads = warps * kWarp,
                  .shared_bytes = SubtreeShape::shared_bytes(warps, room),
                  .most_shared_bytes = offered};
  launch(kHalveSubtrees, grid, context, ordering, scratch, level, room);
  return true;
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
  for (int level = 0; level < ordering.levels() && !try_subtrees(ordering, scratch, level, context); ++level) {
    halve(ordering, scratch, level, context);
  }
}

}  // namespace blocksieve::gpu
