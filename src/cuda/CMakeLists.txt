# Host code, which the C++ compiler builds.
blocksieve_joint_sources(gpu_attention
  common/backward/backward.cpp
  common/eight_bit/quantize.cpp
  common/tokens/staging.cpp
  common/tokens/unowned.cpp
  sm80/backend.cpp
  sm80/backward/launch.cpp
  sm80/common/tile_order.cpp
  sm80/few_queries/launch.cpp
  sm80/forward/launch.cpp
  sm90/backend.cpp
  sm90/backward/launch.cpp
  sm90/common/plan.cpp
  sm90/common/tensor_map.cpp
  sm90/forward/launch.cpp
  sm90/forward_8bit/launch.cpp)
blocksieve_joint_sources(gpu_stages
  layouts/layouts.cpp
  select/masks.cpp
  select/select.cpp
  video/gather/regroup.cpp
  video/gradients/gradients.cpp
  video/operations.cpp
  video/order/order.cpp
  video/tail/moments.cpp
  video/vote/vote.cpp)

blocksieve_joint_sources(gpu_runtime
  runtime/contexts.cpp
  runtime/functions.cpp
  runtime/launch.cpp
  runtime/memory.cpp
  runtime/runtime.cpp)

include(${PROJECT_SOURCE_DIR}/cmake/embed_fatbin.cmake)
if(BLOCKSIEVE_FATBINS)
  include(${PROJECT_SOURCE_DIR}/cmake/given_kernels.cmake)
else()
  include(${PROJECT_SOURCE_DIR}/cmake/compile_kernels.cmake)
endif()

# Device code: the modules of runtime/kernel_list.hpp. The slowest come first. A TUNED one must not spill registers.
blocksieve_module(sm80_backward TUNED sm80/backward/backward.cu)
blocksieve_module(select_order_gather
  select/masks.cu
  select/means.cu
  select/select.cu
  video/gather/cosines.cu
  video/gather/pool.cu
  video/gather/regroup.cu
  video/order/bases.cu
  video/order/features.cu)
blocksieve_module(halve_tail_vote
  video/order/order.cu
  video/tail/moments.cu
  video/tail/tilt.cu
  video/vote/vote.cu)
blocksieve_module(sm80_forward TUNED sm80/forward/forward.cu)
blocksieve_module(sm80_forward_8bit TUNED sm80/forward_8bit/forward.cu)
blocksieve_module(video_gradients video/gradients/tilt.cu video/gradients/unpool.cu)
blocksieve_module(sm80_few_queries TUNED sm80/few_queries/few_queries.cu)
blocksieve_module(common
  layouts/layouts.cpp
  common/backward/steps.cu
  common/eight_bit/measure.cu
  common/eight_bit/quantize.cu
  common/tokens/staging.cu
  common/tokens/unowned.cu
  runtime/probe.cu
  sm80/common/tile_order.cu)
blocksieve_module(sm90_forward TUNED ONLY_FOR 90a sm90/forward/forward.cu)
blocksieve_module(sm90_backward TUNED ONLY_FOR 90a sm90/backward/backward.cu)
blocksieve_module(sm90_forward_8bit TUNED ONLY_FOR 90a sm90/forward_8bit/forward.cu)
blocksieve_module(sm90_plan ONLY_FOR 90a sm90/common/plan.cu)
