// A 16-bit matrix in shared memory, laid out as TMA writes it and wgmma reads it, and its way to and from registers.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/sm90/config.hpp"

namespace blocksieve::sm90 {

BLOCKSIEVE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Within a row, the 16-byte piece p lies at p ^ (row % 8).
template <int kRows, int kChannels>
struct alignas(8 * kPanelRowBytes) Panels {
  static constexpr int kCount = kChannels / kPanelChannels;
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  std::byte rows[kCount][kRows][kPanelRowBytes];

  // These two move the warp's 16 rows, from `first_row` on.
  template <typename Element>
  BLOCKSIEVE_DEVICE void read(int first_row, gpu::Operand<Element, kChannels>& to) const {
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step) {
      uint32_t* const words = &to.at[4 * step];
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                   : "r"(lane_address(first_row, step))
                   : "memory");
    }
  }

  template <typename Element>
  BLOCKSIEVE_DEVICE void write(int first_row, const gpu::Operand<Element, kChannels>& from) {
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step) {
      const uint32_t* const words = &from.at[4 * step];
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
                   :
                   : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(lane_address(first_row, step))
                   : "memory");
    }
  }

 private:
  // A step is 16 channels. Lanes 0 to 15 point at their first piece in each row, and the others at the second.
  [[nodiscard]] BLOCKSIEVE_DEVICE uint32_t lane_address(int first_row, int step) const {
    const int lane = gpu::lane_index();
    const uint32_t first_step = shared_address(rows[0][first_row + lane % 16]) + (lane / 16 ^ lane % 8) * 16;
    return (first_step ^ step % 4 * 32) + step / 4 * kPanelBytes;
  }
};

}  // namespace blocksieve::sm90
