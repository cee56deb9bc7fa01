// Gathers a video's keys and values, and pools each block of them into the key that stands for it in the tail.
//
// A block's keys are weighted by the softmax of their scores against a probe, the head's mean query. With the entropy
// of those weights as its bias, the pooled key gives that query exactly what the block would. Plain means, with a bias
// of ln 64, are the case of a probe of zero; on real input they have 1.6 times the error.
#pragma once

#include <cmath>
#include <numbers>

#include "core/problem.hpp"
#include "select/gathering.hpp"

namespace blocksieve {

struct Pooling {
  // In one order. Those that go into `quantized` have no slots.
  Regrouping keys;
  Regrouping values;
  int blocks;
  Tensor probe;
  bool ranks_by_error;  // else by attention

  // Results, [batch, kv_heads, ...].
  Tensor pooled_keys;    // one for each block, and then zeros
  Tensor pooled_values;  // likewise
  Tensor biases;         // float32, for each pooled key, in base 2
  Tensor priors;         // float32, likewise: what is added to its score in the selection
  Tensor block_of_key;   // int32, for each visible token
  Quantized quantized;   // on a GPU, if it exists: for each head the blocks, and then `pooled_chunks` of pooled keys
  int pooled_chunks;

  // Terms of a sum are multiplied by this, which is exact and keeps the sum finite.
  static constexpr float kTermFactor = 1.0F / kChunk;

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int pooled_per_head() const { return static_cast<int>(biases.shape[2]); }

  // `spread` is the weighted mean of the keys' squared distances from the pooled one. The tail's error in a block grows
  // with it, as well as with the block's attention. `taint` is 0 times the pooled value: NaN keeps the block.
  BLOCKSIEVE_HOST_DEVICE void write_weights(const RowIndex& at, float entropy, float spread, float taint) const {
    const float bias = fminf(fmaxf(entropy, 0), logf(kChunk));
    *element_at<float>(biases, at.batch, at.head, at.row) = bias * std::numbers::log2e_v<float>;
    *element_at<float>(priors, at.batch, at.head, at.row) =
        bias + taint + (ranks_by_error ? 2 * logf(fmaxf(spread, 1e-12F)) : 0);
  }
};

}  // namespace blocksieve
