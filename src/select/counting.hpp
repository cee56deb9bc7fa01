// Counts the pairs of a query and a key that a mask keeps, the same on every device.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/range.hpp"

namespace blocksieve {

struct PairCounts {
  int64_t kept = 0;
  int64_t visible = 0;
};

struct Counting {
  Visibility rules;  // with the mask
  Tensor pairs;      // as in blocksieve_count_args

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int64_t planes() const { return rules.mask.shape[0] * rules.mask.shape[1]; }

  // Of one head. `parts` threads may share its rows, and add their results.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE PairCounts count(int64_t plane, int part = 0, int parts = 1) const {
    const Mask& mask = rules.mask;
    const Sequence sequence(rules, plane / mask.shape[1]);
    const auto block_queries = static_cast<int>(mask.block[0]);
    const auto block_keys = static_cast<int>(mask.block[1]);
    PairCounts counts;
    for (int row = part; row < mask.shape[2]; row += parts) {
      const int64_t queries = std::min(block_queries, rules.q_tokens - row * block_queries);
      const int keys = sequence.key_end(row * block_queries + static_cast<int>(queries) - 1);
      const uint32_t* const words = mask.bits + (plane * mask.shape[2] + row) * mask_words(mask);
      const int whole_blocks = keys / block_keys;
      int kept = 0;
      for (int word = 0; word * kWordBits < whole_blocks; ++word) {
        const auto whole = static_cast<uint32_t>(Interval{0, whole_blocks}.bits_from(word * kWordBits));
        kept += count_bits(words[word] & whole) * block_keys;
      }
      if (const int rest = keys % block_keys; rest > 0) {
        kept += static_cast<int>(words[whole_blocks / kWordBits] >> whole_blocks % kWordBits & 1) * rest;
      }
      counts.kept += queries * kept;
      counts.visible += queries * keys;
    }
    return counts;
  }

  BLOCKSIEVE_HOST_DEVICE void write(int64_t plane, const PairCounts& counts) const {
    const int64_t heads = rules.mask.shape[1];
    *element_at<int64_t>(pairs, plane / heads, plane % heads, 0) = counts.kept;
    *element_at<int64_t>(pairs, plane / heads, plane % heads, 1) = counts.visible;
  }
};

// Throws an Error that names the argument.
Counting make_counting(const blocksieve_count_args& args);

}  // namespace blocksieve
