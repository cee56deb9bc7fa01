// The CPU's tables of attention and of operations on tokens.
#include "core/error.hpp"
#include "cpu/backward.hpp"
#include "cpu/cpu.hpp"
#include "cpu/forward.hpp"
#include "cpu/order.hpp"
#include "cpu/regroup.hpp"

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

const TokenOperations kTokenOperations{.order_workspace_bytes = [](const Ordering& /*ordering*/) { return size_t{0}; },
                                       .order = order,
                                       .gather = gather,
                                       .pool = pool,
                                       .scatter = scatter};

}  // namespace blocksieve::cpu
