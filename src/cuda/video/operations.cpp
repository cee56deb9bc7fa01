// The GPU's tables of operations on masks and on tokens.
#include "cuda/video/operations.hpp"

#include "cuda/common/eight_bit/quantize.hpp"
#include "cuda/select/masks.hpp"
#include "cuda/select/select.hpp"
#include "cuda/video/gather/regroup.hpp"
#include "cuda/video/order/order.hpp"
#include "cuda/video/tail/moments.hpp"
#include "cuda/video/vote/vote.hpp"

namespace blocksieve::gpu {

const MaskOperations& mask_operations() {
  static const MaskOperations operations{select_workspace_bytes, select,    from_dense,           to_dense,
                                         from_indices,           list_tail, vote_workspace_bytes, vote};
  return operations;
}

const TokenOperations& token_operations() {
  static const TokenOperations operations{
      order_workspace_bytes, order, gather,       pool, scatter, moments_workspace_bytes, find_moments,
      tilt_workspace_bytes,  tilt,  measure_video};
  return operations;
}

}  // namespace blocksieve::gpu
