#include "cuda/common/tokens/staging.hpp"
#include "cuda/runtime/launch.cuh"

namespace blocksieve::gpu {
namespace {

BLOCKSIEVE_HOST_DEVICE int64_t element_count(const Tensor& tensor) { return row_count(tensor) * tensor.shape[3]; }

__global__ void staging_copy(const Tensor to, const Tensor from) {
  for_each_thread(element_count(to), [&](int64_t flat) {
    const auto [batch, head, token] = RowIndex::of(flat / to.shape[3], to.shape[1], to.shape[2]);
    const int64_t channel = flat % to.shape[3];
    *element_at<uint16_t>(to, batch, head, token, channel) =
        channel < from.shape[3] ? *element_at<uint16_t>(from, batch, head, token, channel) : 0;
  });
}

}  // namespace

bool has_vector_rows(const Tensor& tensor) {
  const int vector = kVectorBytes / element_bytes(tensor.dtype);
  for (int axis = 0; axis < 3; ++axis) {
    if (tensor.shape[axis] > 1 && (tensor.strides[axis] < 0 || tensor.strides[axis] % vector != 0)) return false;
  }
  return tensor.strides[3] == 1 && tensor.shape[3] % vector == 0 &&
         reinterpret_cast<uintptr_t>(tensor.data) % kVectorBytes == 0;
}

Tensor with_vector_rows(const Tensor& tensor, Workspace& workspace) {
  if (has_vector_rows(tensor)) return tensor;
  constexpr int64_t kVector = kVectorBytes / sizeof(uint16_t);
  Tensor staged = tensor;
  staged.shape[3] = ceil_div(tensor.shape[3], kVector) * kVector;
  staged.strides[3] = 1;
  for (int axis = 3; axis > 0; --axis) staged.strides[axis - 1] = staged.strides[axis] * staged.shape[axis];
  staged.data = workspace.take<uint16_t>(element_count(staged));
  return staged;
}

void copy_if_staged(const Tensor& to, const Tensor& from, const Context& context) {
  if (to.data != from.data) launch(staging_copy, Grid::covering(element_count(to)), context, to, from);
}

}  // namespace blocksieve::gpu
