// The CPU's attention back end.
#include "core/error.hpp"
#include "cpu/cpu.hpp"
#include "cpu/isa.hpp"
#include "cpu/schedule.hpp"
#include "cpu/thread_pool.hpp"

namespace blocksieve::cpu {
namespace {

std::string objection(const Problem& problem) {
  return problem.q.device == BLOCKSIEVE_CPU ? "" : text("q is on ", device_name(problem.q.device), ", expected cpu");
}

size_t workspace_bytes(const Problem& /*problem*/) { return 0; }

void forward(const Problem& problem, const Context& context) {
  const Kernels& kernels = chosen_kernels();
  const Schedule schedule = make_schedule(problem, context, kernels.panel_queries);
  parallel_for(std::ssize(schedule.tasks), schedule.threads,
               [&](int64_t task) { kernels.attend(problem, schedule.tasks[task]); });
}

}  // namespace

const Backend kBackend{.name = "cpu", .objection = objection, .workspace_bytes = workspace_bytes, .forward = forward};

}  // namespace blocksieve::cpu
