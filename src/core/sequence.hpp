// The rules of which keys a query sees, and where a sequence lies in its tensors.
#pragma once

#include <algorithm>
#include <cstdint>
#include <numeric>

#include "core/mask.hpp"

namespace blocksieve {

// Farther than any two tokens of a sequence lie apart, and small enough that a few such terms add up in an int.
inline constexpr int kUnbounded = 4 * kMaxTokens;

inline constexpr int kNoToken = -1;

enum class Side : uint8_t { kQueries, kKeys };

// A run along the token axis of a tensor.
struct Span {
  int start;
  int count;
};

// Sequences that lie end to end, if `starts` is given.
struct Packing {
  Tensor starts{};
  int tokens = 0;

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int start(int64_t sequence) const {
    return static_cast<int>(std::clamp<int64_t>(integer_at(starts, sequence), 0, tokens));
  }

  // Lies within the tensor, whatever `starts` holds.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE Span span(int64_t sequence, int longest) const {
    if (!is_given(starts)) return {0, longest};
    const int first = start(sequence);
    return {first, std::min(std::max(start(sequence + 1) - first, 0), longest)};
  }
};

struct Visibility {
  int q_tokens = 0;  // of the longest sequence
  int kv_tokens = 0;
  bool causal = false;
  int left = kUnbounded;  // the window, with causality in it
  int right = kUnbounded;
  Tensor key_lengths{};
  bool aligns_to_lengths = false;
  Mask mask{};  // null bits: every block is on
  blocksieve_streaming streaming{};
  Packing q_packing{};
  Packing kv_packing{};

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool is_packed() const { return is_given(q_packing.starts); }

  // But for masks and lengths.
  [[nodiscard]] bool sees_whole_rows() const {
    return left == kUnbounded && right == kUnbounded && streaming.enabled == 0;
  }

  // A tile of this side must not reach across a multiple of this, where a block ends. 0: there are no blocks.
  [[nodiscard]] int block_tokens(Side side) const {
    return static_cast<int>(std::gcd(mask.block[static_cast<int>(side)], streaming.block[static_cast<int>(side)]));
  }
};

// Rules and walks count tokens from the start of their sequence; tensors are indexed by `slab` and a span's start.
struct Sequence {
  int64_t slab;  // its index on the tensors' batch axis
  Span queries;
  Span keys;
  int length;        // keys from here on may hold anything, NaN included, and must influence nothing
  int aligned_keys;  // the last query stands at the last of these
  int right;

  BLOCKSIEVE_HOST_DEVICE Sequence(const Visibility& rules, int64_t batch)
      : slab(rules.is_packed() ? 0 : batch),
        queries(rules.q_packing.span(batch, rules.q_tokens)),
        keys(rules.kv_packing.span(batch, rules.kv_tokens)),
        length(is_given(rules.key_lengths)
                   ? static_cast<int>(std::clamp<int64_t>(integer_at(rules.key_lengths, batch), 0, keys.count))
                   : keys.count),
        aligned_keys(rules.aligns_to_lengths ? length : keys.count),
        right(rules.right) {}

  // Query i stands at key i + shift.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int shift() const { return aligned_keys - queries.count; }

  // A query sees no key from this one on.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int key_end(int query) const {
    return std::min(std::max(query + shift() + right + 1, 0), length);
  }

  // How many of the `count` keys from `first_key` on may be read.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int readable(int first_key, int count) const {
    return std::max(std::min(count, length - first_key), 0);
  }
};

}  // namespace blocksieve
