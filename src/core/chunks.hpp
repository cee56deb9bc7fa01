// What regrouped keys add to the rules, for the forward pass alone: chunks that are short, and chunks of pooled keys.
#pragma once

#include <cstdint>

#include "core/range.hpp"

namespace blocksieve {

// Bit n tells whether a row of a mask leaves out block kChunk * group + n, which is among the group's first `blocks`.
BLOCKSIEVE_HOST_DEVICE uint64_t skipped_blocks(const uint32_t* row, int group, int blocks) {
  const uint32_t* const words = row + group * (kChunk / kWordBits);
  const uint64_t kept = (blocks > 0 ? words[0] : 0) | uint64_t{blocks > kWordBits ? words[1] : 0} << kWordBits;
  return Interval{0, blocks}.bits_from(0) & ~kept;
}

struct ChunkRules {
  // Int32 [batch, kv_heads, chunks], if any of this applies. Only so many keys of each are seen.
  Tensor lengths{};
  // The n-th key from this chunk on stands for chunk n, in the rows whose mask leaves that out.
  int first_pooled = kUnbounded;
  // Float32 [batch, kv_heads, pooled keys], contiguous: what is added to their scaled scores, in base 2.
  Tensor biases{};

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool any() const { return is_given(lengths); }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool is_pooled(int chunk) const { return chunk >= first_pooled; }

  // Null unless the chunk is pooled.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE const float* biases_of(int64_t batch, int64_t kv_head, int chunk) const {
    return is_pooled(chunk) ? element_at<float>(biases, batch, kv_head) + (chunk - first_pooled) * kChunk : nullptr;
  }

  // Bit n tells whether the chunk's key n is there for a tile with this row of the mask.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE uint64_t present(int64_t batch, int64_t kv_head, const uint32_t* row,
                                                        int chunk) const {
    if (!any()) return ~uint64_t{0};
    const int length = *element_at<int32_t>(lengths, batch, kv_head, chunk);
    return is_pooled(chunk) ? skipped_blocks(row, chunk - first_pooled, length) : Interval{0, length}.bits_from(0);
  }
};

}  // namespace blocksieve
