// Which of a video's tokens may be moved and skipped.
//
// Tokens outside the grid keep their places. Within it, the exact tokens go to the front before any ordering, so that
// the others, the free ones, lie in one run of places.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/range.hpp"

namespace blocksieve {

// In a block of a video. Its keys are one chunk.
inline constexpr int kVideoQueries = 128;
// They travel among a kernel's arguments.
inline constexpr int kMostExactRanges = 128;

// Intervals count keys. The queries are the last keys.
struct Layout {
  int q_tokens;
  int kv_tokens;
  Tensor key_lengths;
  Interval grid;
  int exact_ranges;
  Interval exact[kMostExactRanges];  // rising, and apart

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int tokens(Side side) const {
    return side == Side::kQueries ? q_tokens : kv_tokens;
  }
  // Token i of this side stands at key i + shift.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int shift(Side side) const { return kv_tokens - tokens(side); }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int length(int64_t batch) const {
    if (!is_given(key_lengths)) return kv_tokens;
    return static_cast<int>(std::clamp<int64_t>(integer_at(key_lengths, batch), 0, kv_tokens));
  }
};

// One side of one sequence. Its intervals count that side's tokens, and are not reversed if they are empty.
class Places {
 public:
  BLOCKSIEVE_HOST_DEVICE Places(const Layout& layout, int64_t batch, Side side)
      : layout_(layout), shift_(layout.shift(side)) {
    const int length = layout.length(batch);
    // Keys past the length must stay behind it. Fewer queries than keys are new tokens, and never padding.
    grid_ = part_of(layout.grid, {0, side == Side::kKeys ? length : layout.q_tokens});
    const Interval present = shift_ == 0 ? part_of(layout.grid, {0, length}) : grid_;
    int free_and_present = present.size();
    free_ = grid_;
    for (int index = 0; index < layout.exact_ranges; ++index) {
      free_.begin += part_of(layout.exact[index], grid_).size();
      free_and_present -= part_of(layout.exact[index], present).size();
    }
    moving_ = {free_.begin, free_.begin + free_and_present};
    present_ = present;
  }

  // The tokens of the grid that are no padding.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE const Interval& present() const { return present_; }
  // The places of the free tokens, and of those among them that are no padding, which are put in order.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE const Interval& free() const { return free_; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE const Interval& moving() const { return moving_; }

  // Before the ordering.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int token_at(int place) const {
    if (!grid_.has(place)) return place;
    int exact_ahead = place - grid_.begin;
    int free_token = grid_.begin + place - free_.begin;
    for (int index = 0; index < layout_.exact_ranges; ++index) {
      const Interval exact = part_of(layout_.exact[index], grid_);
      if (exact_ahead < exact.size()) return exact.begin + exact_ahead;
      exact_ahead -= exact.size();
      if (free_token >= exact.begin) free_token += exact.size();
    }
    return free_token;
  }

 private:
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE Interval part_of(const Interval& keys, const Interval& bounds) const {
    const Interval part = Interval{keys.begin - shift_, keys.end - shift_}.within(bounds);
    return {part.begin, part.begin + part.size()};
  }

  const Layout& layout_;
  int shift_;
  Interval grid_{};
  Interval present_{};
  Interval free_{};
  Interval moving_{};
};

// What the stages of a video share.
struct VideoHeads {
  Tensor q;
  Tensor k;
  int64_t batch;
  int64_t heads;
  int64_t kv_heads;
  int dim;
  float scale;
  Layout layout;

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int64_t kv_head(int64_t head) const { return head / (heads / kv_heads); }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int key_blocks() const { return ceil_div(layout.kv_tokens, int{kChunk}); }

  // The blocks of keys that may be skipped: the whole ones that hold only free keys.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE Interval rivals(int64_t sequence) const {
    const Interval blocks = Places(layout, sequence, Side::kKeys).free().inner_chunks();
    return blocks.size() > 0 ? blocks : Interval{0, 0};
  }
};

}  // namespace blocksieve
