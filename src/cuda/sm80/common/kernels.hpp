// The portable kernels, as the host sees them. `shared_bytes` is what the GPU offers a CTA.
#pragma once

#include <vector>

#include "cuda/common/attention.hpp"
#include "cuda/common/attention_kernel.hpp"
#include "cuda/common/backward/backward.hpp"
#include "cuda/sm80/common/tile_order.hpp"

namespace blocksieve::sm80 {

// The least that any GPU from compute capability 8.0 on offers. Every problem has a kernel that fits.
inline constexpr int kLeastSharedBytes = 99 * 1024;

// Of a staged problem, in its precision.
void launch_forward(const Problem& problem, const TileOrder& order, int shared_bytes, const Context& context);

gpu::BackwardLayout backward_layout(const Backward& pass, int shared_bytes);
void launch_backward(const gpu::BackwardSetup& setup, int shared_bytes, const Context& context);

// These add every kernel that the above may launch.
void list_forward(std::vector<KernelNeeds>& kernels, int shared_bytes);
void list_backward(std::vector<KernelNeeds>& kernels, int shared_bytes);

struct ForwardArguments {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor out;
  Tensor lse;
  TileOrder order;
  gpu::Scale scale;
  Modifiers modifiers;
  ChunkRules chunks;
  Quantized quantized;
  gpu::Tiling key_chunks;
};

struct BackwardArguments {
  Tensor rows[2];
  Tensor columns[2];
  gpu::Gradient results[2];  // by role: dv and dk, or nothing and dq
  gpu::Gradient shared_dq;   // has sums only if a tile of keys is to add to them
  gpu::Sweep sweep;
  gpu::StatisticsTable statistics;
  float scale_in_base_two;
  Modifiers modifiers;
  PooledKeys pooled;
  gpu::Gradient d_biases;
};

inline constexpr auto kForward = gpu::family<void(ForwardArguments)>({BLOCKSIEVE_SM80_FORWARD(BLOCKSIEVE_VARIANT)});
inline constexpr auto kForward8Bit =
    gpu::family<void(ForwardArguments)>({BLOCKSIEVE_SM80_FORWARD_8BIT(BLOCKSIEVE_VARIANT)});
inline constexpr auto kBackward = gpu::family<void(BackwardArguments)>({BLOCKSIEVE_SM80_BACKWARD(BLOCKSIEVE_VARIANT)});

}  // namespace blocksieve::sm80
