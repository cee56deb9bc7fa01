#include "cuda/sm90/backend.hpp"

#include "cuda/sm80/backend.hpp"
#include "cuda/sm80/few_queries/few_queries.hpp"
#include "cuda/sm90/backward/backward.hpp"
#include "cuda/sm90/forward/forward.hpp"
#include "cuda/sm90/forward_8bit/forward.hpp"

namespace blocksieve::sm90 {
namespace {

std::string objection(const Problem& problem) {
  return gpu::objection(problem, [](int capability) { return capability == 90; }, "9.0");
}

bool has_short_tiles(const Problem& problem) { return gpu::tile_rows(problem, Side::kQueries) == kConsumerRows; }

// Whether the portable kernels run in place of Hopper's, which have no such shape.
bool lacks_kernel(const Problem& problem, bool is_modified) {
  if (is_given(problem.modifiers.slopes)) return true;
  const bool is_wide = problem.dim > kWidestKernel;
  return is_modified ? is_wide || has_short_tiles(problem) : is_wide && has_short_tiles(problem);
}

// Finding a packed tile takes a scheduler longer than one stage takes the consumers.
bool has_only_short_sequences(const Problem& problem) {
  const Visibility& rules = problem.visibility;
  return rules.is_packed() && std::max(rules.q_tokens, rules.kv_tokens) <= 2 * kChunk && !problem.eight_bit;
}

bool is_portable(const Problem& problem) {
  return sm80::has_few_queries(problem) || has_only_short_sequences(problem) ||
         lacks_kernel(problem, problem.modifiers.drops());
}

bool is_portable(const Backward& pass) { return lacks_kernel(pass, is_modified(pass)); }

// With few keys a tile is mostly its setup and its ends, which two pipelines overlap.
int forward_rows(const Problem& problem) {
  constexpr int kMostKeys = 256;
  const bool has_choice = kind_of(problem) == ForwardKind::kPlain && problem.dim <= kWidestKernel && !problem.eight_bit;
  return has_choice && problem.visibility.kv_tokens <= kMostKeys ? kConsumerRows
                                                                 : gpu::tile_rows(problem, Side::kQueries);
}

Plan plan_queries(const Problem& problem, int rows, bool may_halve, Workspace& workspace) {
  return {gpu::Sweep::of_queries(problem, rows), may_halve, pipelines_for(rows), problem.q.device, workspace};
}

size_t workspace_bytes(const Problem& problem) {
  if (is_portable(problem)) return sm80::kBackend.workspace_bytes(problem);
  Workspace workspace;
  take_carried(problem,
               plan_queries(gpu::staged_in(workspace, problem), forward_rows(problem), !problem.eight_bit, workspace),
               workspace);
  return workspace.bytes();
}

void forward(const Problem& problem, const Context& context) {
  if (is_portable(problem)) {
    sm80::kBackend.forward(problem, context);
    return;
  }
  gpu::attend_staged(problem, context, [&](const Problem& staged, Workspace& workspace) {
    Plan plan = plan_queries(staged, forward_rows(problem), !problem.eight_bit, workspace);
    // A video's queries are in order, so neighbouring tiles keep much the same keys.
    plan.keeps_order = is_given(problem.chunks.q_order) && outgrows_cache(problem);
    fill_plan(plan, Side::kQueries, context);
    if (problem.eight_bit) {
      eight_bit::launch_forward(staged, plan, context);
    } else {
      launch_forward(staged, plan, take_carried(problem, plan, workspace), context);
    }
  });
}

bool tilts(const Slope& slope) { return gpu::has_vector_rows(slope.matrix); }

// The fused kernel has one shape. On an H100, clearing and rounding its sums of dq costs more than it saves with 1,024
// keys, and less with 2,048.
gpu::BackwardLayout backward_layout(const Backward& pass) {
  constexpr int kLeastKeysToFuse = 2048;
  const int key_rows =
      is_modified(pass) || pass.dim > kWidestKernel ? kConsumerRows : gpu::tile_rows(pass, Side::kKeys);
  const bool has_shape = key_rows == kConsumers * kConsumerRows && pass.dim > kPanelChannels;
  return {.key_rows = key_rows,
          .sums_dq = has_shape && pass.visibility.kv_tokens >= kLeastKeysToFuse && gpu::may_sum_dq(pass),
          .pads_in_front = true,
          .dq_run = gpu::SumRun::kFour};
}

BackwardPlans plan_backward(const gpu::BackwardSetup& setup, Workspace& workspace) {
  const int pipelines = setup.pass.dim > kWidestKernel ? 1 : pipelines_for(setup.keys.tiling.rows());
  BackwardPlans plans{.keys = Plan(setup.keys, false, pipelines, setup.pass.q.device, workspace),
                      .queries = std::nullopt};
  if (!backward_layout(setup.pass).sums_dq)
    plans.queries = plan_queries(setup.pass, gpu::tile_rows(setup.pass, Side::kQueries), false, workspace);
  return plans;
}

size_t backward_workspace_bytes(const Backward& pass) {
  if (is_portable(pass)) return sm80::kBackend.backward_workspace_bytes(pass);
  if (!gpu::has_pairs(pass)) return 0;
  Workspace workspace;
  plan_backward(gpu::BackwardSetup(pass, backward_layout(pass), workspace), workspace);
  return workspace.bytes();
}

void backward(const Backward& pass, const Context& context) {
  if (is_portable(pass)) {
    sm80::kBackend.backward(pass, context);
    return;
  }
  gpu::run_backward(pass, backward_layout(pass), context, [&](const gpu::BackwardSetup& setup, Workspace& workspace) {
    BackwardPlans plans = plan_backward(setup, workspace);
    if (plans.queries) fill_plan(*plans.queries, Side::kQueries, context);
    fill_plan(plans.keys, Side::kKeys, context);
    launch_backward(setup, plans, context);
  });
}

std::vector<KernelNeeds> kernels(int /*shared_bytes*/) {
  std::vector<KernelNeeds> all;
  list_forward(all);
  eight_bit::list_forward(all);
  list_backward(all);
  return all;
}

}  // namespace

const Backend kBackend{.name = "sm90",
                       .objection = objection,
                       .workspace_bytes = workspace_bytes,
                       .forward = forward,
                       .backward_workspace_bytes = backward_workspace_bytes,
                       .backward = backward,
                       .kernels = kernels,
                       .has_eight_bits = true,
                       .tilts = tilts};

}  // namespace blocksieve::sm90
