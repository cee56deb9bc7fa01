#include "cuda/sm80/backend.hpp"

#include <charconv>
#include <cstdlib>
#include <string_view>

#include "cuda/common/attention.hpp"
#include "cuda/sm80/kernels.hpp"

namespace blocksieve::sm80 {
namespace {

// BLOCKSIEVE_SHARED_KIB lowers it, so that one GPU can run what the smaller ones would.
int shared_bytes(int32_t device) {
  const int offered = gpu::facts(device).shared_bytes;
  const char* setting = std::getenv("BLOCKSIEVE_SHARED_KIB");
  if (setting == nullptr || *setting == '\0') return offered;
  const char* const end = setting + std::string_view(setting).size();
  int kib = 0;
  if (std::from_chars(setting, end, kib).ptr != end || kib < kLeastSharedBytes / 1024) {
    bad_value("BLOCKSIEVE_SHARED_KIB is '", setting, "', expected an integer of at least ", kLeastSharedBytes / 1024);
  }
  return std::min(kib, offered / 1024) * 1024;
}

std::string objection(const Problem& problem) {
  return gpu::objection(problem, [](int capability) { return capability >= 80; }, "8.0 or later");
}

size_t workspace_bytes(const Problem& problem) {
  Workspace workspace;
  gpu::staged_in(workspace, problem, Quantizes::kNothing);
  return workspace.bytes();
}

void forward(const Problem& problem, const Context& context) {
  gpu::attend_staged(problem, Quantizes::kNothing, context, [&](const Problem& staged, Workspace& /*unused*/) {
    launch_forward(staged, shared_bytes(problem.q.device), context);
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
                       .kernels = kernels};

}  // namespace blocksieve::sm80
