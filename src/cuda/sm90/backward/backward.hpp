// The backward kernels, as the host sees them.
//
// One takes tiles of keys and gives dk and dv; the other takes tiles of queries and gives dq. Both compute S and dP, so
// together they do seven products where five would do, but their result is deterministic. Where dq has sums, the first
// adds its partial dq to them, and the second is left out.
#pragma once

#include <cuda.h>

#include <optional>

#include "cuda/common/attention_kernel.hpp"
#include "cuda/common/backward/backward.hpp"
#include "cuda/sm90/common/plan.hpp"
#include "cuda/sm90/common/tensor_map.hpp"

namespace blocksieve::sm90 {

// A fused kernel also sums dq. A modified one has dropout and pooled keys. Like those for wide heads, it takes only
// tiles of 128 queries or 64 keys.
enum class BackwardKind : uint8_t { kPlain, kFused, kModified };

inline bool is_modified(const Backward& pass) { return pass.modifiers.drops() || pass.pooled.any(); }

// Each pair of tensors is (q, d_out) or (k, v).
struct alignas(kMapAlignment) BackwardArguments {
  CUtensorMap rows[2];
  CUtensorMap columns[2];
  gpu::Gradient results[2];  // dk and dv, or only dq
  gpu::Gradient shared_dq;   // if the tiles of keys add to its sums
  gpu::StatisticsTable statistics;
  Plan plan;
  float scale_in_base_two;
  Modifiers modifiers;
  PooledKeys pooled;
  gpu::Gradient d_biases;
};

struct BackwardPlans {
  Plan keys;
  std::optional<Plan> queries;  // unless dq has sums
};

// Queues a kernel for each plan.
void launch_backward(const gpu::BackwardSetup& setup, const BackwardPlans& plans, const Context& context);

void list_backward(std::vector<KernelNeeds>& kernels);

inline constexpr auto kBackward = gpu::family<void(BackwardArguments)>({BLOCKSIEVE_SM90_BACKWARD(BLOCKSIEVE_VARIANT)});

}  // namespace blocksieve::sm90
