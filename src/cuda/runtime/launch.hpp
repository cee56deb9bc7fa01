// Launching a kernel.
#pragma once

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "core/backend.hpp"
#include "cuda/runtime/kernel.hpp"
#include "cuda/warp/sizes.hpp"

namespace blocksieve::gpu {

struct Grid {
  int ctas;
  int threads;
  int shared_bytes = 0;
  // The kernel may start before the one ahead of it ends: see `wait_for_earlier_kernels`. Its CTAs then crowd
  // onto the multiprocessors that are free, which slows one that has few and long ones.
  bool starts_early = false;
  // Of any launch of the kernel, if `shared_bytes` varies. A kernel's limit is global, so lowering it could fail the
  // launch of another thread, or of a captured graph.
  int most_shared_bytes = 0;

  // For a kernel that loops with `for_each_thread` or `for_each_warp`, and has work for this many threads.
  static Grid covering(int64_t threads) {
    constexpr int64_t kMaxCtas = 1 << 20;
    return {static_cast<int>(std::clamp<int64_t>(ceil_div<int64_t>(threads, kCoveringThreads), 1, kMaxCtas)),
            kCoveringThreads};
  }

  [[nodiscard]] Grid early() const {
    Grid grid = *this;
    grid.starts_early = true;
    return grid;
  }

  [[nodiscard]] int shared_limit() const { return std::max(shared_bytes, most_shared_bytes); }
};

// Within a DeviceScope.
void launch(KernelId kernel, const Grid& grid, void* stream, void** arguments);

template <typename... Parameters>
void launch(Kernel<void(Parameters...)> kernel, const Grid& grid, const Context& context,
            const std::type_identity_t<Parameters>&... arguments) {
  void* addresses[] = {const_cast<Parameters*>(&arguments)...};
  launch(kernel.id, grid, context.stream, addresses);
}

}  // namespace blocksieve::gpu
