// The forward kernel, as the host sees it.
#pragma once

#include <cuda.h>

#include "cuda/common/attention_kernel.hpp"
#include "cuda/common/tokens/format.hpp"
#include "cuda/sm90/common/plan.hpp"
#include "cuda/sm90/common/tensor_map.hpp"

namespace blocksieve::sm90 {

// A video's kernel follows an order of the queries, and has pooled keys. As choices at run time, that and dropout made
// registers spill. Both take tiles of 128 queries.
enum class ForwardKind : uint8_t { kPlain, kVideo, kDropout };

// In keys: the tensor cores sum at most so many in one go, since they round their running sums toward zero. That
// cancels in part between the output and its divisor, if they sum that too. What is left stays under half a last place.
constexpr int longest_segment(bool is_half, bool sums_divisor) {
  return (is_half ? 1 : 8) * (sums_divisor ? 65'536 : 16'384);
}

// The floats in which a CTA carries its sums from one segment to the next. See carry.cuh.
constexpr int carried_floats(int width) { return kConsumers * kWarpgroup * (width / 2 + 8); }

struct alignas(kMapAlignment) Arguments {
  CUtensorMap q;
  CUtensorMap k;
  CUtensorMap v;
  CUtensorMap out;
  CUtensorMap slope_matrix;
  Tensor q_rows;
  Tensor out_rows;
  Tensor lse;
  Plan plan;
  gpu::Scale scale;
  ChunkRules chunks;
  Slope slope;
  Modifiers modifiers;
  float* carried;        // for each CTA, if a row may have several segments
  bool staggered;        // see TileScheduler::first_chunk
  int most_workers = 1;  // of any plan on this device
};

// Whether a head's keys and values, in 16 bits, are too many for the half of the L2 cache that is near a worker.
bool outgrows_cache(const Problem& problem);

ForwardKind kind_of(const Problem& problem);

// Null if the problem needs none.
float* take_carried(const Problem& problem, const Plan& plan, Workspace& workspace);

// Queues the kernel, right behind the one that fills the plan. The problem's tensors have vector rows.
void launch_forward(const Problem& problem, const Plan& plan, float* carried, const Context& context);

void list_forward(std::vector<KernelNeeds>& kernels);

inline constexpr auto kForward = gpu::family<void(Arguments)>({BLOCKSIEVE_SM90_FORWARD(BLOCKSIEVE_VARIANT)});

// From either precision's family.
template <typename Family>
auto choose_kernel(const Family& family, int32_t dtype, int dim, int rows, ForwardKind kind) {
  const bool has_short_tiles = kind == ForwardKind::kPlain && dim <= kWidestKernel;
  return gpu::AttentionKernel(family, dtype, gpu::width_for(dim), has_short_tiles ? rows : kConsumers * kConsumerRows,
                              kind);
}

template <typename Family>
void list_family(std::vector<KernelNeeds>& kernels, const Family& family, int widest, ForwardKind kind) {
  gpu::list_choices(kernels, widest,
                    [&](int32_t dtype, int dim, int rows) { return choose_kernel(family, dtype, dim, rows, kind); });
}

}  // namespace blocksieve::sm90
