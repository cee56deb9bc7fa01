// The backward kernels, as the host sees them.
//
// One takes tiles of keys and gives dk and dv; the other takes tiles of queries and gives dq. Both compute P and dP,
// which makes seven products of five. But nothing is added atomically, so the bits repeat and there is no float copy of
// dq; and with blocks of 64 keys those additions alone would take longer than the two products.
#pragma once

#include <cuda.h>

#include "cuda/common/backward.hpp"
#include "cuda/sm90/plan.hpp"
#include "cuda/sm90/tensor_map.hpp"

namespace blocksieve::sm90 {

// Each pair of tensors is (q, d_out) or (k, v).
struct alignas(kMapAlignment) BackwardArguments {
  CUtensorMap rows[2];
  CUtensorMap columns[2];
  gpu::Gradient results[2];  // dk and dv, or only dq
  gpu::StatisticsTable statistics;
  Plan plan;
  float scale_in_base_two;
};

struct BackwardPlans {
  Plan keys;
  Plan queries;
};

// Queues both kernels, right behind one that fills a plan.
void launch_backward(const gpu::BackwardSetup& setup, const BackwardPlans& plans, const Context& context);

void list_backward(std::vector<KernelNeeds>& kernels);

}  // namespace blocksieve::sm90
