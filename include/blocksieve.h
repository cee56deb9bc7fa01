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

/* Where a call runs. A null pointer stands for the defaults. */
typedef struct blocksieve_context {
  size_t size;
  void* stream;    /* a cudaStream_t of the tensors' device */
  void* workspace; /* on the tensors' device, of any content; in use until the call's work has finished */
  size_t workspace_bytes;
  int64_t threads; /* on the CPU; 0 is every core that the process may use */
} blocksieve_context;

BLOCKSIEVE_API const char* blocksieve_version(void);

/* Why this thread's last failed call failed. Valid until its next failure. */
BLOCKSIEVE_API const char* blocksieve_last_error(void);

/* ---- Attention ---- */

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
  int32_t causal;      /* query i sees key j if j <= i + kv_tokens - q_tokens */
  const char* backend; /* null: the best that can run */
} blocksieve_attention_args;

/* Checks the arguments, and tells which back end would run and the workspace it needs. Either result may be null. */
BLOCKSIEVE_API blocksieve_status blocksieve_attention_query(const blocksieve_attention_args* args, const char** backend,
                                                            size_t* workspace_bytes);
BLOCKSIEVE_API blocksieve_status blocksieve_attention(const blocksieve_attention_args* args,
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
} blocksieve_select_args;

BLOCKSIEVE_API blocksieve_status blocksieve_select_query(const blocksieve_select_args* args, size_t* workspace_bytes);
BLOCKSIEVE_API blocksieve_status blocksieve_select(const blocksieve_select_args* args,
                                                   const blocksieve_context* context);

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

/* ---- The machine, and a GPU for programs that have no CUDA runtime of their own. These may wait. ---- */

/* "avx512", "avx2" or "portable": the best that the processor has and BLOCKSIEVE_CPU_ISA allows. */
BLOCKSIEVE_API blocksieve_status blocksieve_cpu_isa(const char** name);

/* Fails, with the reason, where there is no usable GPU. */
BLOCKSIEVE_API blocksieve_status blocksieve_cuda_device_count(int32_t* count);

typedef struct blocksieve_cuda_device_info {
  size_t size;
  char name[256];
  int32_t capability; /* 10 * major + minor */
  int32_t multiprocessors;
  int32_t runtime_version; /* 1000 * major + 10 * minor */
  int32_t driver_version;
} blocksieve_cuda_device_info;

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
