/* Blocksieve: block-sparse attention. This header is the library's whole ABI.
 *
 * Zero an argument struct, set its `size` to sizeof the struct, then fill it in. Later releases only append fields,
 * and zero always selects a field's default, so a program keeps working with a newer library.
 *
 * Every function may be called from any thread. None prints or exits. On a GPU the compute functions queue their work
 * on the context's stream, and neither allocate device memory nor wait for the device. */
#ifndef BLOCKSIEVE_H
#define BLOCKSIEVE_H

/* NOLINTBEGIN(modernize-*, performance-enum-size): this is C. */
#include <stddef.h>
#include <stdint.h>

#if !defined(_WIN32)
#define BLOCKSIEVE_API __attribute__((visibility("default")))
#elif defined(BLOCKSIEVE_BUILDING)
#define BLOCKSIEVE_API __declspec(dllexport)
#else
#define BLOCKSIEVE_API __declspec(dllimport)
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum blocksieve_status {
  BLOCKSIEVE_OK = 0,
  BLOCKSIEVE_BAD_VALUE = 1,
  BLOCKSIEVE_BAD_TYPE = 2,
  BLOCKSIEVE_UNSUPPORTED = 3, /* a valid problem that no back end of this build can run on this device */
  BLOCKSIEVE_OUT_OF_MEMORY = 4,
  BLOCKSIEVE_CUDA_ERROR = 5,
  BLOCKSIEVE_INTERNAL_ERROR = 6
} blocksieve_status;

typedef enum blocksieve_dtype {
  BLOCKSIEVE_ABSENT = 0, /* an optional tensor that is not given */
  BLOCKSIEVE_FLOAT32 = 1,
  BLOCKSIEVE_FLOAT16 = 2,
  BLOCKSIEVE_BFLOAT16 = 3,
  BLOCKSIEVE_INT32 = 4,
  BLOCKSIEVE_INT64 = 5,
  BLOCKSIEVE_BOOL = 6 /* one byte; anything but 0 is true */
} blocksieve_dtype;

/* In 8 bits, a GPU quantises the inputs itself, in the workspace. That is for a forward pass with a head size of at
 * most 128, and with no dropout or ALiBi. A back end with no such kernel refuses with BLOCKSIEVE_UNSUPPORTED. */
typedef enum blocksieve_precision { BLOCKSIEVE_FULL_PRECISION = 0, BLOCKSIEVE_8_BITS = 1 } blocksieve_precision;

/* A device is BLOCKSIEVE_CPU or BLOCKSIEVE_CUDA(index). */
#define BLOCKSIEVE_CPU 0
#define BLOCKSIEVE_CUDA(index) ((index) + 1)

/* Strides count elements, and may be zero or negative in an input. A tensor of fewer than four axes uses the first. */
typedef struct blocksieve_tensor {
  void* data;
  int32_t dtype;
  int32_t device;
  int64_t shape[4];
  int64_t strides[4];
} blocksieve_tensor;

/* One bit per block. `bits` is contiguous, [shape[0], shape[1], shape[2], ceil(shape[3] / 32)]; key block j is bit
 * j % 32 of word j / 32 of its row. */
typedef struct blocksieve_mask {
  uint32_t* bits;
  int32_t device;
  int32_t reserved;
  int64_t shape[4]; /* batch or 1, heads or 1, query blocks, key blocks */
  int64_t block[2]; /* queries and keys in a block: multiples of 64 */
} blocksieve_mask;

/* A call that only validates refuses the arguments that a real one would, and so lets a program with kernels of its own
 * share these checks. It asks no back end, needs no workspace, and writes nothing. Where it reads no elements, `data`
 * need only be aligned and not null. */
typedef enum blocksieve_validation {
  BLOCKSIEVE_VALIDATE_AND_RUN = 0,
  BLOCKSIEVE_VALIDATE_SHAPES = 1, /* shapes, dtypes, devices and numbers. It reads no tensor's elements. */
  BLOCKSIEVE_VALIDATE_VALUES = 2  /* also the lengths, indices and shares in tensors, where a real call checks them */
} blocksieve_validation;

