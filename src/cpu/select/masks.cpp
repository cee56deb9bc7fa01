#include "cpu/select/masks.hpp"

#include <algorithm>

#include "cpu/runtime/thread_pool.hpp"
#include "cpu/select/mask_row.hpp"

namespace blocksieve::cpu {
namespace {

// A single row is too little work to hand to a thread.
constexpr int64_t kRowsPerTask = 64;
// What a block costs, in multiply-adds.
constexpr double kBlockCost = 16;

template <typename Visit>
void for_each_row(const Mask& mask, const Context& context, const Visit& visit) {
  const int64_t rows = mask_rows(mask);
  const int threads = threads_for(context, kBlockCost * static_cast<double>(rows * mask.shape[3]));
  parallel_for(ceil_div(rows, kRowsPerTask), threads, [&](int64_t task) {
    const int64_t end = std::min((task + 1) * kRowsPerTask, rows);
    for (int64_t flat = task * kRowsPerTask; flat < end; ++flat) visit(flat, RowIndex::of(flat, mask));
  });
}

}  // namespace

void from_dense(const Tensor& blocks, const Mask& mask, const Context& context) {
  for_each_row(mask, context, [&](int64_t flat, const RowIndex& at) {
    MaskRow row(mask, flat);
    const auto* flags = element_at<const uint8_t>(blocks, at.batch, at.head, at.row);
    for (int block = 0; block < mask.shape[3]; ++block) row.keep(block, flags[block * blocks.strides[3]] != 0);
  });
}

void to_dense(const Mask& mask, const Tensor& blocks, const Context& context) {
  for_each_row(mask, context, [&](int64_t flat, const RowIndex& at) {
    const uint32_t* words = mask.bits + flat * mask_words(mask);
    auto* flags = element_at<uint8_t>(blocks, at.batch, at.head, at.row);
    for (int block = 0; block < mask.shape[3]; ++block) {
      flags[block * blocks.strides[3]] = (words[block / kWordBits] >> block % kWordBits) & 1U;
    }
  });
}

void from_indices(const Tensor& indices, const Tensor& counts, const Mask& mask, const Context& context) {
  for_each_row(mask, context, [&](int64_t flat, const RowIndex& at) {
    MaskRow row(mask, flat);
    for_listed_blocks(indices, counts, mask.shape[3], at, 0, 1, [&](int block) { row.keep(block); });
  });
}

void count_pairs(const Counting& counting, const Context& context) {
  const int64_t words = mask_rows(counting.rules.mask) * mask_words(counting.rules.mask);
  parallel_for(counting.planes(), threads_for(context, kBlockCost * static_cast<double>(words)),
               [&](int64_t plane) { counting.write(plane, counting.count(plane)); });
}

}  // namespace blocksieve::cpu
