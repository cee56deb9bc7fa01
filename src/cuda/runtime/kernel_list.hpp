// Every kernel, for the device, which defines them, and for the host, which chooses and launches them by name.
//
// A list calls X(name, values...) for each kernel of a family. The values are what its template is given.
#pragma once

#include "blocksieve.h"

// A group of lines is a table, which reads better than it formats.
// clang-format off

// Values: the dtype.
#define BLOCKSIEVE_BY_DTYPE(X, name, ...)                        \
  X(name##_bf16, BLOCKSIEVE_BFLOAT16 __VA_OPT__(,) __VA_ARGS__)  \
  X(name##_f16, BLOCKSIEVE_FLOAT16 __VA_OPT__(,) __VA_ARGS__)

// The dtype, and whether the tensors have vector rows.
#define BLOCKSIEVE_BY_FORMAT(X, name, ...)                      \
  BLOCKSIEVE_BY_DTYPE(X, name, true __VA_OPT__(,) __VA_ARGS__)  \
  BLOCKSIEVE_BY_DTYPE(X, name##_strided, false __VA_OPT__(,) __VA_ARGS__)

// What BY gives, and the widest head that the kernel takes.
#define BLOCKSIEVE_UP_TO_128(BY, X, name) BY(X, name##_d64, 64) BY(X, name##_d128, 128)
#define BLOCKSIEVE_UP_TO_256(BY, X, name) BLOCKSIEVE_UP_TO_128(BY, X, name) BY(X, name##_d256, 256)

// An attention kernel's last two values are its threads and its bytes of dynamic shared memory. The device checks them.

// The dtype, the head size, a tile's rows, and a panel's channels.
#define BLOCKSIEVE_SM80_FORWARD(X)                                                     \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_forward_d64_r64,         64,  64,  64, 128, 25600) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_forward_d64_r128,        64, 128,  64, 128, 33792) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_forward_d128_r64,       128,  64, 128, 128, 50176) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_forward_d128_r128,      128, 128, 128, 128, 66560) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_forward_d128_r128_lean, 128, 128,  64, 128, 50176) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_forward_d256_r64,       256,  64, 256, 128, 99328)

// The dtype, the head size, and a tile's rows.
#define BLOCKSIEVE_SM80_FORWARD_8BIT(X)                                           \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_forward_8bit_d64_r64,    64,  64, 128, 21504) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_forward_8bit_d64_r128,   64, 128, 128, 25600) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_forward_8bit_d128_r64,  128,  64, 128, 41984) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_forward_8bit_d128_r128, 128, 128, 128, 50176)

// The dtype, and the head size.
#define BLOCKSIEVE_SM80_FEW_QUERIES(X)                                 \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_forward_few_d64,   64, 128, 23936) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_forward_few_d128, 128, 128, 42368) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_forward_few_d256, 256, 128, 79232)
#define BLOCKSIEVE_SM80_JOIN_PARTS(X) BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_join_parts)

// The dtype, the Side of a tile, the head size, a tile's rows, a warp's bands, and a step's columns.
#define BLOCKSIEVE_SM80_BACKWARD(X)                                                              \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_backward_queries_d64,        0,  64,  64, 1, 64, 256,  59008) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_backward_queries_d128,       0, 128,  64, 1, 32, 256,  75392) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_backward_queries_d256,       0, 256,  32, 1, 16, 128,  71296) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_backward_keys_d64,           1,  64,  64, 1, 64, 256,  59008) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_backward_keys_d128,          1, 128,  64, 1, 32, 256,  75392) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_backward_keys_d256,          1, 256,  32, 1, 16, 128,  71296) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_backward_keys_d64_r128_s64,  1,  64, 128, 2, 64, 256,  83584) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_backward_keys_d128_r128_s64, 1, 128, 128, 2, 64, 256, 149120) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_backward_keys_d128_r128_s16, 1, 128, 128, 2, 16, 256,  99968) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_backward_keys_d128_r64_s64,  1, 128,  64, 2, 64, 128, 108160) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm80_backward_keys_d128_r64_s32,  1, 128,  64, 2, 32, 128,  75392)

// The dtype, the head size, a tile's rows, and the ForwardKind.
#define BLOCKSIEVE_SM90_FORWARD(X)                                                  \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_d64_r64,       64,  64, 0, 384, 232448) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_d64_r128,      64, 128, 0, 384, 231424) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_d64_video,     64, 128, 1, 384, 231424) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_d64_dropout,   64, 128, 2, 384, 231424) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_d128_r64,     128,  64, 0, 384, 232448) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_d128_r128,    128, 128, 0, 384, 231424) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_d128_video,   128, 128, 1, 384, 231424) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_d128_dropout, 128, 128, 2, 384, 231424) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_d256_r128,    256, 128, 0, 384, 231424) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_d256_video,   256, 128, 1, 384, 231424)

#define BLOCKSIEVE_SM90_FORWARD_8BIT(X)                                                \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_8bit_d64_r64,     64,  64, 0, 384, 188416) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_8bit_d64_r128,    64, 128, 0, 384, 184320) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_8bit_d64_video,   64, 128, 1, 384, 199680) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_8bit_d128_r64,   128,  64, 0, 384, 204800) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_8bit_d128_r128,  128, 128, 0, 384, 200704) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_forward_8bit_d128_video, 128, 128, 1, 384, 232448)

// The dtype, the Side of a tile, the head size, a tile's rows, and the BackwardKind.
#define BLOCKSIEVE_SM90_BACKWARD(X)                                                                   \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_backward_queries_d64_r64,            0,  64,  64, 0, 384, 188416) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_backward_queries_d64_r128,           0,  64, 128, 0, 384, 188416) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_backward_queries_d64_r128_modified,  0,  64, 128, 2, 384, 188416) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_backward_queries_d128_r64,           0, 128,  64, 0, 384, 200704) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_backward_queries_d128_r128,          0, 128, 128, 0, 384, 200704) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_backward_queries_d128_r128_modified, 0, 128, 128, 2, 384, 200704) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_backward_queries_d256_r128,          0, 256, 128, 0, 384, 231424) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_backward_keys_d64_r64,               1,  64,  64, 0, 384, 188416) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_backward_keys_d64_r64_modified,      1,  64,  64, 2, 384, 190464) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_backward_keys_d64_r128,              1,  64, 128, 0, 384, 188416) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_backward_keys_d128_r64,              1, 128,  64, 0, 384, 201728) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_backward_keys_d128_r64_modified,     1, 128,  64, 2, 384, 203776) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_backward_keys_d128_r128,             1, 128, 128, 0, 384, 200704) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_backward_keys_d256_r64,              1, 256,  64, 0, 384, 232448) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_sm90_backward_fused,                      1, 128, 128, 1, 384, 232448)

// The Side of a tile.
#define BLOCKSIEVE_SM90_PLAN(X) X(sieve_sm90_plan_queries, 0) X(sieve_sm90_plan_keys, 1)

#define BLOCKSIEVE_BACKWARD_STATISTICS(X) BLOCKSIEVE_BY_DTYPE(X, sieve_backward_statistics)
#define BLOCKSIEVE_BACKWARD_ROUND_GRADIENT(X) \
  BLOCKSIEVE_BY_DTYPE(X, sieve_backward_round_gradient) X(sieve_backward_round_gradient_f32, BLOCKSIEVE_FLOAT32)
#define BLOCKSIEVE_QUANTIZE_MEASURE(X) BLOCKSIEVE_BY_FORMAT(X, sieve_quantize_measure)
#define BLOCKSIEVE_QUANTIZE_CHUNKS(X) BLOCKSIEVE_UP_TO_128(BLOCKSIEVE_BY_FORMAT, X, sieve_quantize_chunks)

#define BLOCKSIEVE_SELECT_BLOCK_MEANS(X)                     \
  BLOCKSIEVE_BY_FORMAT(X, sieve_select_block_means)          \
  X(sieve_select_block_means_f32, BLOCKSIEVE_FLOAT32, true)  \
  X(sieve_select_block_means_strided_f32, BLOCKSIEVE_FLOAT32, false)

#define BLOCKSIEVE_VIDEO_BLOCK_COSINES(X) BLOCKSIEVE_BY_FORMAT(X, sieve_video_block_cosines)
#define BLOCKSIEVE_VIDEO_POOL(X) BLOCKSIEVE_UP_TO_256(BLOCKSIEVE_BY_FORMAT, X, sieve_video_pool)
#define BLOCKSIEVE_VIDEO_POOL_8BIT(X) BLOCKSIEVE_UP_TO_128(BLOCKSIEVE_BY_FORMAT, X, sieve_video_pool_8bit)
#define BLOCKSIEVE_VIDEO_QUANTIZE_POOLED(X) BLOCKSIEVE_UP_TO_128(BLOCKSIEVE_BY_FORMAT, X, sieve_video_quantize_pooled)
// The format, and whether it finds more than the means.
#define BLOCKSIEVE_VIDEO_GATHER(X) \
  BLOCKSIEVE_BY_FORMAT(X, sieve_video_gather_means, false) BLOCKSIEVE_BY_FORMAT(X, sieve_video_gather, true)
// Whether the tensors have vector rows.
#define BLOCKSIEVE_VIDEO_SCATTER(X) X(sieve_video_scatter, true) X(sieve_video_scatter_strided, false)
#define BLOCKSIEVE_VIDEO_ORDER_BASES(X) BLOCKSIEVE_BY_FORMAT(X, sieve_video_order_bases)
#define BLOCKSIEVE_VIDEO_ORDER_FEATURES(X) BLOCKSIEVE_UP_TO_256(BLOCKSIEVE_BY_FORMAT, X, sieve_video_order_features)
#define BLOCKSIEVE_VIDEO_MOMENTS_SUM(X)                       \
  BLOCKSIEVE_BY_FORMAT(X, sieve_video_moments_sum_d128, 128)  \
  BLOCKSIEVE_BY_FORMAT(X, sieve_video_moments_sum_d256, 256)
#define BLOCKSIEVE_VIDEO_MOMENTS_JOIN(X) BLOCKSIEVE_BY_DTYPE(X, sieve_video_moments_join)
#define BLOCKSIEVE_VIDEO_PACK_SLOPES(X) BLOCKSIEVE_BY_DTYPE(X, sieve_video_pack_slopes)
#define BLOCKSIEVE_VIDEO_TILT(X) BLOCKSIEVE_UP_TO_256(BLOCKSIEVE_BY_FORMAT, X, sieve_video_tilt)
#define BLOCKSIEVE_VIDEO_PACK_BOTH_SLOPES(X) BLOCKSIEVE_BY_DTYPE(X, sieve_video_pack_both_slopes)
#define BLOCKSIEVE_VIDEO_TILT_GRADIENTS(X) BLOCKSIEVE_UP_TO_256(BLOCKSIEVE_BY_FORMAT, X, sieve_video_tilt_gradients)
#define BLOCKSIEVE_VIDEO_UNPOOL(X) BLOCKSIEVE_BY_FORMAT(X, sieve_video_unpool)
#define BLOCKSIEVE_VIDEO_VOTE_PACK_KEYS(X) BLOCKSIEVE_BY_DTYPE(X, sieve_video_vote_pack_keys)
#define BLOCKSIEVE_VIDEO_VOTE(X) BLOCKSIEVE_UP_TO_256(BLOCKSIEVE_BY_DTYPE, X, sieve_video_vote)

// A module is compiled, and loaded, as one. src/cuda/CMakeLists.txt lists the sources of each.
#define BLOCKSIEVE_MODULES(MODULE, X)                                                                               \
  MODULE(common,                                                                                                    \
         X(sieve_loading_probe) X(sieve_staging_copy) X(sieve_clear_unowned_tokens) X(sieve_mask_transpose)         \
         BLOCKSIEVE_BACKWARD_STATISTICS(X) BLOCKSIEVE_BACKWARD_ROUND_GRADIENT(X)                                    \
         BLOCKSIEVE_QUANTIZE_MEASURE(X) BLOCKSIEVE_QUANTIZE_CHUNKS(X)                                               \
         X(sieve_sm80_measure_tiles) X(sieve_sm80_sort_tiles))                                                      \
  MODULE(select_order_gather,                                                                                       \
         X(sieve_mask_from_dense) X(sieve_mask_to_dense) X(sieve_mask_from_indices) X(sieve_mask_count_pairs)       \
         BLOCKSIEVE_SELECT_BLOCK_MEANS(X) X(sieve_select_blocks)                                                    \
         BLOCKSIEVE_VIDEO_ORDER_BASES(X) BLOCKSIEVE_VIDEO_ORDER_FEATURES(X)                                         \
         BLOCKSIEVE_VIDEO_BLOCK_COSINES(X) BLOCKSIEVE_VIDEO_GATHER(X) BLOCKSIEVE_VIDEO_SCATTER(X)                   \
         BLOCKSIEVE_VIDEO_POOL(X) BLOCKSIEVE_VIDEO_POOL_8BIT(X) BLOCKSIEVE_VIDEO_QUANTIZE_POOLED(X))                \
  MODULE(halve_tail_vote,                                                                                           \
         X(sieve_video_order_halve) X(sieve_video_order_subtrees)                                                   \
         BLOCKSIEVE_VIDEO_MOMENTS_SUM(X) BLOCKSIEVE_VIDEO_MOMENTS_JOIN(X)                                           \
         BLOCKSIEVE_VIDEO_PACK_SLOPES(X) BLOCKSIEVE_VIDEO_TILT(X)                                                   \
         BLOCKSIEVE_VIDEO_VOTE_PACK_KEYS(X) BLOCKSIEVE_VIDEO_VOTE(X) X(sieve_video_list_tail))                      \
  MODULE(video_gradients,                                                                                           \
         X(sieve_video_restore_biases) BLOCKSIEVE_VIDEO_PACK_BOTH_SLOPES(X) BLOCKSIEVE_VIDEO_TILT_GRADIENTS(X)      \
         BLOCKSIEVE_VIDEO_UNPOOL(X))                                                                                \
  MODULE(sm80_few_queries, BLOCKSIEVE_SM80_FEW_QUERIES(X) BLOCKSIEVE_SM80_JOIN_PARTS(X))                            \
  MODULE(sm80_forward, BLOCKSIEVE_SM80_FORWARD(X))                                                                  \
  MODULE(sm80_forward_8bit, BLOCKSIEVE_SM80_FORWARD_8BIT(X))                                                        \
  MODULE(sm80_backward, BLOCKSIEVE_SM80_BACKWARD(X))                                                                \
  MODULE(sm90_plan, BLOCKSIEVE_SM90_PLAN(X))                                                                        \
  MODULE(sm90_forward, BLOCKSIEVE_SM90_FORWARD(X))                                                                  \
  MODULE(sm90_forward_8bit, BLOCKSIEVE_SM90_FORWARD_8BIT(X))                                                        \
  MODULE(sm90_backward, BLOCKSIEVE_SM90_BACKWARD(X))

#define BLOCKSIEVE_KERNELS_OF(module, ...) __VA_ARGS__
#define BLOCKSIEVE_KERNELS(X) BLOCKSIEVE_MODULES(BLOCKSIEVE_KERNELS_OF, X)

// clang-format on