/* Where a call runs. A null pointer stands for the defaults. */
typedef struct blocksieve_context {
  size_t size;
  void* stream;    /* a cudaStream_t of the tensors' device */
  void* workspace; /* on the tensors' device, of any content; in use until the call's work has finished */
  size_t workspace_bytes;
  int64_t threads;    /* on the CPU; 0 is every core that the process may use */
  int32_t validation; /* a blocksieve_validation */
  int32_t reserved;
} blocksieve_context;

BLOCKSIEVE_API const char* blocksieve_version(void);

/* Why this thread's last failed call failed. Valid until its next failure. */
BLOCKSIEVE_API const char* blocksieve_last_error(void);

/* If that call failed because back ends declined it: the reason of blocksieve_backend_name(index). Null if that back
 * end gave none. Valid as long as the last error. */
BLOCKSIEVE_API const char* blocksieve_last_objection(int32_t index);

/* ---- Attention ----
 *
 * Queries i and keys j count from 0 within their sequence, and query i stands at key p = i + keys - queries. It sees
 * key j if every rule that is given allows it. Values on a GPU are clamped to their range, and checked only under
 * BLOCKSIEVE_CHECK=1. */

/* p - left <= j <= p + right. A side that is not given is unbounded. */
typedef struct blocksieve_window {
  int32_t has_left;
  int32_t has_right;
  int64_t left;
  int64_t right;
} blocksieve_window;

/* Each head sees the first `sink` keys and the latest `local`. In tokens: j < sink or j > p - local.
 *
 * In blocks: J < sink or J > G - local, where J is the block of j. If the call is causal, G is the block that holds p
 * for the last row of the query's block, whether or not that row exists; otherwise it is the last visible key's. */
typedef struct blocksieve_streaming {
  int32_t enabled;
  int32_t reserved;
  int64_t sink;
  int64_t local;
  blocksieve_tensor head_sinks;  /* optional: int32 or int64 [heads], in place of sink */
  blocksieve_tensor head_locals; /* likewise, in place of local */
  int64_t block[2];              /* queries and keys in a block: multiples of 64. Zeros: the unit is a token. */
} blocksieve_streaming;

/* Sequences that lie end to end along the token axis of tensors whose batch axis has size 1. A mask and key_lengths
 * have one entry for each sequence, and the mask has the blocks of the longest. Sequences may be empty. Tokens that
 * belong to none get zeros, as results and as gradients, and an lse of -inf. */
typedef struct blocksieve_packing {
  blocksieve_tensor cu_seqlens_q; /* int32 or int64 [sequences + 1]: where each starts, and where the last ends */
  blocksieve_tensor cu_seqlens_k;
  int64_t max_seqlen_q; /* upper bounds on the lengths */
  int64_t max_seqlen_k;
} blocksieve_packing;

/* Drops single weights after the softmax; lse does not change. Which ones depends only on the seed, the sequence's
 * index, the head, i and j, and is the same on every back end. */
typedef struct blocksieve_dropout {
  double probability;     /* in [0, 1); 0: no dropout */
  double factor;          /* of the weights that are kept; 0: 1 / (1 - probability) */
  blocksieve_tensor seed; /* int64 [1], on the tensors' device */
} blocksieve_dropout;

