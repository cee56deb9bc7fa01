// The CPU's tables of attention and of operations on masks and on tokens.
#include "core/error.hpp"
#include "cpu/attention/backward.hpp"
#include "cpu/attention/forward.hpp"
#include "cpu/cpu.hpp"
#include "cpu/select/masks.hpp"
#include "cpu/select/select.hpp"
#include "cpu/video/moments.hpp"
#include "cpu/video/order.hpp"
#include "cpu/video/pool.hpp"
#include "cpu/video/regroup.hpp"
#include "cpu/video/tilt.hpp"
#include "cpu/video/vote.hpp"

namespace blocksieve::cpu {
namespace {

std::string objection(const Problem& problem) {
  return problem.q.device == BLOCKSIEVE_CPU ? "" : text("q is on ", device_name(problem.q.device), ", expected cpu");
}

template <typename Job>
size_t no_workspace(const Job& /*job*/) {
  return 0;
}

}  // namespace

const Backend kBackend{.name = "cpu",
                       .objection = objection,
                       .workspace_bytes = no_workspace<Problem>,
                       .forward = forward,
                       .backward_workspace_bytes = backward_workspace_bytes,
                       .backward = backward,
                       .chunked_backward = chunked_backward};

const MaskOperations kMaskOperations{.select_workspace_bytes = select_workspace_bytes,
                                     .select = select,
                                     .from_dense = from_dense,
                                     .to_dense = to_dense,
                                     .from_indices = from_indices,
                                     .count_pairs = count_pairs};

const TokenOperations kTokenOperations{.order_workspace_bytes = no_workspace<Ordering>,
                                       .order = order,
                                       .gather = gather,
                                       .pool = pool,
                                       .scatter = scatter,
                                       .moments_workspace_bytes = no_workspace<Moments>,
                                       .find_moments = find_moments,
                                       .vote_workspace_bytes = vote_workspace_bytes,
                                       .vote = vote,
                                       .list_tail = list_tail,
                                       .tilt_workspace_bytes = no_workspace<Tilting>,
                                       .tilt = tilt,
                                       .restore_biases = restore_biases,
                                       .tilt_gradients_workspace_bytes = no_workspace<TiltGradients>,
                                       .find_d_shares = find_d_shares,
                                       .add_tilt_to_dq = add_tilt_to_dq,
                                       .unpool = unpool};

}  // namespace blocksieve::cpu
