// The CPU's mask operations: to and from other forms of a mask.
#include <algorithm>

#include "cpu/cpu.hpp"
#include "cpu/runtime/thread_pool.hpp"
#include "cpu/select/mask_row.hpp"
#include "cpu/select/select.hpp"
#include "cpu/video/vote.hpp"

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

void list_tail(const Tail& tail, const Context& /*context*/) {
  for (int64_t item = 0; item < tail.items(); ++item) tail.write(item);
}

}  // namespace

const MaskOperations kMaskOperations{.select_workspace_bytes = select_workspace_bytes,
                                     .select = select,
                                     .from_dense = from_dense,
                                     .to_dense = to_dense,
                                     .from_indices = from_indices,
                                     .list_tail = list_tail,
                                     .vote_workspace_bytes = vote_workspace_bytes,
                                     .vote = vote};

}  // namespace blocksieve::cpu
