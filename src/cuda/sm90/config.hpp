// The shape of the forward kernel.
//
// A CTA has a producer warpgroup, which loads, and two consumer warpgroups of 64 queries each, which compute. With
// tiles of 128 queries the consumers share one pipeline of keys and values; with tiles of 64 each has its own.
#pragma once

#include "core/mask.hpp"

namespace blocksieve::sm90 {

inline constexpr int kWarpgroup = 128;
inline constexpr int kConsumers = 2;
inline constexpr int kConsumerRows = 64;
inline constexpr int kThreads = (1 + kConsumers) * kWarpgroup;

// Shared memory holds a matrix as panels of 64 channels, the widest that the 128-byte swizzle allows.
inline constexpr int kPanelChannels = 64;
inline constexpr int kPanelRowBytes = 128;

constexpr int pipelines_for(int tile_rows) { return kConsumers * kConsumerRows / tile_rows; }

template <typename ElementType, int kHeadDim, int kTileRows>
struct Config {
  using Element = ElementType;
  static constexpr int kDim = kHeadDim;
  static constexpr int kPanels = kDim / kPanelChannels;
  static constexpr int kRows = kTileRows;
  static constexpr int kPipelines = pipelines_for(kRows);
  static constexpr int kSharers = kConsumers / kPipelines;
  // A stage is the chunks of keys, adjacent or not, that go through one product. It has as many keys as a tile has
  // rows.
  static constexpr int kStageChunks = kRows / kChunk;
  static constexpr int kStageKeys = kRows;
};

}  // namespace blocksieve::sm90
