// Cuts the tokens of one side into tiles, and numbers them head by head.
#pragma once

#include "core/problem.hpp"

namespace blocksieve::gpu {

// Only the GPU knows how long packed sequences are. Each gets the numbers from its start / rows + its own index on,
// which leaves room for it and a few numbers without tokens.
class Tiling {
 public:
  struct Tile {
    int batch;
    int head;
    int first;  // within its sequence
    int rows;   // 0: the number is unused
  };

  Tiling(const Pairs& pairs, Side side, int rows, int64_t heads)
      : packing_(side == Side::kQueries ? pairs.visibility.q_packing : pairs.visibility.kv_packing),
        longest_(side == Side::kQueries ? pairs.visibility.q_tokens : pairs.visibility.kv_tokens),
        sequences_(static_cast<int>(pairs.batch)),
        heads_(static_cast<int>(heads)),
        rows_(rows),
        per_head_(is_packed() ? packing_.tokens / rows + sequences_ : ceil_div(longest_, rows)) {}

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int rows() const { return rows_; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int per_head() const { return per_head_; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int count() const {
    return (is_packed() ? std::min(sequences_, 1) : sequences_) * heads_ * per_head_;
  }

  // The number of a sequence's first tile in a head. `start` is that of its span.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int first_tile(int batch, int head, int start) const {
    return is_packed() ? head * per_head_ + start / rows_ + batch : (batch * heads_ + head) * per_head_;
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE Tile tile(int number) const {
    const int plane = number / per_head_;
    const int place = number % per_head_;
    if (!is_packed()) return {plane / heads_, plane % heads_, place * rows_, std::min(rows_, longest_ - place * rows_)};
    const int batch = sequence_at(place);
    const Span span = packing_.span(batch, longest_);
    const int in_sequence = place - span.start / rows_ - batch;
    if (in_sequence < 0 || in_sequence >= ceil_div(span.count, rows_)) return {batch, plane, 0, 0};
    return {batch, plane, in_sequence * rows_, std::min(rows_, span.count - in_sequence * rows_)};
  }

 private:
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool is_packed() const { return is_given(packing_.starts); }

  // The last one whose numbers start at or before a place. Each probe waits for memory, so the search gallops from
  // where sequences of one length would have it.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int sequence_at(int place) const {
    int batch = 0;
    int past = sequences_;
    int probe = static_cast<int>(static_cast<float>(place) / static_cast<float>(per_head_) * static_cast<float>(past));
    for (int step = 1; past - batch > 1; step = std::min(step, past / 2) * 2 + 1) {
      probe = std::min(std::max(probe, batch + 1), past - 1);
      const bool is_earlier = packing_.start(probe) / rows_ + probe <= place;
      (is_earlier ? batch : past) = probe;
      const int stride = std::min(step, (past - batch) / 2);
      probe += is_earlier ? stride : -stride;
    }
    return batch;
  }

  Packing packing_;
  int longest_;
  int sequences_;
  int heads_;
  int rows_;
  int per_head_;
};

}  // namespace blocksieve::gpu
