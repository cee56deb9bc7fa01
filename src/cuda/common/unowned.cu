#include "cuda/common/launch.cuh"
#include "cuda/common/unowned.hpp"

namespace blocksieve::gpu {
namespace {

// Only the GPU knows how much there is to do, and mostly it is nothing.
constexpr int kClearingThreads = 1 << 15;

template <typename Element>
__device__ void fill_outside(const Tensor& tensor, const Span& owned, int64_t dim, Element value) {
  const int64_t others = tensor.shape[2] - owned.count;
  for_each_thread(tensor.shape[0] * tensor.shape[1] * others * dim, [&](int64_t flat) {
    const auto [batch, head, other] = RowIndex::of(flat / dim, tensor.shape[1], others);
    *element_at<Element>(tensor, batch, head, other < owned.start ? other : other + owned.count, flat % dim) = value;
  });
}

__device__ void clear_outside(const Tensor& tensor, const Span& owned) {
  if (tensor.dtype == BLOCKSIEVE_FLOAT32) {
    fill_outside(tensor, owned, 1, -INFINITY);
  } else if (is_given(tensor)) {
    fill_outside(tensor, owned, tensor.shape[3], uint16_t{0});
  }
}

__global__ void clear_tokens(const Tensor first, const Tensor second, const Packing packing, int64_t sequences) {
  Span owned{0, 0};
  if (sequences > 0) owned = {packing.start(0), std::max(packing.start(sequences) - packing.start(0), 0)};
  clear_outside(first, owned);
  clear_outside(second, owned);
}

}  // namespace

void clear_unowned(const Tensor& first, const Tensor& second, const Packing& packing, int64_t sequences,
                   const Context& context) {
  if (sequences > 0 && !is_given(packing.starts)) return;
  launch(clear_tokens, Grid::covering(kClearingThreads), context, first, second, packing, sequences);
}

}  // namespace blocksieve::gpu
