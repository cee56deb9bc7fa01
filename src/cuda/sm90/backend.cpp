#include "cuda/sm90/backend.hpp"

#include "core/error.hpp"
#include "cuda/common/runtime.hpp"
#include "cuda/common/staging.hpp"
#include "cuda/sm90/forward.hpp"

namespace blocksieve::sm90 {
namespace {

std::string objection(const Problem& problem) {
  if (problem.q.device == BLOCKSIEVE_CPU) return "the tensors are on the CPU";
  if (const int capability = gpu::facts(problem.q.device).capability; capability != 90) {
    return text("the GPU has compute capability ", capability / 10, ".", capability % 10, ", not 9.0");
  }
  if (problem.q.dtype == BLOCKSIEVE_FLOAT32) return "q is float32, not bfloat16 or float16";
  if (problem.dim > kWidestKernel) return text("the head size is ", problem.dim, ", over ", kWidestKernel);
  const double tiles = static_cast<double>(problem.batch) * problem.heads * Tiling(problem).per_head;
  if (tiles > kMaxTiles) return text("q has ", tiles, " tiles of queries, over ", kMaxTiles);
  return {};
}

Problem with_vector_rows(Problem problem, Workspace& workspace) {
  for (Tensor* tensor : {&problem.q, &problem.k, &problem.v, &problem.out}) {
    *tensor = gpu::with_vector_rows(*tensor, workspace);
  }
  return problem;
}

size_t workspace_bytes(const Problem& problem) {
  Workspace workspace;
  [[maybe_unused]] const Plan plan(with_vector_rows(problem, workspace), workspace);
  return workspace.bytes();
}

void forward(const Problem& problem, const Context& context) {
  const gpu::DeviceScope scope(problem.q.device);
  Workspace workspace(context.workspace);
  const Problem staged = with_vector_rows(problem, workspace);
  const Plan plan(staged, workspace);
  gpu::copy_if_staged(staged.q, problem.q, context);
  gpu::copy_if_staged(staged.k, problem.k, context);
  gpu::copy_if_staged(staged.v, problem.v, context);
  fill_plan(plan, problem.visibility, context);
  launch_forward(staged, plan, context);
  gpu::copy_if_staged(problem.out, staged.out, context);
}

}  // namespace

const Backend kBackend{.name = "sm90", .objection = objection, .workspace_bytes = workspace_bytes, .forward = forward};

}  // namespace blocksieve::sm90
