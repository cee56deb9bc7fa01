// The structs that kernels take. One compiler lays them out for the device and another, perhaps for another system, for
// the host. Both compile this file, and so must agree with it.
#include "cuda/common/backward/steps.hpp"
#include "cuda/select/masks.hpp"
#include "cuda/select/select.hpp"
#include "cuda/sm80/common/kernels.hpp"
#include "cuda/sm80/few_queries/few_queries.hpp"
#include "cuda/sm90/backward/backward.hpp"
#include "cuda/sm90/forward_8bit/forward.hpp"
#include "cuda/video/gather/regroup.hpp"
#include "cuda/video/gradients/gradients.hpp"
#include "cuda/video/order/order.hpp"
#include "cuda/video/tail/moments.hpp"
#include "cuda/video/vote/vote.hpp"

namespace blocksieve {

// clang-format off
#define BLOCKSIEVE_ARGUMENT_BYTES(X) \
  X(Tensor, 80) X(Mask, 64) X(Packing, 88) \
  X(Visibility, 552) X(Quantized, 48) X(Problem, 1712) \
  X(Backward, 2240) X(Selection, 1336) X(Counting, 632) \
  X(Regrouping, 320) X(Gathering, 648) X(Pooling, 1264) \
  X(Ordering, 1880) X(Moments, 2840) X(Tilting, 824) \
  X(Voting, 2048) X(Tail, 960) X(gpu::Tiling, 112) \
  X(gpu::TeamSize, 4) X(gpu::StatisticsTable, 128) X(gpu::Gradient, 224) \
  X(gpu::Means, 24) X(gpu::SelectionScratch, 72) X(gpu::Packed, 16) \
  X(gpu::FeatureTable, 56) X(gpu::OrderScratch, 72) X(gpu::Parts, 32) \
  X(gpu::Ballots, 56) X(sm80::TileOrder, 696) X(sm80::ForwardArguments, 1704) \
  X(sm80::BackwardArguments, 2160) X(sm90::Plan, 744) X(sm90::Arguments, 2368) \
  X(sm90::eight_bit::Arguments, 2496) X(sm90::BackwardArguments, 2432) X(sm80::FewQueries, 1200) \
  X(Biasing, 320) X(TiltGradients, 1144) X(Unpooling, 1824) \
  X(gpu::BothSlopes, 40)
// clang-format on

// A tensor map's alignment depends on the toolkit.
#define BLOCKSIEVE_ASSERT_BYTES(Type, bytes)          \
  static_assert(std::is_trivially_copyable_v<Type> && \
                sizeof(Type) == ceil_div<size_t>(bytes, alignof(Type)) * alignof(Type));
// Microsoft's compiler lays derived structs out otherwise. Its nvcc follows it, and it cannot embed another's kernels.
#ifndef _MSC_VER
BLOCKSIEVE_ARGUMENT_BYTES(BLOCKSIEVE_ASSERT_BYTES)

// The 8-bit kernel's own members begin in the padding of their base, which its size would not show.
struct InPadding : sm90::Arguments {
  int member;
};
static_assert(sizeof(InPadding) == sizeof(sm90::Arguments));
#endif

}  // namespace blocksieve