typedef struct blocksieve_attention_args {
  size_t size;
  blocksieve_tensor q;           /* [batch, heads, q_tokens, dim] */
  blocksieve_tensor k;           /* [batch, kv_heads, kv_tokens, dim]; kv_heads divides heads */
  blocksieve_tensor v;           /* like k */
  blocksieve_tensor out;         /* like q; overlaps no input. A query that sees no key gets zeros. */
  blocksieve_tensor lse;         /* optional: float32 [batch, heads, q_tokens], ln of the softmax's denominator */
  blocksieve_tensor key_lengths; /* optional: int32 or int64 [batch]; hides the keys from that position on */
  blocksieve_mask mask;          /* all zero: dense */
  double scale;                  /* read if has_scale; the default is 1 / sqrt(dim) */
  int32_t has_scale;
  int32_t causal;      /* j <= p */
  const char* backend; /* null: the best that can run */
  blocksieve_window window;
  blocksieve_streaming streaming;
  blocksieve_packing packing;
  blocksieve_dropout dropout;
  blocksieve_tensor alibi_slopes; /* optional: float32 [batch or 1, heads]; adds -slope * |p - j| to the scaled score */
  int32_t align_to_lengths;       /* p = i + key_lengths - queries: the queries are the latest keys of a cache */
  int32_t precision;              /* a blocksieve_precision */
  /* Optional, and for the forward pass alone: int32 [batch or 1, kv_heads or 1, ceil(kv_tokens / 64)]. Of each chunk
   * of 64 keys, only the first so many are seen. The others must have finite values and scores, as zeros do. */
  blocksieve_tensor chunk_lengths;
} blocksieve_attention_args;

/* Checks the arguments, and tells which back end would run and the workspace it needs. Either result may be null. */
BLOCKSIEVE_API blocksieve_status blocksieve_attention_query(const blocksieve_attention_args* args, const char** backend,
                                                            size_t* workspace_bytes);
BLOCKSIEVE_API blocksieve_status blocksieve_attention(const blocksieve_attention_args* args,
                                                      const blocksieve_context* context);

typedef struct blocksieve_backward_args {
  size_t size;
  const blocksieve_attention_args* forward; /* of the forward call, with its results in out and lse */
  blocksieve_tensor d_out;                  /* the gradient of out; like out */
  blocksieve_tensor d_lse;                  /* optional: the gradient of lse; like lse */
  blocksieve_tensor dq;                     /* the results: like q, k and v, and overlapping nothing */
  blocksieve_tensor dk;
  blocksieve_tensor dv;
  int32_t deterministic; /* the same call on the same device must give the same bits */
  int32_t reserved;
} blocksieve_backward_args;

BLOCKSIEVE_API blocksieve_status blocksieve_backward_query(const blocksieve_backward_args* args, const char** backend,
                                                           size_t* workspace_bytes);
BLOCKSIEVE_API blocksieve_status blocksieve_backward(const blocksieve_backward_args* args,
                                                     const blocksieve_context* context);

/* The back ends of this build, best first; null past the last. */
BLOCKSIEVE_API const char* blocksieve_backend_name(int32_t index);

/* ---- Masks ---- */

typedef struct blocksieve_select_args {
  size_t size;
  blocksieve_tensor q;
  blocksieve_tensor k;
  blocksieve_tensor key_lengths;
  blocksieve_mask mask; /* the result: [batch, heads, query blocks, key blocks] */
  double scale;
  int32_t has_scale;
  int32_t causal;
  double budget;     /* in (0, 1]: the share of each row's blocks to keep */
  int32_t by_top_p;  /* the budget is instead the share of each row's estimated attention to cover */
  int32_t best_only; /* a density goes to the best blocks alone, and is not spread where attention is diffuse */

  /* What a row keeps whatever its scores. Queries and keys stand as they do in attention. */
  int32_t has_sink;
  int32_t reserved;
  int64_t sink;  /* the first keys, within the budget. Read if has_sink; the default is 1 if causal, and else 0. */
  int64_t local; /* only if causal: the keys before its first query, on top of a density */
  /* The rows of the last so many queries keep all that they see. If causal, those past key_lengths do not count. */
  int64_t dense_queries;
} blocksieve_select_args;

BLOCKSIEVE_API blocksieve_status blocksieve_select_query(const blocksieve_select_args* args, size_t* workspace_bytes);
BLOCKSIEVE_API blocksieve_status blocksieve_select(const blocksieve_select_args* args,
                                                   const blocksieve_context* context);

/* How much of each row to keep. A row keeps at least one block. */
typedef struct blocksieve_budget {
  double share;                  /* in (0, 1]: of the row's blocks, rounded */
  blocksieve_tensor head_shares; /* optional: float32 [heads], in place of share */
  int32_t by_top_p;              /* the share is instead of the row's estimated attention */
  int32_t reserved;
} blocksieve_budget;

