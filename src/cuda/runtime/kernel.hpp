// One compiled shape of an attention kernel.
#pragma once

#include <typeinfo>
#include <vector>

#include "core/backend.hpp"

namespace blocksieve::gpu {

template <typename Arguments>
struct Kernel {
  void (*function)(Arguments);
  int rows;  // of a tile
  KernelNeeds needs;

  template <typename Config>
  static Kernel of(void (*function)(Arguments)) {
    return {function, Config::kRows, {typeid(Config).name(), Config::kThreads, sizeof(typename Config::SharedMemory)}};
  }
};

// Adds what `choose(dtype, dim, tile rows)` gives for any problem whose head size is at most `widest`.
template <typename Choose>
void list_choices(std::vector<KernelNeeds>& kernels, int widest, const Choose& choose) {
  for (const int32_t dtype : {BLOCKSIEVE_BFLOAT16, BLOCKSIEVE_FLOAT16}) {
    for (int dim = kChunk; dim <= widest; dim += kChunk) {
      for (const int rows : {64, 128}) kernels.push_back(choose(dtype, dim, rows).needs);
    }
  }
}

}  // namespace blocksieve::gpu
