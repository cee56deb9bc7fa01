/* What a C caller can do and Python never does: other struct sizes, null pointers, outputs of its own.
 * Prints each claim that fails. test_c_abi.py builds and runs it. */
#include <blocksieve.h>
#include <math.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { BLOCK = 64, BLOCKS = 2, TOKENS = BLOCKS * BLOCK, DIM = 4, OUT_STRIDE = DIM + 3 };

static float q[TOKENS][DIM], k[TOKENS][DIM], v[TOKENS][DIM], out[TOKENS][OUT_STRIDE], lse[TOKENS];
static float d_out[TOKENS][DIM], dq[TOKENS][OUT_STRIDE], dk[TOKENS][OUT_STRIDE], dv[TOKENS][OUT_STRIDE];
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

static blocksieve_tensor one_per_query(float* data, int64_t stride) {
  return (blocksieve_tensor){data, BLOCKSIEVE_FLOAT32, BLOCKSIEVE_CPU, {1, 1, TOKENS}, {0, 0, stride}};
}

static blocksieve_tensor list_of(int32_t* values, int64_t count) {
  return (blocksieve_tensor){values, BLOCKSIEVE_INT32, BLOCKSIEVE_CPU, {count}, {1}};
}

static blocksieve_attention_args dense_args(void) {
  return (blocksieve_attention_args){.size = sizeof(blocksieve_attention_args),
                                     .q = one_head(q, DIM),
                                     .k = one_head(k, DIM),
                                     .v = one_head(v, DIM),
                                     .out = one_head(out, OUT_STRIDE)};
}

/* At a scale of zero, a query's result is the mean of the numbers of the keys that it sees. */
static blocksieve_attention_args averaging_args(void) {
  blocksieve_attention_args args = dense_args();
  args.lse = one_per_query(lse, 1);
  args.has_scale = 1;
  return args;
}

static blocksieve_backward_args backward_args(const blocksieve_attention_args* forward) {
  return (blocksieve_backward_args){.size = sizeof(blocksieve_backward_args),
                                    .forward = forward,
                                    .d_out = one_head(d_out, DIM),
                                    .dq = one_head(dq, OUT_STRIDE),
                                    .dk = one_head(dk, OUT_STRIDE),
                                    .dv = one_head(dv, OUT_STRIDE)};
}

/* The results start as sevens, and the workspace is odd in address and content. */
static void run_both_passes(const blocksieve_backward_args* args) {
  for (int token = 0; token < TOKENS; ++token) {
    lse[token] = 7;
    for (int at = 0; at < OUT_STRIDE; ++at) out[token][at] = dq[token][at] = dk[token][at] = dv[token][at] = 7;
  }
  EXPECT(blocksieve_attention(args->forward, NULL) == BLOCKSIEVE_OK);
  const char* backend = "";
  blocksieve_context context = {.size = sizeof context};
  EXPECT(blocksieve_backward_query(args, &backend, &context.workspace_bytes) == BLOCKSIEVE_OK);
  EXPECT(strcmp(backend, "cpu") == 0);
  char* memory = malloc(context.workspace_bytes + 1);
  if (memory == NULL) abort();
  memset(memory, 0xFF, context.workspace_bytes + 1);
  context.workspace = memory + 1;
  EXPECT(blocksieve_backward(args, &context) == BLOCKSIEVE_OK);
  free(memory);
}

