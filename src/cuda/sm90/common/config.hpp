// The shape of the kernels.
//
// A CTA has a producer warpgroup, which loads, and two consumer warpgroups of 64 rows each, which compute. With tiles
// of 128 rows the consumers share one pipeline of loads; with tiles of 64 each has its own.
#pragma once

#include "core/mask.hpp"

namespace blocksieve::sm90 {

inline constexpr int kWarpgroup = 128;
inline constexpr int kConsumers = 2;
inline constexpr int kConsumerWarps = 4;
// The first warpgroup of a CTA, which holds its schedulers and producers.
inline constexpr int kProducerWarps = 4;
inline constexpr int kConsumerRows = 64;
inline constexpr int kThreads = (1 + kConsumers) * kWarpgroup;

inline constexpr int kMostSharedBytes = 227 * 1024;

// Of all but the kernels for wide heads.
inline constexpr int kWidestKernel = 128;

// Shared memory holds a matrix as panels of 64 channels, the widest that the 128-byte swizzle allows.
inline constexpr int kPanelChannels = 64;
inline constexpr int kPanelRowBytes = 128;

constexpr int pipelines_for(int tile_rows) { return kConsumers * kConsumerRows / tile_rows; }

template <typename ElementType, int kHeadDim, int kTileRows>
struct Shape {
  using Element = ElementType;
  static constexpr int kDim = kHeadDim;
  static constexpr int kPanels = kDim / kPanelChannels;
  static constexpr int kRows = kTileRows;
  static constexpr int kPipelines = pipelines_for(kRows);
  static constexpr int kPipelineConsumers = kConsumers / kPipelines;
  static constexpr int kThreads = sm90::kThreads;
};

}  // namespace blocksieve::sm90
