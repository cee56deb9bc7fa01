#include "cuda/sm90/forward_8bit/forward.hpp"

namespace blocksieve::sm90::eight_bit {

void launch_forward(const Problem& problem, const Plan& plan, const Context& context) {
  const int rows = plan.sweep.tiling.rows();
  const Arguments arguments{
      {.q = map_rows(problem.q, rows),
       .k = {},
       .v = {},
       .out = map_rows(problem.out, gpu::kWarpRows),
       .slope_matrix = problem.slope.exists() ? map_rows(problem.slope.matrix, rows) : CUtensorMap{},
       .q_rows = problem.q,
       .out_rows = problem.out,
       .lse = problem.lse,
       .plan = plan,
       .scale = gpu::Scale::of(problem),
       .chunks = problem.chunks,
       .slope = problem.slope,
       .modifiers = {},
       .carried = nullptr,
       .staggered = false},
      problem.quantized,
      gpu::key_chunks(problem),
      static_cast<int>(problem.kv_heads)};
  choose_kernel(kForward, problem.q.dtype, problem.dim, rows, kind_of(problem))
      .launch(plan.ctas, context, arguments, !plan.is_implicit());
}

void list_forward(std::vector<KernelNeeds>& kernels) {
  for (const ForwardKind kind : {ForwardKind::kPlain, ForwardKind::kVideo})
    list_family(kernels, kForward, kWidestQuantized, kind);
}

}  // namespace blocksieve::sm90::eight_bit
