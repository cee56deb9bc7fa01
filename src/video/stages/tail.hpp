// Turns a choice of blocks into a problem with a tail: one whose keys go on with the pooled key of each block.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/chunks.hpp"

namespace blocksieve {

// Each item is a word of `walked` or an entry of `chunks.lengths`, and depends on no other.
struct Tail {
  Visibility rules;  // of the caller's keys, with the chosen mask, which may have further heads
  Mask walked;       // that mask, with a column more for each chunk of pooled keys
  ChunkRules chunks;
  int32_t* whole_chunks;  // those of `chunks`

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int64_t words() const { return mask_rows(walked) * mask_words(walked); }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int64_t items() const { return words() + walked.shape[0] * walked.shape[3]; }

  BLOCKSIEVE_HOST_DEVICE void write(int64_t item) const {
    if (item < words()) {
      // The words with pooled chunks take far longer, so they come apart from the others, in warps of their own.
      const int plain = chunks.first_pooled / kWordBits;
      const int64_t pooled_item = item - mask_rows(walked) * plain;
      const int64_t place = pooled_item < 0 ? item : pooled_item;
      const int of_row = pooled_item < 0 ? plain : mask_words(walked) - plain;
      const int index = static_cast<int>(place % of_row) + (pooled_item < 0 ? 0 : plain);
      walked.bits[place / of_row * mask_words(walked) + index] = word(place / of_row, index);
      return;
    }
    const int64_t batch = (item - words()) / walked.shape[3];
    const auto chunk = static_cast<int>((item - words()) % walked.shape[3]);
    const int length = Sequence(rules, batch).length;
    if (chunk == 0) whole_chunks[batch] = length / kChunk;
    *element_at<int32_t>(chunks.lengths, batch, 0, chunk) =
        std::min(std::max(keys_from(length, chunk), 0), int{kChunk});
  }

 private:
  // A block that is short is always kept, and needs no pooled key.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int keys_from(int length, int chunk) const {
    return chunks.is_pooled(chunk) ? length / kChunk - (chunk - chunks.first_pooled) * kChunk : length - chunk * kChunk;
  }

  // A row visits the pooled chunks that stand for any block that it leaves out.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE uint32_t word(int64_t row, int index) const {
    const int64_t batch = RowIndex::of(row, walked).batch;
    const int64_t further_rows = batch * (rules.mask.shape[1] - walked.shape[1]) * walked.shape[2];
    const uint32_t* const chosen = rules.mask.bits + (further_rows + row) * mask_words(rules.mask);
    const Interval pooled = Interval{chunks.first_pooled, static_cast<int>(walked.shape[3])}.within(
        {index * kWordBits, (index + 1) * kWordBits});
    const int length = Sequence(rules, batch).length;
    uint32_t bits = index < mask_words(rules.mask) ? chosen[index] : 0;
    for (int chunk = pooled.begin; chunk < pooled.end; ++chunk) {
      if (skipped_blocks(chosen, chunk - chunks.first_pooled, keys_from(length, chunk)) != 0)
        bits |= 1U << chunk % kWordBits;
    }
    return bits;
  }
};

}  // namespace blocksieve
