#include "cuda/video/gradients/gradients.hpp"

#include "cuda/runtime/launch.hpp"
#include "cuda/runtime/runtime.hpp"

namespace blocksieve::gpu {
namespace {

BothSlopes take_both_slopes(const Tilting& job, Workspace& workspace) {
  const auto take = [&] { return Packed(job.all_kv_heads(), width_for(job.dim()), job.dim(), workspace); };
  return {take(), take(), workspace.take<float>(job.all_kv_heads() * kMaxDim)};
}

void launch_tilt_gradients(const TiltGradients& job, bool writes_dq, const Context& context) {
  const Tilting& tilting = job.tilting;
  const DeviceScope scope(tilting.q.device);
  Workspace workspace(context.workspace);
  const BothSlopes slopes = take_both_slopes(tilting, workspace);
  const auto [dtype, is_vector] = TokenFormat{tilting.q, job.dq};
  launch(kPackBothSlopes(dtype), {static_cast<int>(tilting.all_kv_heads() * slopes.plain.tiles), kCoveringThreads},
         context, tilting, slopes);
  launch(kTiltGradients(dtype, is_vector, width_for(tilting.dim())),
         Grid::covering(tilting.q.shape[0] * tilting.q.shape[1] * bands_per_head(tilting) * kWarp), context, job,
         slopes, writes_dq);
}

}  // namespace

void restore_biases(const Biasing& job, const Context& context) {
  const DeviceScope scope(job.biases.device);
  launch(kRestoreBiases, Grid::covering(row_count(job.biases)), context, job);
}

size_t tilt_gradients_workspace_bytes(const TiltGradients& job) {
  Workspace workspace;
  take_both_slopes(job.tilting, workspace);
  return workspace.bytes();
}

void find_d_shares(const TiltGradients& job, const Context& context) { launch_tilt_gradients(job, false, context); }

void add_tilt_to_dq(const TiltGradients& job, const Context& context) { launch_tilt_gradients(job, true, context); }

void unpool(const Unpooling& job, const Context& context) {
  const DeviceScope scope(job.dk.device);
  const auto [dtype, is_vector] = TokenFormat{job.d_keys, job.dk, job.dv};
  launch(kUnpool(dtype, is_vector), Grid::covering(job.dk.shape[0] * job.dk.shape[1] * job.pooling.blocks * kWarp),
         context, job, TeamSize(job.pooling.keys.dim()));
}

}  // namespace blocksieve::gpu
