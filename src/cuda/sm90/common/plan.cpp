#include "cuda/sm90/common/plan.hpp"

#include "cuda/runtime/launch.hpp"

namespace blocksieve::sm90 {

Plan::Plan(const gpu::Sweep& tiles_of, bool may_halve, int pipelines, int32_t device, Workspace& workspace)
    : sweep(tiles_of),
      halves(may_halve && sweep.tiling.rows() > kConsumerRows),
      tiles(sweep.tiling.count()),
      ctas(static_cast<int>(std::min<int64_t>(gpu::facts(device).multiprocessors, int64_t{tiles} * (halves ? 2 : 1)))),
      workers(ctas * pipelines),
      chunks(workspace.take<int>(tiles)),
      cost_from_head(workspace.take<float>(tiles / std::max(sweep.tiling.per_head(), 1) + 1)),
      places(workspace.take<Place>(tiles)),
      jobs(workspace.take<Job>(most_jobs())),
      failures(workspace.take<Failure>(most_jobs())),
      queue(workspace.take<Queue>(1)) {}

void fill_plan(const Plan& plan, Side side, const Context& context) {
  gpu::launch(kPlan(side), {.ctas = kPlanCtas, .threads = kPlanThreads, .starts_early = true}, context, plan);
}

}  // namespace blocksieve::sm90
