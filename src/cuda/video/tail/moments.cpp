#include "cuda/video/tail/moments.hpp"

#include "cuda/runtime/launch.hpp"
#include "cuda/runtime/runtime.hpp"

namespace blocksieve::gpu {
namespace {

Packed take_slopes(const Tilting& job, Workspace& workspace) {
  return {job.all_kv_heads(), width_for(job.dim()), job.dim(), workspace};
}

}  // namespace

size_t moments_workspace_bytes(const Moments& moments) {
  Workspace workspace;
  [[maybe_unused]] const Parts parts(moments, workspace);
  return workspace.bytes();
}

void find_moments(const Moments& moments, const Context& context) {
  const DeviceScope scope(moments.k.device);
  Workspace workspace(context.workspace);
  const Parts parts(moments, workspace);
  const auto heads = static_cast<int>(moments.batch * moments.kv_heads);
  const auto [dtype, is_vector] =
      TokenFormat{moments.k, moments.values.tokens, moments.pooled_keys, moments.pooled_values};
  launch(kSumMoments(dtype, is_vector, moments.dim > kSquare ? kMaxDim : kSquare),
         Grid{heads * parts.count * parts.squares * parts.squares, kSamplingWarps * kWarp}.early(), context, moments,
         parts);
  launch(kJoinMoments(dtype), Grid{heads, kJoiningWarps * kWarp}.early(), context, moments, parts);
}

size_t tilt_workspace_bytes(const Tilting& tilting) {
  Workspace workspace;
  take_slopes(tilting, workspace);
  return workspace.bytes();
}

void tilt(const Tilting& tilting, const Context& context) {
  const DeviceScope scope(tilting.q.device);
  Workspace workspace(context.workspace);
  const Packed slopes = take_slopes(tilting, workspace);
  const auto [dtype, is_vector] = TokenFormat{tilting.q, tilting.out};
  launch(kPackSlopes(dtype), {static_cast<int>(tilting.all_kv_heads() * slopes.tiles), kCoveringThreads}, context,
         tilting, slopes);
  launch(kTilt(dtype, is_vector, width_for(tilting.dim())), Grid::covering(all_runs(tilting) * kWarp), context, tilting,
         slopes);
}

}  // namespace blocksieve::gpu
