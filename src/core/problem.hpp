// A problem whose arguments have been checked. Back ends trust it.
#pragma once

#include <cstdint>

#include "core/chunks.hpp"
#include "core/modifiers.hpp"
#include "core/quantized.hpp"
#include "core/slope.hpp"
#include "core/walk.hpp"

namespace blocksieve {

inline constexpr int kMaxDim = 256;

// What attention and selection share: queries, keys, and which of their pairs count.
struct Pairs {
  Tensor q{};
  Tensor k{};
  int64_t batch = 0;  // sequences, packed or not
  int64_t heads = 0;
  int64_t kv_heads = 0;
  int dim = 0;
  float scale = 0;  // finite, of either sign, or zero
  Visibility visibility;
  ChunkRules chunks{};

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int64_t kv_head(int64_t head) const { return head / (heads / kv_heads); }
  [[nodiscard]] bool has_queries() const { return q.shape[0] > 0 && heads > 0 && q.shape[2] > 0; }
  [[nodiscard]] bool has_keys() const { return k.shape[0] > 0 && kv_heads > 0 && k.shape[2] > 0; }
};

struct Problem : Pairs {
  Tensor v{};
  Tensor out{};
  Tensor lse{};
  Modifiers modifiers{};
  bool eight_bit = false;
  // NOLINTNEXTLINE(readability-redundant-member-init): else -Wextra objects to an initializer that leaves it out
  Quantized quantized{};  // k and v, if they have been made into 8 bits already
  Slope slope{};          // only for a back end that `tilts`: it adds the term
};

// `out` and `lse` hold the forward pass's results.
//
// A video's pass on a GPU is two of these, over its kept blocks and over its tail, with the lse of both together. Their
// tensors are by place, but for `out`, which they read through `chunks.q_order`.
struct Backward : Problem {
  Tensor d_out{};
  Tensor d_lse{};  // optional
  Tensor dq{};
  Tensor dk{};  // with pooled keys these two are float32, since each gathers the gradient of a whole block
  Tensor dv{};
  bool deterministic = false;
  PooledKeys pooled{};
  Tensor d_biases{};  // with pooled keys, a result: like the biases, and their gradient if they were in base e
};

// A video's pass as one problem, with `chunks`, whose `shares` are a result of it. It reads neither out nor lse.
struct ChunkedBackward : Backward {
  Tensor d_shares{};  // if there are pooled keys: the gradient of the shares, and like them
};

// `scale` is null for the default. The result has no mask.
Pairs make_pairs(const Tensor& q, const Tensor& k, const Tensor& key_lengths, const double* scale, bool causal);
Problem make_problem(const blocksieve_attention_args& args);
Backward make_backward(const blocksieve_attention_args& forward, const blocksieve_backward_args& args);

// Of d_out, dq, dk and dv, and that the pass has full precision.
void check_gradients(const Backward& pass);
void check_mask_fits(const Mask& mask, const Pairs& pairs);

}  // namespace blocksieve
