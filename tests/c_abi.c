/* What a C caller can do and Python never does: other struct sizes, null pointers, outputs of its own.
 * Prints each claim that fails. test_c_abi.py builds and runs it. */
#include <blocksieve.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK = 64, BLOCKS = 2, TOKENS = BLOCKS * BLOCK, DIM = 4, OUT_STRIDE = DIM + 3 };

static float q[TOKENS][DIM], k[TOKENS][DIM], v[TOKENS][DIM], out[TOKENS][OUT_STRIDE], lse[TOKENS];
static int failures;

static void expect(int holds, const char* claim, int line) {
  if (holds) return;
  printf("line %d: %s (the last error: %s)\n", line, claim, blocksieve_last_error());
  ++failures;
}

#define EXPECT(claim) expect(claim, #claim, __LINE__)

static int refused(blocksieve_status status, const char* message) {
  return status == BLOCKSIEVE_BAD_VALUE && strstr(blocksieve_last_error(), message) != NULL;
}

static int near(float value, float wanted) { return fabsf(value - wanted) < 1e-4F; }

static blocksieve_tensor one_head(void* data, int64_t row_stride) {
  return (blocksieve_tensor){data, BLOCKSIEVE_FLOAT32, BLOCKSIEVE_CPU, {1, 1, TOKENS, DIM}, {0, 0, row_stride, 1}};
}

static blocksieve_attention_args dense_args(void) {
  return (blocksieve_attention_args){.size = sizeof(blocksieve_attention_args),
                                     .q = one_head(q, DIM),
                                     .k = one_head(k, DIM),
                                     .v = one_head(v, DIM),
                                     .out = one_head(out, OUT_STRIDE)};
}

static void select_then_attend(void) {
  uint32_t bits[BLOCKS] = {~0U, ~0U};
  blocksieve_attention_args args = dense_args();
  args.mask = (blocksieve_mask){.bits = bits, .shape = {1, 1, BLOCKS, BLOCKS}, .block = {BLOCK, BLOCK}};
  args.lse = (blocksieve_tensor){lse, BLOCKSIEVE_FLOAT32, BLOCKSIEVE_CPU, {1, 1, TOKENS}, {0, 0, 1}};
  const blocksieve_select_args choice = {
      .size = sizeof choice, .q = args.q, .k = args.k, .mask = args.mask, .budget = 0.5};

  blocksieve_context context = {.size = sizeof context, .threads = 2};
  EXPECT(blocksieve_select_query(&choice, &context.workspace_bytes) == BLOCKSIEVE_OK);
  EXPECT(refused(blocksieve_select(&choice, &context), "workspace has 0 bytes"));
  context.workspace = malloc(context.workspace_bytes);
  EXPECT(blocksieve_select(&choice, &context) == BLOCKSIEVE_OK);
  free(context.workspace);
  EXPECT(bits[0] == 2 && bits[1] == 1);

  const char* backend = "";
  EXPECT(blocksieve_attention_query(&args, &backend, NULL) == BLOCKSIEVE_OK && strcmp(backend, "cpu") == 0);
  out[0][DIM] = 7;
  EXPECT(blocksieve_attention(&args, NULL) == BLOCKSIEVE_OK);
  EXPECT(near(out[0][0], 95.5F) && near(out[TOKENS - 1][0], 31.5F) && near(lse[0], 0.5F + logf(BLOCK)));
  EXPECT(out[0][DIM] == 7);
}

static void an_older_caller_gets_the_defaults(void) {
  blocksieve_attention_args args = dense_args();
  args.size = offsetof(blocksieve_attention_args, lse);
  args.backend = "past the end of the struct";
  EXPECT(blocksieve_attention(&args, NULL) == BLOCKSIEVE_OK);
}

static void a_newer_caller_is_served_until_it_sets_a_new_field(void) {
  struct {
    blocksieve_attention_args known;
    int64_t added;
  } newer = {dense_args(), 0};
  newer.known.size = sizeof newer;
  EXPECT(blocksieve_attention(&newer.known, NULL) == BLOCKSIEVE_OK);
  newer.added = 1;
  EXPECT(refused(blocksieve_attention(&newer.known, NULL), "does not know"));
}

static void null_pointers_are_refused(void) {
  EXPECT(refused(blocksieve_attention(NULL, NULL), "args is null"));
  EXPECT(refused(blocksieve_select(NULL, NULL), "args is null"));
  EXPECT(refused(blocksieve_mask_from_dense(NULL, NULL, NULL), " is null"));
  EXPECT(refused(blocksieve_mask_to_dense(NULL, NULL, NULL), " is null"));
  EXPECT(refused(blocksieve_mask_from_indices(NULL, NULL, NULL, NULL), " is null"));
  EXPECT(refused(blocksieve_cpu_isa(NULL), " is null"));
  blocksieve_attention_args args = dense_args();
  args.v.data = NULL;
  EXPECT(refused(blocksieve_attention(&args, NULL), "null data pointer"));
  args = dense_args();
  args.mask = (blocksieve_mask){.shape = {1, 1, BLOCKS, BLOCKS}, .block = {BLOCK, BLOCK}};
  EXPECT(refused(blocksieve_attention(&args, NULL), "null bits"));
}

static void bad_fields_are_refused(void) {
  blocksieve_attention_args args = dense_args();
  const blocksieve_context context = {.size = sizeof context, .threads = -1};
  EXPECT(refused(blocksieve_attention(&args, &context), "threads is -1"));
  args.size = 0;
  EXPECT(refused(blocksieve_attention(&args, NULL), "args->size is 0"));
  args = dense_args();
  args.out.strides[2] = 0;
  EXPECT(refused(blocksieve_attention(&args, NULL), "out has stride 0 on axis 2"));
  args = dense_args();
  args.q.shape[2] = -1;
  EXPECT(refused(blocksieve_attention(&args, NULL), "no negative size"));
  args = dense_args();
  args.q.dtype = 99;
  EXPECT(blocksieve_attention(&args, NULL) == BLOCKSIEVE_BAD_TYPE);
  EXPECT(blocksieve_backend_name(-1) == NULL && blocksieve_backend_name(99) == NULL);
}

int main(void) {
  /* Each block of queries points at the other block's keys. */
  for (int token = 0; token < TOKENS; ++token) {
    q[token][token / BLOCK] = 1;
    k[token][1 - token / BLOCK] = 1;
    v[token][0] = (float)token;
  }
  null_pointers_are_refused();
  bad_fields_are_refused();
  select_then_attend();
  an_older_caller_gets_the_defaults();
  a_newer_caller_is_served_until_it_sets_a_new_field();
  return failures;
}
