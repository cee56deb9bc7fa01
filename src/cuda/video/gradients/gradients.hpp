// The stages of video/stages/gradients.hpp.
#pragma once

#include "core/backend.hpp"
#include "cuda/runtime/kernel.hpp"
#include "cuda/video/packed.hpp"
#include "video/stages/gradients.hpp"

namespace blocksieve::gpu {

void restore_biases(const Biasing& job, const Context& context);
size_t tilt_gradients_workspace_bytes(const TiltGradients& job);
void find_d_shares(const TiltGradients& job, const Context& context);
void add_tilt_to_dq(const TiltGradients& job, const Context& context);
void unpool(const Unpooling& job, const Context& context);

struct BothSlopes {
  Packed plain;
  Packed transposed;
  float* of_probe;  // as in Slope
};

BLOCKSIEVE_HOST_DEVICE int bands_per_head(const Tilting& job) { return ceil_div(job.places(), int{kWarpRows}); }

inline constexpr Kernel<void(Biasing)> kRestoreBiases{KernelId::sieve_video_restore_biases};
inline constexpr auto kPackBothSlopes =
    family<void(Tilting, BothSlopes)>({BLOCKSIEVE_VIDEO_PACK_BOTH_SLOPES(BLOCKSIEVE_VARIANT)});
// It writes dq if the last is true, and else the gradient of the shares.
inline constexpr auto kTiltGradients =
    family<void(TiltGradients, BothSlopes, bool)>({BLOCKSIEVE_VIDEO_TILT_GRADIENTS(BLOCKSIEVE_VARIANT)});
inline constexpr auto kUnpool = family<void(Unpooling, TeamSize)>({BLOCKSIEVE_VIDEO_UNPOOL(BLOCKSIEVE_VARIANT)});

}  // namespace blocksieve::gpu