/* Chooses as `best_only` does, from scores that the caller has made: a row's attention is their softmax. */
typedef struct blocksieve_rank_args {
  size_t size;
  blocksieve_tensor scores; /* float32, of the mask's shape */
  blocksieve_mask mask;     /* the result. Equal scores go to the lower index. */
  blocksieve_budget budget;
} blocksieve_rank_args;

BLOCKSIEVE_API blocksieve_status blocksieve_rank_query(const blocksieve_rank_args* args, size_t* workspace_bytes);
BLOCKSIEVE_API blocksieve_status blocksieve_rank(const blocksieve_rank_args* args, const blocksieve_context* context);

/* `blocks` is bool, of the mask's shape. These three need no workspace. */
BLOCKSIEVE_API blocksieve_status blocksieve_mask_from_dense(const blocksieve_tensor* blocks,
                                                            const blocksieve_mask* mask,
                                                            const blocksieve_context* context);
BLOCKSIEVE_API blocksieve_status blocksieve_mask_to_dense(const blocksieve_mask* mask, const blocksieve_tensor* blocks,
                                                          const blocksieve_context* context);

/* Row r keeps the key blocks indices[r, :counts[r]], in any order, repeats allowed. Both are int32 or int64. */
BLOCKSIEVE_API blocksieve_status blocksieve_mask_from_indices(const blocksieve_tensor* indices,
                                                              const blocksieve_tensor* counts,
                                                              const blocksieve_mask* mask,
                                                              const blocksieve_context* context);

/* Counts pairs of a query and a key, for a density. A row of blocks sees the keys that its last query does. */
typedef struct blocksieve_count_args {
  size_t size;
  blocksieve_mask mask;
  int64_t q_tokens; /* they end in the mask's last blocks */
  int64_t kv_tokens;
  blocksieve_tensor key_lengths; /* optional: one for each of the mask's batch. They are clamped. */
  int32_t causal;
  int32_t reserved;
  blocksieve_tensor pairs; /* the result: int64 [the mask's batch, its heads, 2], those kept and those visible */
} blocksieve_count_args;

/* Needs no workspace. */
BLOCKSIEVE_API blocksieve_status blocksieve_mask_count(const blocksieve_count_args* args,
                                                       const blocksieve_context* context);

/* ---- Video ----
 *
 * Self-attention in which the queries are the last keys. Each head's free tokens, those of the grid that are not exact,
 * are put in an order that brings like ones together, and cut into blocks of 128 queries and 64 keys. The blocks that
 * matter most are attended exactly. Each other one enters the same softmax as one pooled key: the tail. With w the
 * softmax of probe . k over the block, that key is the sum of w k, and its score is raised by the entropy of w and by
 * the block's entry in `variances`. Its value is the sum of w v, plus reach u / sqrt(1 + |u|^2), where
 * u = (scale q - probe) slope.
 *
 * Tokens outside the grid keep their places, and so do keys past a length. A block that holds a token that is not free
 * is kept in every row, or keeps its whole row, and so is a block of fewer than 64 visible keys. The budget is a share
 * of the other blocks. With a tail, rows share a density. */

typedef enum blocksieve_video_stage {
  BLOCKSIEVE_VIDEO_ORDER = 1,   /* writes q_order, k_order and probe, and more in the workspace */
  BLOCKSIEVE_VIDEO_GATHER = 2,  /* copies and pools the keys and values; writes the statistics */
  BLOCKSIEVE_VIDEO_SELECT = 4,  /* writes mask */
  BLOCKSIEVE_VIDEO_ATTEND = 8,  /* writes out */
  BLOCKSIEVE_VIDEO_SCATTER = 16 /* adds the slope's term to out, unless the attention kernel has */
} blocksieve_video_stage;

