// The CPU's attention back end.
#include "core/error.hpp"
#include "cpu/backward.hpp"
#include "cpu/cpu.hpp"
#include "cpu/forward.hpp"

namespace blocksieve::cpu {
namespace {

std::string objection(const Problem& problem) {
  return problem.q.device == BLOCKSIEVE_CPU ? "" : text("q is on ", device_name(problem.q.device), ", expected cpu");
}

size_t workspace_bytes(const Problem& /*problem*/) { return 0; }

}  // namespace

const Backend kBackend{.name = "cpu",
                       .objection = objection,
                       .workspace_bytes = workspace_bytes,
                       .forward = forward,
                       .backward_workspace_bytes = backward_workspace_bytes,
                       .backward = backward};

}  // namespace blocksieve::cpu
