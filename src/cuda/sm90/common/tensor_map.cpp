#include "cuda/sm90/common/tensor_map.hpp"

#include <array>
#include <initializer_list>

#include "core/error.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/sm90/common/config.hpp"

namespace blocksieve::sm90 {
namespace {

constexpr int kMaxRank = 5;

struct Axis {
  int64_t size;
  int64_t stride;
  int box = 1;
};

// An axis of one element may have any stride, and TMA accepts only some.
Axis axis_of(const Tensor& tensor, int axis, int box = 1) {
  return {tensor.shape[axis], tensor.shape[axis] > 1 ? tensor.strides[axis] : 0, box};
}

CUtensorMap encode(const Tensor& tensor, std::initializer_list<Axis> outer_axes) {
  static const auto encode_tiled =
      reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(gpu::driver_function("cuTensorMapEncodeTiled"));
  constexpr std::array<cuuint32_t, kMaxRank> kEveryElement{1, 1, 1, 1, 1};
  std::array<cuuint64_t, kMaxRank> sizes{static_cast<cuuint64_t>(tensor.shape[3])};
  std::array<cuuint32_t, kMaxRank> box{kPanelChannels};
  std::array<cuuint64_t, kMaxRank - 1> stride_bytes{};
  cuuint32_t rank = 1;
  for (const Axis& axis : outer_axes) {
    sizes[rank] = axis.size;
    box[rank] = axis.box;
    stride_bytes[rank++ - 1] = axis.stride * sizeof(uint16_t);
  }
  alignas(kMapAlignment) CUtensorMap map;
  const CUresult status =
      encode_tiled(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, rank, tensor.data, sizes.data(), stride_bytes.data(),
                   box.data(), kEveryElement.data(), CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (status != CUDA_SUCCESS) {
    throw Error(BLOCKSIEVE_CUDA_ERROR,
                text("the driver refused a tensor of shape ", shape_text(tensor.shape), " and strides ",
                     shape_text(tensor.strides), ", with status ", int{status}));
  }
  return map;
}

}  // namespace

CUtensorMap map_rows(const Tensor& tensor, int box_rows) {
  return encode(tensor, {axis_of(tensor, 2, box_rows), axis_of(tensor, 1), axis_of(tensor, 0)});
}

CUtensorMap map_chunks(const Tensor& tensor) {
  const Axis tokens = axis_of(tensor, 2);
  return encode(tensor, {{kChunk, tokens.stride, kChunk}, tokens, axis_of(tensor, 1), axis_of(tensor, 0)});
}

}  // namespace blocksieve::sm90