typedef struct blocksieve_video_args {
  size_t size;
  blocksieve_tensor q;           /* [batch, heads, q_tokens, dim] */
  blocksieve_tensor k;           /* [batch, kv_heads, kv_tokens, dim]; kv_heads divides heads; at least q_tokens */
  blocksieve_tensor v;           /* like k */
  blocksieve_tensor out;         /* like q; overlaps no input */
  blocksieve_tensor key_lengths; /* optional, as for attention */
  int64_t grid[3];               /* frames, rows, columns, of keys. All zero: every key from grid_start on. */
  int64_t grid_start;            /* the grid's first key */
  blocksieve_budget budget;      /* all zero: a density of 0.15, and dense attention over fewer than 8,192 keys */
  double scale;                  /* read if has_scale */
  int32_t has_scale;
  int32_t no_tail;     /* skipped blocks are dropped */
  const char* backend; /* of the attention; null: the best that can run */

  /* What was chosen. These are optional results, and the tensors have a last stride of 1. */
  blocksieve_tensor q_order; /* int32 [batch, heads, q_tokens]: the token at each place */
  blocksieve_tensor k_order; /* likewise, [batch, kv_heads, kv_tokens] */
  blocksieve_tensor probe;   /* float32 [batch, kv_heads, dim]: scale times the mean of a sample of the queries */
  blocksieve_mask mask;      /* [batch, heads, query blocks, key blocks] of 128 x 64, over those orders */

  /* A sum of blocksieve_video_stage. A stage that runs needs what those before it left in the results and the
   * workspace, in this call or an earlier one. Unless it is 0, all heads are in one group, which needs more workspace.
   */
  int32_t skipped_stages;
  int32_t precision; /* a blocksieve_precision, of the attention */

  /* Pairs (start, stop) of keys, on the host, in any order. Their tokens see every key, and are seen by every query. At
   * most 128 may remain once those that touch are joined. */
  const int64_t* exact;
  int64_t exact_count; /* of pairs */

  /* The tail's statistics: optional results too. */
  blocksieve_tensor variances; /* float32 [batch, kv_heads, key blocks] */
  blocksieve_tensor slope;     /* of q's dtype, [batch, kv_heads, dim, dim] */
  blocksieve_tensor reach;     /* float32 [batch, kv_heads] */

  /* Optional results for a backward pass, in full precision: float32 [batch, heads, q_tokens], by place. */
  blocksieve_tensor lse;         /* of each query's whole softmax, to within the rounding of its weights */
  blocksieve_tensor tail_shares; /* the tail's share of that. It is written only by a sparse call with a tail. */
} blocksieve_video_args;

BLOCKSIEVE_API blocksieve_status blocksieve_video_query(const blocksieve_video_args* args, const char** backend,
                                                        size_t* workspace_bytes);
BLOCKSIEVE_API blocksieve_status blocksieve_video(const blocksieve_video_args* args, const blocksieve_context* context);

/* The gradients of that formula, tail included, with all that the forward call chose held fixed. */
typedef struct blocksieve_video_backward_args {
  size_t size;
  const blocksieve_video_args* forward; /* of the forward call, with every optional result, as that call left them */
  blocksieve_tensor d_out;              /* the gradient of out; like out */
  blocksieve_tensor dq;                 /* the results: like q, k and v, and overlapping no input and no other */
  blocksieve_tensor dk;
  blocksieve_tensor dv;
  int32_t deterministic; /* as for attention */
  int32_t reserved;
} blocksieve_video_backward_args;

BLOCKSIEVE_API blocksieve_status blocksieve_video_backward_query(const blocksieve_video_backward_args* args,
                                                                 const char** backend, size_t* workspace_bytes);
BLOCKSIEVE_API blocksieve_status blocksieve_video_backward(const blocksieve_video_backward_args* args,
                                                           const blocksieve_context* context);

/* Copies tokens into slots, and summarises each block of slots. Every result is optional. On a GPU, tokens have 16
 * bits. A summary leaves the empty slots out, is summed in float32, and is 0 for a block with no token. */
