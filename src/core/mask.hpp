// A mask: one bit per block.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/tensor.hpp"

namespace blocksieve {

using Mask = blocksieve_mask;

inline constexpr int kMaxTokens = 1 << 24;
// Both sides of a block are multiples of this, and the walk hands out keys in chunks of this many.
inline constexpr int kChunk = 64;
inline constexpr int kWordBits = 32;

// An empty one has no bits, but has a block.
inline bool is_given(const Mask& mask) { return mask.bits != nullptr || mask.block[0] != 0 || mask.block[1] != 0; }

BLOCKSIEVE_HOST_DEVICE int mask_words(const Mask& mask) { return ceil_div(static_cast<int>(mask.shape[3]), kWordBits); }
BLOCKSIEVE_HOST_DEVICE int64_t mask_rows(const Mask& mask) { return mask.shape[0] * mask.shape[1] * mask.shape[2]; }

// The shape of the mask whose rows are this one's columns. It has no bits yet.
inline Mask transposed_shape(const Mask& mask) {
  return {.bits = nullptr,
          .device = mask.device,
          .reserved = 0,
          .shape = {mask.shape[0], mask.shape[1], mask.shape[3], mask.shape[2]},
          .block = {mask.block[1], mask.block[0]}};
}

// A row of a mask or a tile of queries, by its place in [batch, heads, rows_per_head].
struct RowIndex {
  int64_t batch;
  int64_t head;
  int row;

  BLOCKSIEVE_HOST_DEVICE static RowIndex of(int64_t flat, int64_t heads, int64_t rows_per_head) {
    const int64_t plane = flat / rows_per_head;
    return {plane / heads, plane % heads, static_cast<int>(flat % rows_per_head)};
  }
  BLOCKSIEVE_HOST_DEVICE static RowIndex of(int64_t flat, const Mask& mask) {
    return of(flat, mask.shape[1], mask.shape[2]);
  }
};

// Calls `keep` with each key block that a row of index lists names. A count is clamped and a bad index ignored,
// because a GPU's values cannot be checked without a wait. `parts` threads may share a row.
template <typename Keep>
BLOCKSIEVE_HOST_DEVICE void for_listed_blocks(const Tensor& indices, const Tensor& counts, int64_t kv_blocks,
                                              const RowIndex& at, int part, int parts, const Keep& keep) {
  const int64_t count = std::min(integer_at(counts, at.batch, at.head, at.row), indices.shape[3]);
  for (int64_t entry = part; entry < count; entry += parts) {
    const int64_t block = integer_at(indices, at.batch, at.head, at.row, entry);
    if (block >= 0 && block < kv_blocks) keep(static_cast<int>(block));
  }
}

void check_block(const char* name, const int64_t (&block)[2]);
void check_mask(const Mask& mask);
void check_dense_blocks(const Tensor& blocks, const Mask& mask);
void check_index_lists(const Tensor& indices, const Tensor& counts, const Mask& mask);
// Reads the tensors, which must be on the host.
void check_index_values(const Tensor& indices, const Tensor& counts, const Mask& mask);

}  // namespace blocksieve
