// Converts between a mask's bits and its other forms.
#include "cuda/common/launch.cuh"
#include "cuda/common/quantize.hpp"
#include "cuda/select/operations.hpp"
#include "cuda/select/order.hpp"
#include "cuda/select/regroup.hpp"
#include "cuda/select/select.hpp"

namespace blocksieve::gpu {
namespace {

static_assert(kWordBits == kWarp, "a warp stands for a word of the mask, and a lane for a bit");

BLOCKSIEVE_HOST_DEVICE int64_t all_words(const Mask& mask) { return mask_rows(mask) * mask_words(mask); }

// This lane's block of the word; null past the row's end.
BLOCKSIEVE_DEVICE uint8_t* dense_block(const Tensor& blocks, const Mask& mask, int64_t word) {
  const auto [batch, head, row] = RowIndex::of(word / mask_words(mask), mask);
  const int64_t block = word % mask_words(mask) * kWordBits + lane_index();
  return block < mask.shape[3] ? element_at<uint8_t>(blocks, batch, head, row, block) : nullptr;
}

__global__ void pack_blocks(const Tensor blocks, const Mask mask) {
  for_each_warp(all_words(mask), [&](int64_t word) {
    const uint8_t* block = dense_block(blocks, mask, word);
    const uint32_t bits = lanes_where(block != nullptr && *block != 0);
    if (lane_index() == 0) mask.bits[word] = bits;
  });
}

__global__ void unpack_blocks(const Mask mask, const Tensor blocks) {
  for_each_warp(all_words(mask), [&](int64_t word) {
    if (uint8_t* block = dense_block(blocks, mask, word)) *block = mask.bits[word] >> lane_index() & 1;
  });
}

__global__ void set_listed_blocks(const Tensor indices, const Tensor counts, const Mask mask) {
  for_each_warp(mask_rows(mask), [&](int64_t flat) {
    uint32_t* row = mask.bits + flat * mask_words(mask);
    for (int word = lane_index(); word < mask_words(mask); word += kWarp) row[word] = 0;
    __syncwarp();
    for_listed_blocks(indices, counts, mask.shape[3], RowIndex::of(flat, mask), lane_index(), kWarp,
                      [row](int block) { atomicOr(row + block / kWordBits, 1U << block % kWordBits); });
  });
}

__global__ void write_tail(const __grid_constant__ Tail tail) {
  for_each_thread(tail.items(), [&](int64_t item) { tail.write(item); });
}

void list_tail(const Tail& tail, const Context& context) {
  const DeviceScope scope(tail.walked.device);
  launch(write_tail, Grid::covering(tail.items()), context, tail);
}

void from_dense(const Tensor& blocks, const Mask& mask, const Context& context) {
  const DeviceScope scope(mask.device);
  launch(pack_blocks, Grid::covering(all_words(mask) * kWarp), context, blocks, mask);
}

void to_dense(const Mask& mask, const Tensor& blocks, const Context& context) {
  const DeviceScope scope(mask.device);
  launch(unpack_blocks, Grid::covering(all_words(mask) * kWarp), context, mask, blocks);
}

void from_indices(const Tensor& indices, const Tensor& counts, const Mask& mask, const Context& context) {
  const DeviceScope scope(mask.device);
  launch(set_listed_blocks, Grid::covering(mask_rows(mask) * kWarp), context, indices, counts, mask);
}

}  // namespace

const MaskOperations& mask_operations() {
  static const MaskOperations operations{select_workspace_bytes, select, from_dense, to_dense, from_indices, list_tail};
  return operations;
}

const TokenOperations& token_operations() {
  static const TokenOperations operations{order_workspace_bytes, order, gather, pool, scatter, measure_channels};
  return operations;
}

}  // namespace blocksieve::gpu
