#include "cuda/sm90/forward/forward.hpp"

namespace blocksieve::sm90 {

bool outgrows_cache(const Problem& problem) {
  const int64_t head_bytes = int64_t{problem.visibility.kv_tokens} * problem.dim * 2 * element_bytes(problem.k.dtype);
  return 2 * head_bytes > gpu::facts(problem.q.device).l2_bytes;
}

ForwardKind kind_of(const Problem& problem) {
  if (is_given(problem.chunks.q_order)) return ForwardKind::kVideo;
  return problem.modifiers.drops() ? ForwardKind::kDropout : ForwardKind::kPlain;
}

float* take_carried(const Problem& problem, const Plan& plan, Workspace& workspace) {
  const bool sums_divisor = problem.dim <= kWidestKernel && !problem.modifiers.drops();
  const int segment = longest_segment(problem.q.dtype == BLOCKSIEVE_FLOAT16, sums_divisor);
  if (problem.eight_bit || problem.visibility.kv_tokens <= segment) return nullptr;
  return workspace.take<float>(int64_t{plan.ctas} * carried_floats(gpu::width_for(problem.dim)));
}

void launch_forward(const Problem& problem, const Plan& plan, float* carried, const Context& context) {
  const gpu::DeviceFacts& device = gpu::facts(problem.q.device);
  const Visibility& rules = problem.visibility;
  const int rows = plan.sweep.tiling.rows();
  const Arguments arguments{
      .q = map_rows(problem.q, rows),
      .k = problem.has_keys() ? map_chunks(problem.k) : CUtensorMap{},
      .v = problem.has_keys() ? map_chunks(problem.v) : CUtensorMap{},
      .out = map_rows(problem.out, gpu::kWarpRows),
      .slope_matrix = problem.slope.exists()
                          ? map_rows(problem.slope.matrix, problem.dim > kWidestKernel ? kChunk : rows)
                          : CUtensorMap{},
      .q_rows = problem.q,
      .out_rows = problem.out,
      .lse = problem.lse,
      .plan = plan,
      .scale = gpu::Scale::of(problem),
      .chunks = problem.chunks,
      .slope = problem.slope,
      .modifiers = problem.modifiers,
      .carried = carried,
      .staggered = (rows == kConsumerRows || plan.keeps_order) && rules.sees_whole_rows() && outgrows_cache(problem),
      .most_workers = pipelines_for(rows) * device.multiprocessors};
  choose_kernel(kForward, problem.q.dtype, problem.dim, rows, kind_of(problem))
      .launch(plan.ctas, context, arguments, !plan.is_implicit());
}

void list_forward(std::vector<KernelNeeds>& kernels) {
  for (const ForwardKind kind : {ForwardKind::kPlain, ForwardKind::kVideo})
    list_family(kernels, kForward, kMaxDim, kind);
  list_family(kernels, kForward, kWidestKernel, ForwardKind::kDropout);
}

}  // namespace blocksieve::sm90
