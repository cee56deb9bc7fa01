// From a problem's values to the shapes that the kernels are compiled for.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "blocksieve.h"

namespace blocksieve::sm90 {

// Gives `make(std::type_identity<Config<element, head size, rows>>{})`.
template <template <typename, int, int> typename Config, typename Make>
auto with_shape(int32_t dtype, int dim, int rows, const Make& make) {
  const auto with_element = [&]<typename Element>(Element /*unused*/) {
    if (dim <= 64) {
      return rows == 64 ? make(std::type_identity<Config<Element, 64, 64>>{})
                        : make(std::type_identity<Config<Element, 64, 128>>{});
    }
    return rows == 64 ? make(std::type_identity<Config<Element, 128, 64>>{})
                      : make(std::type_identity<Config<Element, 128, 128>>{});
  };
  return dtype == BLOCKSIEVE_FLOAT16 ? with_element(__half{}) : with_element(__nv_bfloat16{});
}

}  // namespace blocksieve::sm90
