// A pipeline's matrices in shared memory, laid out as TMA writes them and wgmma reads them.
#pragma once

#include "cuda/common/fragment.cuh"
#include "cuda/common/shared.cuh"
#include "cuda/sm90/config.hpp"

namespace blocksieve::sm90 {

using gpu::shared_address;

// A 16-bit matrix, as panels at equal distances. Within a panel's row, the 16-byte piece p lies at p ^ (row % 8).
struct Matrix {
  std::byte* first_panel;
  int panel_distance;

  [[nodiscard]] BLOCKSIEVE_DEVICE std::byte* at(int panel, int row) const {
    return first_panel + panel * panel_distance + row * kPanelRowBytes;
  }

  // These two move the warp's 16 rows, from `first_row` on.
  template <typename Element, int kChannels>
  BLOCKSIEVE_DEVICE void read(int first_row, gpu::Operand<Element, kChannels>& to) const {
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step) {
      gpu::read_matrices(&to.at[4 * step], lane_address(first_row, step));
    }
  }

  template <typename Element, int kChannels>
  BLOCKSIEVE_DEVICE void write(int first_row, const gpu::Operand<Element, kChannels>& from) const {
#pragma unroll
    for (int step = 0; step < kChannels / 16; ++step) {
      const uint32_t* const words = &from.at[4 * step];
      asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
                   :
                   : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(lane_address(first_row, step))
                   : "memory");
    }
  }

  // A step is 16 channels. Lanes 0 to 15 point at their first piece in each row, and the others at the second.
  [[nodiscard]] BLOCKSIEVE_DEVICE uint32_t lane_address(int first_row, int step) const {
    const int lane = gpu::lane_index();
    const uint32_t first_step = shared_address(at(0, first_row + lane % 16)) + (lane / 16 ^ lane % 8) * 16;
    return (first_step ^ step % 4 * 32) + step / 4 * panel_distance;
  }
};

// Every slot of the ring is followed, at its own distance between panels, by a panel of ones. So the product of the
// weights and the values also gives the weights' sum, in its last columns. Two panels of ones serve all slots:
//
//   panel      0  1  2  3  4  5  6  7  8  9  10 11 12 13
//   dim 128    a  a  1  b  Q  c  Q  d  b  c  d  e  e  1       slots a to e; Q is the queries
//   dim 64     a  f  1  b  Q  c  .  d  g  h  i  e  j  1
template <typename Config>
class alignas(8 * kPanelRowBytes) Arena {
 public:
  static constexpr int kSlots = 10 / Config::kPanels;
  static constexpr int kPanelBytes = Config::kRows * kPanelRowBytes;

  BLOCKSIEVE_DEVICE Matrix slot(int index) {
    constexpr uint64_t kFirstPanels = 0xCA981B7530;  // a hexadecimal digit for each slot
    const auto first = static_cast<int>(kFirstPanels >> 4 * index & 15);
    const int ones = first < kEarlyOnes ? kEarlyOnes : kLateOnes;
    return {&bytes_[first * kPanelBytes], (ones - first) * (kPanelBytes / Config::kPanels)};
  }

  // The queries come in here, and the output goes out.
  BLOCKSIEVE_DEVICE Matrix rows() { return {&bytes_[4 * kPanelBytes], 2 * kPanelBytes}; }

  // By all threads of the CTA.
  BLOCKSIEVE_DEVICE void fill_ones() {
    constexpr uint32_t kPair = gpu::kPairOfOnes<typename Config::Element>;
    for (int offset = static_cast<int>(threadIdx.x) * 16; offset < kPanelBytes; offset += kThreads * 16) {
      reinterpret_cast<uint4&>(bytes_[kEarlyOnes * kPanelBytes + offset]) = {kPair, kPair, kPair, kPair};
      reinterpret_cast<uint4&>(bytes_[kLateOnes * kPanelBytes + offset]) = {kPair, kPair, kPair, kPair};
    }
  }

 private:
  static constexpr int kEarlyOnes = 2;
  static constexpr int kLateOnes = 13;

  std::byte bytes_[(kLateOnes + 1) * kPanelBytes];
};

}  // namespace blocksieve::sm90
