// What regrouped tokens add to the rules: chunks that are short, chunks of pooled keys, and an order of the queries.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/range.hpp"

namespace blocksieve {

// Bit n tells whether a row of a mask leaves out block kChunk * group + n, which is among the group's first `blocks`.
BLOCKSIEVE_HOST_DEVICE uint64_t skipped_blocks(const uint32_t* row, int group, int blocks) {
  const uint32_t* const words = row + group * (kChunk / kWordBits);
  const uint64_t kept = (blocks > 0 ? words[0] : 0) | uint64_t{blocks > kWordBits ? words[1] : 0} << kWordBits;
  return Interval{0, blocks}.bits_from(0) & ~kept;
}

// Gives the token of q and of out at each place of one head.
struct QueryOrder {
  const int32_t* tokens = nullptr;  // null: each is at its own place
  uint32_t last = 0;

  // A caller's order may be wrong, and any token will do then.
  BLOCKSIEVE_HOST_DEVICE int operator[](int place) const {
    return tokens == nullptr ? place : static_cast<int>(std::min(static_cast<uint32_t>(tokens[place]), last));
  }
};

struct ChunkRules {
  // Where one head's part of `lengths` and `biases` begins.
  struct Head {
    const int32_t* lengths;
    const float* biases;
    int whole_chunks;  // none of the first so many is short or pooled
  };

  // Int32 [batch, kv_heads, chunks], if any of this applies. Only so many keys of each are seen.
  Tensor lengths{};
  // The n-th key from this chunk on stands for chunk n, in the rows whose mask leaves that out.
  int first_pooled = kUnbounded;
  // Float32 [batch, kv_heads, pooled keys], contiguous: what is added to their scaled scores, in base 2.
  Tensor biases{};
  // Optional, [batch]: as in Head. It spares a walk the reading of each chunk's length.
  const int32_t* whole_chunks = nullptr;
  // A result, if there are pooled keys: float32 [batch, heads, queries], their share of each row's softmax.
  Tensor shares{};
  // Optional, with blocks of 128 queries: int32 [batch, heads, queries], with a last stride of 1. The mask, lse and
  // `shares` then count places, while q and out are by token.
  Tensor q_order{};

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool any() const { return is_given(lengths); }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool is_pooled(int chunk) const { return chunk >= first_pooled; }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE Head head(int64_t batch, int64_t kv_head) const {
    const auto surely_whole = [&] { return any() ? 0 : kUnbounded; };
    return {element_at<int32_t>(lengths, batch, kv_head), element_at<float>(biases, batch, kv_head),
            whole_chunks != nullptr ? whole_chunks[batch] : surely_whole()};
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE QueryOrder order_of(int64_t batch, int64_t head) const {
    if (!is_given(q_order)) return {};
    return {element_at<int32_t>(q_order, batch, head), static_cast<uint32_t>(q_order.shape[2] - 1)};
  }

  // Null unless the chunk is pooled.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE const float* biases_of(const Head& head, int chunk) const {
    return is_pooled(chunk) ? head.biases + (chunk - first_pooled) * kChunk : nullptr;
  }

  // Bit n tells whether the chunk's key n is there for a tile with this row of the mask.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE uint64_t present(const Head& head, const uint32_t* row, int chunk) const {
    if (chunk < head.whole_chunks) return ~uint64_t{0};
    const int length = length_of(head, chunk);
    return is_pooled(chunk) ? skipped_blocks(row, chunk - first_pooled, length) : Interval{0, length}.bits_from(0);
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int length_of(const Head& head, int chunk) const {
    return head.lengths[chunk * lengths.strides[2]];
  }
};

// The same rule for a problem that has the pooled keys alone: key n is seen by the rows that leave out block n.
struct PooledKeys {
  struct Row {
    const uint32_t* kept;
    const float* biases;
    int blocks;

    // What is added to the key's scaled score, in base 2.
    [[nodiscard]] BLOCKSIEVE_HOST_DEVICE float term(int key) const {
      const auto block = static_cast<uint32_t>(std::min(key, blocks - 1));
      const float bias = biases[block];
      return key >= blocks || (kept[block / kWordBits] >> block % kWordBits & 1) != 0 ? -INFINITY : bias;
    }
  };

  const uint32_t* kept = nullptr;  // the bits of a mask with all of the problem's heads. Null: keys are not pooled.
  const float* biases = nullptr;   // as in ChunkRules, and -inf for a block past a length
  int heads = 0;
  int group = 0;  // query heads to a key head
  int rows = 0;   // of the mask, for each head
  int words = 0;  // of each row
  int blocks = 0;
  int per_head = 0;  // of the biases

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool any() const { return kept != nullptr; }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE Row row(int batch, int head, int query) const {
    const auto plane = static_cast<uint32_t>(batch * heads + head);
    return {kept + (int64_t{plane} * rows + query / (2 * kChunk)) * words,
            biases + int64_t{plane / static_cast<uint32_t>(group)} * per_head, blocks};
  }
};

}  // namespace blocksieve
