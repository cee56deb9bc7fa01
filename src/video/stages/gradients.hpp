// The stages of a video's backward pass that lie around attention's. See video/backward.cpp.
#pragma once

#include "video/stages/moments.hpp"
#include "video/stages/pooling.hpp"

namespace blocksieve {

// Gives the pooled keys their biases again. [batch, kv_heads, ...], as in Moments.
struct Biasing {
  Tensor entropies;
  Tensor variances;
  Tensor biases;
  Tensor key_lengths;

  BLOCKSIEVE_HOST_DEVICE void write(const RowIndex& block) const {
    const auto of_block = [&](const Tensor& list) -> float& {
      return *element_at<float>(list, block.batch, block.head, block.row);
    };
    const bool is_hidden = block.row >= variances.shape[2] ||
                           (is_given(key_lengths) && block.row >= integer_at(key_lengths, block.batch) / kChunk);
    of_block(biases) = is_hidden ? -INFINITY : pooled_bias(of_block(entropies), of_block(variances));
  }
};

// The gradients of the term in core/slope.hpp. With n = 1 / sqrt(1 + |u|^2), and g a query's d_out:
//
//   d_share = reach n (g . u)      dq += scale share reach n (g - n^2 (g . u) u) slope^T
struct TiltGradients {
  Tilting tilting;  // its `out` holds d_out
  Tensor d_shares;  // like the shares
  Tensor dq;
  // On a GPU, dq starts as the sum of these: that of the kept blocks and that of the tail. They are by place, and so
  // are the q and the d_out of `tilting`.
  Tensor parts_of_dq[2]{};
};

// Returns the gradients of the ordered and the pooled keys and values to their tokens. With w a key's weight in its
// block, and dK, dV and db the gradients of the block's pooled key, value and bias:
//
//   dw = k . dK + v . dV - db ln w      dk += w dK + w (dw - the mean of dw by w) probe      dv += w dV
struct Unpooling {
  Pooling pooling;
  // By place. On the CPU they are float32, and are overwritten.
  Tensor d_keys;
  Tensor d_values;
  // Float32, and absent if there is no tail.
  Tensor d_pooled_keys;
  Tensor d_pooled_values;
  Tensor d_biases;
  // Results, by token. Keys past a length get zeros.
  Tensor dk;
  Tensor dv;
};

}  // namespace blocksieve
