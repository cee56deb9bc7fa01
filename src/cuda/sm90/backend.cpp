#include "cuda/sm90/backend.hpp"

#include "cuda/sm90/forward.hpp"

namespace blocksieve::sm90 {
namespace {

std::string objection(const Problem& problem) {
  std::string shared = gpu::objection(problem, [](int capability) { return capability == 90; }, "9.0");
  if (shared.empty() && problem.dim > kWidestKernel)
    return text("the head size is ", problem.dim, ", over ", kWidestKernel);
  return shared;
}

size_t workspace_bytes(const Problem& problem) {
  Workspace workspace;
  [[maybe_unused]] const Plan plan(gpu::with_vector_rows(problem, workspace), workspace);
  return workspace.bytes();
}

void forward(const Problem& problem, const Context& context) {
  gpu::attend_staged(problem, context, [&](const Problem& staged, Workspace& workspace) {
    const Plan plan(staged, workspace);
    fill_plan(plan, problem.visibility, context);
    launch_forward(staged, plan, context);
  });
}

}  // namespace

const Backend kBackend{.name = "sm90", .objection = objection, .workspace_bytes = workspace_bytes, .forward = forward};

}  // namespace blocksieve::sm90