static void select_then_attend(void) {
  uint32_t bits[BLOCKS] = {~0U, ~0U};
  blocksieve_attention_args args = dense_args();
  args.mask = (blocksieve_mask){.bits = bits, .shape = {1, 1, BLOCKS, BLOCKS}, .block = {BLOCK, BLOCK}};
  args.lse = one_per_query(lse, 1);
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

static void gradients_follow_a_mask_whose_spare_bits_are_on(void) {
  uint32_t bits[BLOCKS] = {~1U, ~3U}; /* the first queries see the last keys, and the others none */
  blocksieve_attention_args forward = dense_args();
  forward.mask = (blocksieve_mask){.bits = bits, .shape = {1, 1, BLOCKS, BLOCKS}, .block = {BLOCK, BLOCK}};
  forward.lse = one_per_query(lse, 1);
  blocksieve_backward_args args = backward_args(&forward);
  run_both_passes(&args);
  EXPECT(near(dq[0][0], 0) && near(dk[BLOCK][0], 0.5F * (BLOCK - 95.5F)) && near(dv[BLOCK][0], 1));
  EXPECT(dq[BLOCK][0] == 0 && dk[0][0] == 0 && dv[0][0] == 0);
  EXPECT(dq[0][DIM] == 7 && dk[0][DIM] == 7 && dv[0][DIM] == 7);

  float d_lse = 3;
  args.d_lse = one_per_query(&d_lse, 0);
  run_both_passes(&args);
  EXPECT(near(dq[0][0], 1.5F) && near(dk[BLOCK][0], 0.5F * (BLOCK - 95.5F + 3)) && dq[BLOCK][0] == 0);
}

static void a_side_of_a_window_counts_only_if_given(void) {
  blocksieve_attention_args args = averaging_args();
  args.window = (blocksieve_window){.has_left = 1, .left = 3, .right = -1};
  EXPECT(blocksieve_attention(&args, NULL) == BLOCKSIEVE_OK && near(out[100][0], (97 + 127) / 2.0F));
  args.window = (blocksieve_window){.has_left = 1, .has_right = 1, .left = INT64_MAX};
  EXPECT(blocksieve_attention(&args, NULL) == BLOCKSIEVE_OK && near(out[100][0], 50));
  args.window.right = -1;
  EXPECT(refused(blocksieve_attention(&args, NULL), "right side of window is -1"));
}

static void streaming_counts_only_if_enabled(void) {
  blocksieve_attention_args args = averaging_args();
  args.causal = 1;
  args.streaming = (blocksieve_streaming){.sink = 1, .local = 2};
  EXPECT(blocksieve_attention(&args, NULL) == BLOCKSIEVE_OK && near(out[100][0], 50));
  args.streaming.enabled = 1;
  EXPECT(blocksieve_attention(&args, NULL) == BLOCKSIEVE_OK && near(out[100][0], (0 + 99 + 100) / 3.0F));
  int32_t no_sink = 0;
  args.streaming = (blocksieve_streaming){
      .enabled = 1, .sink = 1, .local = 1, .head_sinks = list_of(&no_sink, 1), .block = {BLOCK, BLOCK}};
  EXPECT(blocksieve_attention(&args, NULL) == BLOCKSIEVE_OK && near(out[100][0], (64 + 100) / 2.0F));
  args.streaming.block[1] = 0;
  EXPECT(refused(blocksieve_attention(&args, NULL), "the block of streaming is"));
}

static void tokens_outside_packed_sequences_get_zeros(void) {
  int32_t q_starts[] = {2, 10, 10, 100};
  int32_t k_starts[] = {1, 5, 20, 120};
  blocksieve_attention_args forward = averaging_args();
  forward.packing = (blocksieve_packing){list_of(q_starts, 4), list_of(k_starts, 4), 90, 100};
  const blocksieve_backward_args args = backward_args(&forward);
  run_both_passes(&args);
  EXPECT(near(out[2][0], 2.5F) && near(out[99][0], 69.5F) && near(dv[1][0], 2) && near(dv[119][0], 0.9F));
  EXPECT(out[1][0] == 0 && out[100][DIM - 1] == 0 && lse[1] == -INFINITY && lse[100] == -INFINITY);
  EXPECT(dq[1][0] == 0 && dq[100][0] == 0 && dk[0][0] == 0 && dv[5][0] == 0 && dv[120][0] == 0);
  EXPECT(out[1][DIM] == 7 && dq[1][DIM] == 7 && dk[0][DIM] == 7);

  forward.packing.max_seqlen_k = 99;
  EXPECT(refused(blocksieve_attention(&forward, NULL), "a length of 100"));
  forward.packing.cu_seqlens_k = (blocksieve_tensor){0};
  EXPECT(blocksieve_attention(&forward, NULL) == BLOCKSIEVE_BAD_TYPE);
}

static void bad_backward_calls_are_refused(void) {
  blocksieve_attention_args forward = averaging_args();
  blocksieve_backward_args args = backward_args(NULL);
  EXPECT(refused(blocksieve_backward(NULL, NULL), "args is null"));
  EXPECT(refused(blocksieve_backward_query(&args, NULL, NULL), "args->forward is null"));
  args.forward = &forward;
  EXPECT(refused(blocksieve_backward(&args, NULL), "workspace has 0 bytes"));
  args.dk.strides[2] = 0;
  EXPECT(refused(blocksieve_backward_query(&args, NULL, NULL), "dk has stride 0 on axis 2"));
  args = backward_args(&forward);
  args.d_out.shape[2] = BLOCK;
  EXPECT(refused(blocksieve_backward_query(&args, NULL, NULL), "d_out has shape"));
  args = backward_args(&forward);
  args.dv.dtype = BLOCKSIEVE_FLOAT16;
  EXPECT(blocksieve_backward_query(&args, NULL, NULL) == BLOCKSIEVE_BAD_TYPE);
  args = backward_args(&forward);
  forward.lse = (blocksieve_tensor){0};
  EXPECT(blocksieve_backward_query(&args, NULL, NULL) == BLOCKSIEVE_BAD_TYPE);
}

static void an_older_caller_gets_the_defaults(void) {
  blocksieve_attention_args args = dense_args();
  args.size = offsetof(blocksieve_attention_args, lse);
  args.backend = "past the end of the struct";
  args.streaming = (blocksieve_streaming){.enabled = 1, .sink = -1};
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

/* At a scale of zero the tail is exact, so every query gets the mean of all values, though its row keeps one block. */
static void a_video_needs_no_results_but_out(void) {
  const blocksieve_attention_args dense = dense_args();
  blocksieve_video_args args = {.size = sizeof(blocksieve_video_args),
                                .q = dense.q,
                                .k = dense.k,
                                .v = dense.v,
                                .out = dense.out,
                                .grid = {2, 8, 8},
                                .budget = {.share = 0.5},
                                .has_scale = 1};
  blocksieve_context context = {.size = sizeof(blocksieve_context)};
  EXPECT(blocksieve_video_query(&args, NULL, &context.workspace_bytes) == BLOCKSIEVE_OK);
  EXPECT(refused(blocksieve_video(&args, NULL), "workspace has 0 bytes"));
  context.workspace = malloc(context.workspace_bytes);
  EXPECT(blocksieve_video(&args, &context) == BLOCKSIEVE_OK);
  EXPECT(near(out[0][0], 63.5F) && near(out[TOKENS - 1][0], 63.5F));
  args.no_tail = 1;
  EXPECT(blocksieve_video(&args, &context) == BLOCKSIEVE_OK);
  EXPECT(near(fabsf(out[0][0] - 63.5F), 32));

  int32_t order[2 * TOKENS];
  args.q_order = (blocksieve_tensor){order, BLOCKSIEVE_INT32, BLOCKSIEVE_CPU, {1, 1, TOKENS}, {0, 0, 2}};
  EXPECT(refused(blocksieve_video(&args, &context), "q_order has a last stride of 2"));
  args.q_order.strides[2] = 1;
  args.skipped_stages = 32;
  EXPECT(refused(blocksieve_video(&args, &context), "skipped_stages is 32"));
  EXPECT(refused(blocksieve_video(NULL, &context), "args is null"));
  free(context.workspace);
}

static blocksieve_tensor per_head(void* data, int32_t dtype, int64_t rows, int64_t columns) {
  return (blocksieve_tensor){data, dtype, BLOCKSIEVE_CPU, {1, 1, rows, columns}, {0, 0, columns, 1}};
}

/* At a scale of zero, each value's gradient is the mean of d_out, whether its block is kept or pooled. */
static void a_video_has_gradients_from_its_results(void) {
  const blocksieve_attention_args dense = dense_args();
  int32_t q_order[TOKENS];
  int32_t k_order[TOKENS];
  float probe[DIM];
  float variances[BLOCKS];
  float slope[DIM][DIM];
  float reach = 0;
  float lse[TOKENS];
  float tail_shares[TOKENS];
  uint32_t bits = 0;
  blocksieve_video_args forward = {.size = sizeof(blocksieve_video_args),
                                   .q = dense.q,
                                   .k = dense.k,
                                   .v = dense.v,
                                   .out = dense.out,
                                   .budget = {.share = 0.5},
                                   .has_scale = 1,
                                   .q_order = per_head(q_order, BLOCKSIEVE_INT32, TOKENS, 1),
                                   .k_order = per_head(k_order, BLOCKSIEVE_INT32, TOKENS, 1),
                                   .probe = per_head(probe, BLOCKSIEVE_FLOAT32, DIM, 1),
                                   .mask = {.bits = &bits, .shape = {1, 1, 1, BLOCKS}, .block = {TOKENS, BLOCK}},
                                   .variances = per_head(variances, BLOCKSIEVE_FLOAT32, BLOCKS, 1),
                                   .slope = per_head(slope, BLOCKSIEVE_FLOAT32, DIM, DIM),
                                   .reach = per_head(&reach, BLOCKSIEVE_FLOAT32, 1, 1),
                                   .lse = per_head(lse, BLOCKSIEVE_FLOAT32, TOKENS, 1),
                                   .tail_shares = per_head(tail_shares, BLOCKSIEVE_FLOAT32, TOKENS, 1)};
  blocksieve_video_backward_args args = {.size = sizeof args,
                                         .forward = &forward,
                                         .d_out = one_head(d_out, DIM),
                                         .dq = one_head(dq, OUT_STRIDE),
                                         .dk = one_head(dk, OUT_STRIDE),
                                         .dv = one_head(dv, OUT_STRIDE)};
  blocksieve_context context = {.size = sizeof context};
  EXPECT(blocksieve_video_query(&forward, NULL, &context.workspace_bytes) == BLOCKSIEVE_OK);
  context.workspace = malloc(context.workspace_bytes);
  EXPECT(blocksieve_video(&forward, &context) == BLOCKSIEVE_OK);
  EXPECT(bits == 1 || bits == 2);
  EXPECT(near(lse[0], logf(TOKENS)) && near(tail_shares[0], 0.5F));
  free(context.workspace);

  for (int token = 0; token < TOKENS; ++token) {
    d_out[token][0] = (float)token;
    dq[token][0] = dk[token][0] = dv[token][0] = dv[token][DIM] = -1;
  }
  EXPECT(blocksieve_video_backward_query(&args, NULL, &context.workspace_bytes) == BLOCKSIEVE_OK);
  EXPECT(refused(blocksieve_video_backward(&args, NULL), "workspace has 0 bytes"));
  context.workspace = malloc(context.workspace_bytes);
  EXPECT(blocksieve_video_backward(&args, &context) == BLOCKSIEVE_OK);
  for (int token = 0; token < TOKENS; ++token) {
    EXPECT(near(dv[token][0], 63.5F) && dv[token][DIM] == -1 && dq[token][0] == 0 && dk[token][0] == 0);
  }

  args.dk.shape[2] = BLOCK;
  EXPECT(refused(blocksieve_video_backward(&args, &context), "dk has shape"));
  args.dk.shape[2] = TOKENS;
  forward.reach.dtype = BLOCKSIEVE_ABSENT;
  EXPECT(refused(blocksieve_video_backward(&args, &context), "reach is absent"));
  args.forward = NULL;
  EXPECT(refused(blocksieve_video_backward(&args, &context), "args->forward is null"));
  free(context.workspace);
}

/* With no tail and a scale of zero, a query gets the mean of all values only if it sees every key. */
static int sees_every_key(const blocksieve_video_args* args) {
  blocksieve_context context = {.size = sizeof(blocksieve_context)};
  EXPECT(blocksieve_video_query(args, NULL, &context.workspace_bytes) == BLOCKSIEVE_OK);
  context.workspace = malloc(context.workspace_bytes + 1);
  EXPECT(blocksieve_video(args, &context) == BLOCKSIEVE_OK);
  free(context.workspace);
  return near(out[0][0], 63.5F);
}

static void a_video_needs_no_grid_and_no_budget(void) {
  const blocksieve_attention_args dense = dense_args();
  blocksieve_video_args args = {.size = sizeof(blocksieve_video_args),
                                .q = dense.q,
                                .k = dense.k,
                                .v = dense.v,
                                .out = dense.out,
                                .has_scale = 1,
                                .no_tail = 1};
  args.q.shape[2] = args.out.shape[2] = 8;
  EXPECT(sees_every_key(&args));
  args.budget.share = 0.5;
  EXPECT(!sees_every_key(&args));
  const int64_t exact[] = {0, BLOCK};
  args.exact = exact;
  args.exact_count = 1;
  EXPECT(sees_every_key(&args));
  args.size = offsetof(blocksieve_video_args, exact);
  EXPECT(!sees_every_key(&args));
  args.size = sizeof(args);
  args.exact = NULL;
  EXPECT(refused(blocksieve_video_query(&args, NULL, NULL), "exact"));
}

static void eight_bits_are_refused_where_they_have_no_kernel(void) {
  blocksieve_attention_args args = averaging_args();
  blocksieve_video_args video = {.size = sizeof(blocksieve_video_args),
                                 .q = args.q,
                                 .k = args.k,
                                 .v = args.v,
                                 .out = args.out,
                                 .grid = {2, 8, 8},
                                 .budget = {.share = 0.5}};
  args.precision = video.precision = BLOCKSIEVE_8_BITS;
  EXPECT(blocksieve_attention(&args, NULL) == BLOCKSIEVE_UNSUPPORTED);
  EXPECT(strstr(blocksieve_last_error(), "cpu: it has no 8-bit kernel") != NULL);
  EXPECT(blocksieve_video_query(&video, NULL, NULL) == BLOCKSIEVE_UNSUPPORTED);
  video.lse = args.lse;
  EXPECT(refused(blocksieve_video_query(&video, NULL, NULL), "lse is given in 8 bits"));
  const blocksieve_backward_args backward = backward_args(&args);
  EXPECT(refused(blocksieve_backward_query(&backward, NULL, NULL), "expected full precision in a backward pass"));
  args.precision = video.precision = 8;
  EXPECT(refused(blocksieve_attention_query(&args, NULL, NULL), "precision is 8"));
  EXPECT(refused(blocksieve_video_query(&video, NULL, NULL), "precision is 8"));
}

static void objections_come_one_by_one(void) {
  int32_t cpu = 0;
  while (strcmp(blocksieve_backend_name(cpu), "cpu") != 0) ++cpu;
  blocksieve_attention_args args = dense_args();
  args.precision = BLOCKSIEVE_8_BITS;
  args.backend = "cpu";
  EXPECT(blocksieve_attention(&args, NULL) == BLOCKSIEVE_UNSUPPORTED);
  EXPECT(strcmp(blocksieve_last_objection(cpu), "it has no 8-bit kernel") == 0);
  EXPECT(blocksieve_last_objection(cpu - 1) == NULL && blocksieve_last_objection(cpu + 1) == NULL);
  EXPECT(blocksieve_last_objection(1000) == NULL);
  EXPECT(refused(blocksieve_attention(NULL, NULL), "args is null"));
  EXPECT(blocksieve_last_objection(cpu) == NULL);
}

/* Reading or writing any of these tensors would crash. */
static void validating_touches_no_tokens_and_asks_no_back_end(void) {
  void* const nowhere = (void*)64;
  const blocksieve_tensor tokens = one_head(nowhere, DIM);
  const blocksieve_tensor order = {nowhere, BLOCKSIEVE_INT32, BLOCKSIEVE_CPU, {1, 1, TOKENS}, {0, 0, 1}};
  const blocksieve_tensor blocks = {
      nowhere, BLOCKSIEVE_BOOL, BLOCKSIEVE_CPU, {1, 1, BLOCKS, BLOCKS}, {0, 0, BLOCKS, 1}};
  const blocksieve_mask mask = {.bits = nowhere, .shape = {1, 1, BLOCKS, BLOCKS}, .block = {BLOCK, BLOCK}};
  int32_t too_long = TOKENS + 1;
  const blocksieve_tensor lengths = list_of(&too_long, 1);
  blocksieve_attention_args args = {.size = sizeof args, .q = tokens, .k = tokens, .v = tokens, .out = tokens};
  blocksieve_video_args video = {.size = sizeof video, .q = tokens, .k = tokens, .v = tokens, .out = tokens};
  blocksieve_select_args select = {.size = sizeof select, .q = tokens, .k = tokens, .mask = mask, .budget = 0.5};
  const blocksieve_gather_args gather = {
      .size = sizeof gather, .tokens = tokens, .order = order, .block = 1, .slots = tokens};
  args.precision = video.precision = BLOCKSIEVE_8_BITS;
  args.key_lengths = video.key_lengths = select.key_lengths = lengths;

  blocksieve_context context = {.size = sizeof context, .validation = BLOCKSIEVE_VALIDATE_SHAPES};
  EXPECT(blocksieve_attention(&args, &context) == BLOCKSIEVE_OK);
  EXPECT(blocksieve_video(&video, &context) == BLOCKSIEVE_OK);
  EXPECT(blocksieve_select(&select, &context) == BLOCKSIEVE_OK);
  EXPECT(blocksieve_gather(&gather, &context) == BLOCKSIEVE_OK);
  EXPECT(blocksieve_scatter(&tokens, &order, &tokens, &context) == BLOCKSIEVE_OK);
  EXPECT(blocksieve_mask_from_dense(&blocks, &mask, &context) == BLOCKSIEVE_OK);
  EXPECT(blocksieve_mask_to_dense(&mask, &blocks, &context) == BLOCKSIEVE_OK);

  context.validation = BLOCKSIEVE_VALIDATE_VALUES;
  EXPECT(refused(blocksieve_attention(&args, &context), "key_lengths[0] is 129"));
  EXPECT(refused(blocksieve_video(&video, &context), "key_lengths[0] is 129"));
  EXPECT(refused(blocksieve_select(&select, &context), "key_lengths[0] is 129"));
  too_long = TOKENS;
  EXPECT(blocksieve_attention(&args, &context) == BLOCKSIEVE_OK);
  context.validation = 3;
  EXPECT(refused(blocksieve_attention(&args, &context), "validation is 3"));
}

static void a_context_that_ends_before_validation_runs(void) {
  const blocksieve_attention_args args = averaging_args();
  const blocksieve_context context = {.size = offsetof(blocksieve_context, validation),
                                      .validation = BLOCKSIEVE_VALIDATE_SHAPES};
  out[0][0] = 7;
  EXPECT(blocksieve_attention(&args, &context) == BLOCKSIEVE_OK);
  EXPECT(near(out[0][0], (TOKENS - 1) / 2.0F));
}

static void the_tuning_names_the_default_density(void) {
  const blocksieve_constant* constant = blocksieve_tuning();
  while (constant->name != NULL && strcmp(constant->name, "default_density") != 0) ++constant;
  EXPECT(constant->value == 0.15);
}

int main(void) {
  /* Each block of queries points at the other block's keys. */
  for (int token = 0; token < TOKENS; ++token) {
    q[token][token / BLOCK] = 1;
    k[token][1 - token / BLOCK] = 1;
    v[token][0] = (float)token;
    d_out[token][0] = 1;
  }
  null_pointers_are_refused();
  bad_fields_are_refused();
  select_then_attend();
  gradients_follow_a_mask_whose_spare_bits_are_on();
  a_side_of_a_window_counts_only_if_given();
  streaming_counts_only_if_enabled();
  tokens_outside_packed_sequences_get_zeros();
  bad_backward_calls_are_refused();
  a_video_needs_no_results_but_out();
  a_video_needs_no_grid_and_no_budget();
  a_video_has_gradients_from_its_results();
  eight_bits_are_refused_where_they_have_no_kernel();
  objections_come_one_by_one();
  validating_touches_no_tokens_and_asks_no_back_end();
  a_context_that_ends_before_validation_runs();
  the_tuning_names_the_default_density();
  an_older_caller_gets_the_defaults();
  a_newer_caller_is_served_until_it_sets_a_new_field();
  return failures;
}
