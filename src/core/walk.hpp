// Which keys a query sees. Every kernel, on the host and on the GPU, asks this file and no other.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/mask.hpp"

namespace blocksieve {

struct Visibility {
  int q_tokens = 0;
  int kv_tokens = 0;
  bool causal = false;
  Tensor key_lengths{};
  Mask mask{};  // null bits: every block is on
};

// The rules that need no mask, for one sequence.
class KeyRange {
 public:
  BLOCKSIEVE_HOST_DEVICE KeyRange(const Visibility& rules, int64_t batch)
      : length_(is_given(rules.key_lengths)
                    ? static_cast<int>(std::clamp<int64_t>(integer_at(rules.key_lengths, batch), 0, rules.kv_tokens))
                    : rules.kv_tokens),
        lead_(rules.causal ? rules.kv_tokens - rules.q_tokens + 1 : rules.kv_tokens) {}

  // Keys from here on may hold anything, NaN included, and must not be read.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int length() const { return length_; }
  // A query sees the keys before this one.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int end(int query) const {
    return std::min(std::max(query + lead_, 0), length_);
  }
  // How many of the `keys` from `first_key` on may be read.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int readable(int first_key, int keys) const {
    return std::max(std::min(keys, length_ - first_key), 0);
  }

 private:
  int length_;
  int lead_;
};

// The chunks of kChunk keys that a run of queries visits. The queries lie within one block of the mask.
//
//   for (int chunk = walk.next(); chunk < walk.end(); chunk = walk.next()) ...
class Walk {
 public:
  BLOCKSIEVE_HOST_DEVICE Walk(const Visibility& rules, int64_t batch, int64_t head, int first_query, int queries)
      : range_(rules, batch),
        common_end_(range_.end(first_query)),
        end_(ceil_div(range_.end(first_query + queries - 1), int{kChunk})) {
    const Mask& mask = rules.mask;
    if (mask.bits == nullptr) return;
    const int64_t plane = (mask.shape[0] == 1 ? 0 : batch) * mask.shape[1] + (mask.shape[1] == 1 ? 0 : head);
    row_ = mask.bits + (plane * mask.shape[2] + first_query / static_cast<int>(mask.block[0])) * mask_words(mask);
    block_chunks_ = static_cast<int>(mask.block[1]) / kChunk;
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE const KeyRange& range() const { return range_; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int end() const { return end_; }

  // Steps to the next visited chunk, and gives it; after the last, gives end().
  BLOCKSIEVE_HOST_DEVICE int next() {
    if (row_ != nullptr && chunk_ == block_end_) {
      while (bits_ == 0) {
        if (++word_ * kWordBits * block_chunks_ >= end_) return end_;
        bits_ = row_[word_];
      }
      chunk_ = (word_ * kWordBits + lowest_bit(bits_)) * block_chunks_;
      block_end_ = chunk_ + block_chunks_;
      bits_ &= bits_ - 1;
    }
    return std::min(chunk_++, int{end_});
  }

  // Makes the walk go on from about this chunk.
  BLOCKSIEVE_HOST_DEVICE void restart_near(int chunk) {
    chunk_ = block_end_ = chunk;
    word_ = chunk / (kWordBits * block_chunks_) - 1;
    bits_ = 0;
  }

  // How many chunks are visited. `parts` threads may share the counting, and add their results.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int count(int part = 0, int parts = 1) const {
    if (row_ == nullptr) return part == 0 ? end_ : 0;
    const int whole_blocks = end_ / block_chunks_;
    const int last_word = whole_blocks / kWordBits;
    int chunks = 0;
    for (int word = part; word < last_word; word += parts) chunks += count_bits(row_[word]) * block_chunks_;
    if (part == 0 && last_word * kWordBits * block_chunks_ < end_) {
      const uint32_t bits = row_[last_word];
      const uint32_t cut_block = 1U << (whole_blocks % kWordBits);
      chunks += count_bits(bits & (cut_block - 1)) * block_chunks_;
      if ((bits & cut_block) != 0) chunks += end_ % block_chunks_;
    }
    return chunks;
  }

  // Whether any of the queries misses any key of the chunk. Only such chunks pay for masking by token.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool is_edge(int chunk) const { return (chunk + 1) * kChunk > common_end_; }

 private:
  KeyRange range_;
  int common_end_;
  int end_;
  const uint32_t* row_ = nullptr;
  int block_chunks_ = 1;
  int chunk_ = 0;
  int block_end_ = 0;
  int word_ = -1;
  uint32_t bits_ = 0;  // the word's blocks that are still to come
};

}  // namespace blocksieve
