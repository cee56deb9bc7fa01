// The chunks that a tile visits: its row of the mask, cut by its range. Every kernel, on the host and on the GPU,
// forward and backward, asks this file and no other.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/range.hpp"

namespace blocksieve {

// A tile of queries takes the mask and the cover of a KeyRange; a tile of keys, the transposed mask and a QueryRange's.
//
//   for (int chunk = walk.next(); chunk < walk.end(); chunk = walk.next()) ...
class Walk {
 public:
  BLOCKSIEVE_HOST_DEVICE Walk(const Cover& cover, const Mask& mask, int64_t batch, int64_t head, int first_row)
      : cover_(cover) {
    if (mask.bits != nullptr) {
      const int64_t plane = (mask.shape[0] == 1 ? 0 : batch) * mask.shape[1] + (mask.shape[1] == 1 ? 0 : head);
      row_ = mask.bits + (plane * mask.shape[2] + first_row / static_cast<int>(mask.block[0])) * mask_words(mask);
      block_chunks_ = static_cast<int>(mask.block[1]) / kChunk;
    }
    seek(0);
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int end() const { return cover_.reached.end; }

  // Of the mask; null if there is none.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE const uint32_t* row() const { return row_; }

  // Steps to the next visited chunk, and gives it; after the last, gives end().
  BLOCKSIEVE_HOST_DEVICE int next() {
    for (;; seek(cover_.gap.end)) {
      if (row_ != nullptr && chunk_ == block_end_) {
        while (bits_ == 0) {
          if (++word_ * kWordBits * block_chunks_ >= end()) return end();
          bits_ = row_[word_];
        }
        block_end_ = (word_ * kWordBits + lowest_bit(bits_) + 1) * block_chunks_;
        chunk_ = std::max(chunk_, block_end_ - block_chunks_);
        bits_ &= bits_ - 1;
      }
      if (!cover_.gap.has(chunk_)) return std::min(chunk_++, end());
    }
  }

  // Makes the walk go on from this chunk.
  BLOCKSIEVE_HOST_DEVICE void seek(int chunk) {
    chunk_ = block_end_ = std::max(chunk, cover_.reached.begin);
    if (row_ == nullptr) return;
    const int block = chunk_ / block_chunks_;
    word_ = block / kWordBits;
    bits_ = chunk_ < end() ? row_[word_] & ~0U << block % kWordBits : 0;
  }

  // How many chunks are visited. `parts` threads may share the counting, and add their results.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int count(int part = 0, int parts = 1) const {
    return count_in(cover_.reached, part, parts) - count_in(cover_.gap.within(cover_.reached), part, parts);
  }

  // The same where there is no mask, in far fewer registers.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int count_unmasked() const {
    return cover_.reached.size() - cover_.gap.within(cover_.reached).size();
  }

  // Whether any row may miss any column of the chunk. Only such chunks pay for masking by token.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool is_edge(int chunk) const {
    return !cover_.whole.has(chunk) || cover_.frayed.has(chunk);
  }

 private:
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int count_in(const Interval& chunks, int part, int parts) const {
    if (chunks.end <= chunks.begin) return 0;
    if (row_ == nullptr) return part == 0 ? chunks.end - chunks.begin : 0;
    const int word_chunks = kWordBits * block_chunks_;
    int found = part == 0 ? before_in_word(chunks.end) - before_in_word(chunks.begin) : 0;
    for (int word = chunks.begin / word_chunks + part, last = chunks.end / word_chunks; word < last; word += parts) {
      found += count_bits(row_[word]) * block_chunks_;
    }
    return found;
  }

  // How many chunks the mask keeps from the start of a chunk's word up to the chunk.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int before_in_word(int chunk) const {
    if (chunk % (kWordBits * block_chunks_) == 0) return 0;  // the word may lie past the row
    const int block = chunk / block_chunks_;
    const uint32_t bits = row_[block / kWordBits];
    const uint32_t own = 1U << block % kWordBits;
    return count_bits(bits & (own - 1)) * block_chunks_ + ((bits & own) != 0 ? chunk % block_chunks_ : 0);
  }

  Cover cover_;
  const uint32_t* row_ = nullptr;
  int block_chunks_ = 1;
  int chunk_ = 0;
  int block_end_ = 0;
  int word_ = 0;
  uint32_t bits_ = 0;  // the word's blocks that are still to come
};

}  // namespace blocksieve
