#include "cuda/sm90/common/plan.hpp"

#include "cuda/runtime/launch.hpp"

namespace blocksieve::sm90 {
namespace {

// Tiles need none if they are alike, or all start at once. Planning takes about as long as a thousand keys do, and
// longer rows also gain by the queue, since some multiprocessors are slower.
bool needs_order(const Plan& plan, Side side) {
  constexpr int kMostColumns = 4096;
  const Visibility& rules = plan.sweep.rules;
  const bool of_keys = side == Side::kKeys;
  // A worker can count only a single walk with no mask.
  if (rules.mask.bits != nullptr || (of_keys && plan.sweep.group > 1)) return true;
  if ((of_keys ? rules.q_tokens : rules.kv_tokens) > kMostColumns || plan.tiles == 0) return true;
  return plan.tiles > plan.workers && (!rules.sees_whole_rows() || rules.is_packed() || is_given(rules.key_lengths));
}

}  // namespace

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

void fill_plan(Plan& plan, Side side, const Context& context) {
  if (!needs_order(plan, side)) {
    plan.implicit_jobs = plan.tiles + plan.halved_at_end();
    return;
  }
  gpu::launch(kPlan(side), {.ctas = kPlanCtas, .threads = kPlanThreads, .starts_early = true}, context, plan);
}

}  // namespace blocksieve::sm90
