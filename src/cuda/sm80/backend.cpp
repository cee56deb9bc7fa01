#include "cuda/sm80/backend.hpp"

#include <cstdlib>
#include <string_view>

#include "core/settings.hpp"
#include "cuda/common/attention.hpp"
#include "cuda/sm80/common/kernels.hpp"
#include "cuda/sm80/few_queries/few_queries.hpp"

namespace blocksieve::sm80 {
namespace {

// BLOCKSIEVE_SHARED_KIB lowers it, so that one GPU can run what the smaller ones would.
int shared_bytes(int32_t device) {
  const int offered = gpu::facts(device).shared_bytes;
  const std::optional<int> kib = integer_setting("BLOCKSIEVE_SHARED_KIB", kLeastSharedBytes / 1024);
  return kib ? std::min(*kib, offered / 1024) * 1024 : offered;
}

std::string objection(const Problem& problem) {
  return gpu::objection(problem, [](int capability) { return capability >= 80; }, "8.0 or later");
}

size_t workspace_bytes(const Problem& problem) {
  Workspace workspace;
  const Problem staged = gpu::staged_in(workspace, problem);
  if (has_few_queries(problem)) {
    [[maybe_unused]] const FewQueries job(staged, workspace);
  } else {
    [[maybe_unused]] const TileOrder order(staged, workspace);
  }
  return workspace.bytes();
}

void forward(const Problem& problem, const Context& context) {
  gpu::attend_staged(problem, context, [&](const Problem& staged, Workspace& workspace) {
    if (has_few_queries(problem)) {
      launch_few_queries(staged, workspace, context);
      return;
    }
    const TileOrder order(staged, workspace);
    sort_tiles(order, context);
    launch_forward(staged, order, shared_bytes(problem.q.device), context);
  });
}

size_t backward_workspace_bytes(const Backward& pass) {
  return gpu::setup_bytes(pass, backward_layout(pass, shared_bytes(pass.q.device)));
}

void backward(const Backward& pass, const Context& context) {
  const int offered = shared_bytes(pass.q.device);
  gpu::run_backward(
      pass, backward_layout(pass, offered), context,
      [&](const gpu::BackwardSetup& setup, Workspace& /*unused*/) { launch_backward(setup, offered, context); });
}

std::vector<KernelNeeds> kernels(int offered) {
  std::vector<KernelNeeds> all;
  list_forward(all, offered);
  list_few_queries(all);
  list_backward(all, offered);
  return all;
}

}  // namespace

const Backend kBackend{.name = "sm80",
                       .objection = objection,
                       .workspace_bytes = workspace_bytes,
                       .forward = forward,
                       .backward_workspace_bytes = backward_workspace_bytes,
                       .backward = backward,
                       .kernels = kernels,
                       .has_eight_bits = true};

}  // namespace blocksieve::sm80