typedef struct blocksieve_gather_args {
  size_t size;
  blocksieve_tensor tokens; /* [batch, heads, tokens, dim] */
  blocksieve_tensor order;  /* int32 [batch or 1, heads or 1, slots]: each slot's token; any other value: it is empty */
  int64_t block;            /* slots in a block: 1 or more. The last block may be short. */
  blocksieve_tensor slots;  /* [batch, heads, slots, dim], of the tokens' dtype; zeros in the empty ones */
  blocksieve_tensor mean;   /* [batch, heads, blocks, dim], of the tokens' dtype */
  blocksieve_tensor maximum; /* like mean */
  blocksieve_tensor minimum;
  /* float32 [batch, heads, blocks]: the sum of u_i . u_j over i != j, where u = x / sqrt(|x|^2 + 1e-8) */
  blocksieve_tensor cosines;
} blocksieve_gather_args;

/* These two need no workspace. The second copies each slot that is not empty back to its token, and writes no other. */
BLOCKSIEVE_API blocksieve_status blocksieve_gather(const blocksieve_gather_args* args,
                                                   const blocksieve_context* context);
BLOCKSIEVE_API blocksieve_status blocksieve_scatter(const blocksieve_tensor* slots, const blocksieve_tensor* order,
                                                    const blocksieve_tensor* tokens, const blocksieve_context* context);

typedef struct blocksieve_constant {
  const char* name;
  double value;
} blocksieve_constant;

/* The numbers that blocksieve_select and blocksieve_video are tuned with, up to an entry whose name is null. Any
 * release may change, add or drop one. */
BLOCKSIEVE_API const blocksieve_constant* blocksieve_tuning(void);

/* ---- The machine, and a GPU for programs that have no CUDA runtime of their own. These may wait. ---- */

/* "amx", "avx512bf16", "avx512", "avx2", "neon" or "portable": the best that the processor has and
 * BLOCKSIEVE_CPU_ISA allows. */
BLOCKSIEVE_API blocksieve_status blocksieve_cpu_isa(const char** name);

/* Fails, with the reason, where there is no usable GPU. */
BLOCKSIEVE_API blocksieve_status blocksieve_cuda_device_count(int32_t* count);

typedef struct blocksieve_cuda_device_info {
  size_t size;
  char name[256];
  int32_t capability; /* 10 * major + minor */
  int32_t multiprocessors;
  int32_t runtime_version; /* of the CUDA that built the kernels: 1000 * major + 10 * minor */
  int32_t driver_version;
} blocksieve_cuda_device_info;

typedef struct blocksieve_cuda_kernel_info {
  size_t size;
  const char* backend;
  const char* symbol; /* the kernel's name, as a profiler shows it; null past the last kernel */
  int32_t threads;
  int32_t shared_bytes; /* asked for at launch */
} blocksieve_cuda_kernel_info;

/* Lists, with repeats, the attention kernels for a GPU that offers a CTA this much shared memory. Needs no GPU. */
BLOCKSIEVE_API blocksieve_status blocksieve_cuda_kernel(int32_t index, int32_t shared_bytes,
                                                        blocksieve_cuda_kernel_info* info);

/* A function of the NVIDIA driver, by the name that it exports. Even a CPU-only build loads the driver for this, and
   it starts nothing. Gives BLOCKSIEVE_UNSUPPORTED if there is no driver, or it lacks the function. */
BLOCKSIEVE_API blocksieve_status blocksieve_cuda_driver_function(const char* name, void** function);

/* Here and below, `device` is BLOCKSIEVE_CUDA(index). */
BLOCKSIEVE_API blocksieve_status blocksieve_cuda_describe(int32_t device, blocksieve_cuda_device_info* info);
BLOCKSIEVE_API blocksieve_status blocksieve_cuda_allocate(int32_t device, size_t bytes, void** data);
BLOCKSIEVE_API blocksieve_status blocksieve_cuda_free(int32_t device, void* data);

/* Copies in any direction, after the work queued on the default stream, and waits. */
BLOCKSIEVE_API blocksieve_status blocksieve_cuda_copy(int32_t device, void* to, const void* from, size_t bytes);

/* Calls `work` between two events on the default stream, and gives the seconds from one to the other. */
BLOCKSIEVE_API blocksieve_status blocksieve_cuda_time(int32_t device, void (*work)(void*), void* argument,
                                                      double* seconds);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif
