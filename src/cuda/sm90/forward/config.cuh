// The 16-bit kernels' configs, and where their matrices lie in shared memory.
#pragma once

#include "cuda/sm90/forward/pipeline.cuh"

namespace blocksieve::sm90 {

// Every slot of the ring is followed, at its own distance between panels, by a panel of ones. So the product of the
// weights and the values also gives the weights' sum, in its last columns. Two panels of ones serve all slots:
//
//   panel      0  1  2  3  4  5  6  7  8  9  10 11 12 13
//   dim 128    a  a  1  b  Q  c  Q  d  b  c  d  e  e  1       slots a to e; Q is the queries
//   dim 64     a  f  1  b  Q  c  .  d  g  h  i  e  j  1
template <typename Config>
class alignas(8 * kPanelRowBytes) SmemTiles {
 public:
  static constexpr int kSlots = 10 / Config::kPanels;
  static constexpr int kPanelBytes = Config::kRows * kPanelRowBytes;

  BLOCKSIEVE_DEVICE Matrix slot(int index) {
    constexpr uint64_t kFirstPanels = 0xCA981B7530;  // a hexadecimal digit for each slot
    const auto first = static_cast<int>(kFirstPanels >> 4 * index & 15);
    const int ones = first < kEarlyOnes ? kEarlyOnes : kLateOnes;
    return {&bytes_[first * kPanelBytes], (ones - first) * (kPanelBytes / Config::kPanels)};
  }

  // The queries come in here, and the output goes out, whichever of the two places their task has.
  BLOCKSIEVE_DEVICE Matrix rows(uint32_t /*task_place*/ = 0) { return {&bytes_[4 * kPanelBytes], 2 * kPanelBytes}; }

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

template <typename Element, int kDim, int kRows, ForwardKind kKind>
struct ForwardConfig : ForwardShape<Element, kDim, kRows> {
  static constexpr bool kIsVideo = kKind == ForwardKind::kVideo;
  static constexpr bool kDrops = kKind == ForwardKind::kDropout;
  static constexpr bool kChainsTasks = kKind == ForwardKind::kPlain;  // the others lack the registers
  static constexpr int kSegmentStages = longest_segment(gpu::kIsHalf<Element>, !kDrops) / kRows;
  // With tiles of 64 rows no more fit in shared memory. More would also draw jobs earlier, and so less evenly.
  static constexpr int kBatchStages = 8;
  static constexpr bool kHasCarefulPass = true;
  static constexpr bool kPadsInFront = true;  // of a short chunk: see map_chunks
  using Tiles = SmemTiles<Shape<Element, kDim, kRows>>;
  using SharedMemory = ForwardMemory<ForwardConfig>;
};

// For heads of up to 256. The queries stay in their buffer, and a slot is a chunk.
struct alignas(8 * kPanelRowBytes) WideTiles {
  static constexpr int kSlots = 5;
  static constexpr int kPanels = kMaxDim / kPanelChannels;
  static constexpr int kPanelBytes = kChunk * kPanelRowBytes;

  std::byte queries[kPanels][kConsumers * kPanelBytes];
  std::byte slots[kSlots][kPanels][kPanelBytes];

  BLOCKSIEVE_DEVICE Matrix slot(int index) { return {slots[index][0], kPanelBytes}; }
  BLOCKSIEVE_DEVICE Matrix rows(uint32_t /*task_place*/ = 0) { return {queries[0], kConsumers * kPanelBytes}; }

  // The consumers sum the weights themselves.
  BLOCKSIEVE_DEVICE void fill_ones() {}
};

template <typename Element, ForwardKind kKind>
struct WideConfig : ForwardShape<Element, kMaxDim, kConsumers * kConsumerRows> {
  static constexpr int kStageChunks = 1;
  static constexpr int kStageKeys = kChunk;
  static constexpr bool kIsVideo = kKind == ForwardKind::kVideo;
  static constexpr bool kChainsTasks = false;
  static constexpr int kSegmentStages = longest_segment(gpu::kIsHalf<Element>, false) / kStageKeys;
  static constexpr int kBatchStages = 16;
  static constexpr bool kHasCarefulPass = false;
  static constexpr bool kPadsInFront = true;
  using Tiles = WideTiles;
  using SharedMemory = ForwardMemory<WideConfig>;
};

}  // namespace blocksieve::sm90
