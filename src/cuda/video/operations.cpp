// The GPU's table of operations on tokens.
#include "cuda/video/operations.hpp"

#include "cuda/common/eight_bit/quantize.hpp"
#include "cuda/video/gather/regroup.hpp"
#include "cuda/video/gradients/gradients.hpp"
#include "cuda/video/order/order.hpp"
#include "cuda/video/tail/moments.hpp"
#include "cuda/video/vote/vote.hpp"

namespace blocksieve::gpu {

const TokenOperations& token_operations() {
  static const TokenOperations operations{.order_workspace_bytes = order_workspace_bytes,
                                          .order = order,
                                          .gather = gather,
                                          .pool = pool,
                                          .scatter = scatter,
                                          .moments_workspace_bytes = moments_workspace_bytes,
                                          .find_moments = find_moments,
                                          .vote_workspace_bytes = vote_workspace_bytes,
                                          .vote = vote,
                                          .list_tail = list_tail,
                                          .tilt_workspace_bytes = tilt_workspace_bytes,
                                          .tilt = tilt,
                                          .restore_biases = restore_biases,
                                          .tilt_gradients_workspace_bytes = tilt_gradients_workspace_bytes,
                                          .find_d_shares = find_d_shares,
                                          .add_tilt_to_dq = add_tilt_to_dq,
                                          .unpool = unpool,
                                          .measure = measure};
  return operations;
}

}  // namespace blocksieve::gpu
