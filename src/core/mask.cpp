#include "core/mask.hpp"

#include "core/error.hpp"

namespace blocksieve {

void check_block(const char* name, const int64_t (&block)[2]) {
  for (const int64_t side : block) {
    if (side < kChunk || side > kMaxTokens || side % kChunk != 0) {
      bad_value(name, " is ", shape_text(block), ", expected multiples of ", kChunk, " up to ", kMaxTokens);
    }
  }
}

void check_mask(const Mask& mask) {
  check_block("block", mask.block);
  if (std::ranges::min(mask.shape) < 0) {
    bad_value("mask has shape ", shape_text(mask.shape), ", expected no negative size");
  }
  for (int side = 0; side < 2; ++side) {
    if (mask.shape[2 + side] > ceil_div<int64_t>(kMaxTokens, mask.block[side])) {
      bad_value("mask has ", mask.shape[2 + side], " blocks of ", mask.block[side], " tokens, expected at most ",
                kMaxTokens, " tokens");
    }
  }
  if (mask.bits == nullptr && mask_rows(mask) * mask_words(mask) > 0) {
    bad_value("mask has shape ", shape_text(mask.shape), " but null bits");
  }
}

void check_dense_blocks(const Tensor& blocks, const Mask& mask) {
  check_mask(mask);
  check_dtype("blocks", blocks, {BLOCKSIEVE_BOOL});
  check_device("blocks", blocks.device, "mask", mask.device);
  check_shape("blocks", blocks, {mask.shape[0], mask.shape[1], mask.shape[2], mask.shape[3]}, "the mask's shape");
}

void check_index_lists(const Tensor& indices, const Tensor& counts, const Mask& mask) {
  check_mask(mask);
  check_dtype("indices", indices, {BLOCKSIEVE_INT32, BLOCKSIEVE_INT64});
  check_dtype("counts", counts, {BLOCKSIEVE_INT32, BLOCKSIEVE_INT64});
  check_device("indices", indices.device, "mask", mask.device);
  check_device("counts", counts.device, "indices", indices.device);
  check_shape("indices", indices, {mask.shape[0], mask.shape[1], mask.shape[2], indices.shape[3]},
              "a list for each row of the mask");
  check_shape("counts", counts, {mask.shape[0], mask.shape[1], mask.shape[2]}, "one for each row of indices");
}

void check_index_values(const Tensor& indices, const Tensor& counts, const Mask& mask) {
  for (int64_t flat = 0; flat < mask_rows(mask); ++flat) {
    const auto [batch, head, row] = RowIndex::of(flat, mask);
    const int64_t count = integer_at(counts, batch, head, row);
    if (count < 0 || count > indices.shape[3]) {
      bad_value("counts[", batch, ", ", head, ", ", row, "] is ", count, ", expected 0 to ", indices.shape[3]);
    }
    for (int64_t entry = 0; entry < count; ++entry) {
      const int64_t block = integer_at(indices, batch, head, row, entry);
      if (block < 0 || block >= mask.shape[3]) {
        bad_value("indices[", batch, ", ", head, ", ", row, ", ", entry, "] is ", block, ", expected 0 to ",
                  mask.shape[3] - 1);
      }
    }
  }
}

}  // namespace blocksieve
