/* Attention under a block-diagonal mask, on the CPU. CMakeLists.txt, beside this file, builds it. */
#include <blocksieve.h>
#include <stdio.h>

enum { BLOCK = 64, BLOCKS = 3, TOKENS = BLOCKS * BLOCK, DIM = 8 };

static float q[TOKENS][DIM], k[TOKENS][DIM], v[TOKENS][DIM], out[TOKENS][DIM];

static blocksieve_tensor one_head(void* data) {
  return (blocksieve_tensor){.data = data,
                             .dtype = BLOCKSIEVE_FLOAT32,
                             .device = BLOCKSIEVE_CPU,
                             .shape = {1, 1, TOKENS, DIM},
                             .strides = {0, 0, DIM, 1}};
}

int main(void) {
  /* q and k stay zero, so a query gets the mean of the values that it sees. */
  for (int token = 0; token < TOKENS; ++token) v[token][0] = (float)token;
  uint32_t diagonal[BLOCKS] = {1U << 0, 1U << 1, 1U << 2};

  const blocksieve_attention_args args = {
      .size = sizeof args,
      .q = one_head(q),
      .k = one_head(k),
      .v = one_head(v),
      .out = one_head(out),
      .mask = {.bits = diagonal, .shape = {1, 1, BLOCKS, BLOCKS}, .block = {BLOCK, BLOCK}}};
  /* The CPU needs no context. On a GPU, give a stream, and the workspace that blocksieve_attention_query asks for. */
  if (blocksieve_attention(&args, NULL) != BLOCKSIEVE_OK) {
    fprintf(stderr, "%s\n", blocksieve_last_error());
    return 1;
  }
  for (int query = 0; query < TOKENS; query += BLOCK) printf("query %d: %g\n", query, out[query][0]);
  return 0;
}
