// What a producer and its consumers share in the backward pass.
//
// Chunks of q or k go through the first ring, and chunks of d_out or v through the second. A task begins with its own
// rows, one chunk for each consumer, who moves them into registers; its columns follow, a chunk for each step. Only the
// values of a tile of keys have a place of their own, for lack of registers.
#pragma once

#include "cuda/common/edge_mask.cuh"
#include "cuda/sm90/backward/backward.hpp"
#include "cuda/sm90/common/barriers.cuh"

namespace blocksieve::sm90 {

template <typename Config, int kSlots>
struct alignas(8 * kPanelRowBytes) Chunks {
  static constexpr int kPanelBytes = kChunk * kPanelRowBytes;
  static constexpr uint32_t kChunkBytes = Config::kPanels * kPanelBytes;
  std::byte bytes[kSlots * kChunkBytes];

  BLOCKSIEVE_DEVICE Matrix operator[](int slot) { return {&bytes[slot * kChunkBytes], kPanelBytes}; }
};

// Comes with each chunk of the first ring.
template <Side kSide>
struct ChunkInfo {
  static constexpr int kEnd = -1;

  // With a task's rows. If there are no steps, nothing is loaded.
  int steps;  // kEnd: there are no more tasks
  int tile;
  int rows;  // of this chunk

  // With columns.
  int query_chunk;  // its number in the sums of dq, if there are any
  bool on_edge;     // if not, the rest is stale, but for what a modified kernel needs
  int batch;
  int query_head;
  int first_row;
  gpu::Columns columns;
  gpu::Range<kSide> range;
};

template <typename Config>
struct BackwardControl {
  gpu::Statistics statistics[Config::kFirstSlots];  // these come with chunks of q
  ChunkInfo<Config::kSide> infos[Config::kFirstSlots];
  StageBarriers first[Config::kFirstSlots];
  StageBarriers second[Config::kSecondSlots];
  StageBarriers values;
  StageBarriers d_scores[2];        // no producer fills these: the consumers release them to each other
  gpu::Route<Config::kSide> route;  // only the producer's, who has too few registers for it
  // Likewise, each consumer thread's part of its rows' sums of dS, if the keys are pooled.
  float d_biases[Config::kModifies && Config::kOfKeys ? kWarpgroup : 1][2];
};

// See partial_dq.cuh.
template <typename Config, bool = Config::kSumsDq>
struct PartialDqMemory {};

template <typename Config>
struct alignas(8 * kPanelRowBytes) PartialDqMemory<Config, true> {
  std::byte keys[Config::kPanels][Config::kRows * kPanelRowBytes];
  std::byte d_scores[2][Config::kRows * kPanelRowBytes];  // a row for each key; by step
  float4 outgoing[kConsumers * kConsumerWarps][gpu::kWarpRows * kPanelChannels / 4];
};

template <typename Config>
struct BackwardMemory {
  struct Matrices {
    Chunks<Config, Config::kFirstSlots> first;
    Chunks<Config, Config::kSecondSlots> second;
    Chunks<Config, Config::kPipelineConsumers> values;
  } matrices[Config::kPipelines];
  PartialDqMemory<Config> partial_dq;
  BackwardControl<Config> control[Config::kPipelines];

  // By all threads.
  BLOCKSIEVE_DEVICE void init() {
    constexpr int kWarps = Config::kPipelineConsumers * kConsumerWarps;
    if (threadIdx.x == 0) {
      for (BackwardControl<Config>& pipeline : control) {
        for (StageBarriers& slot : pipeline.first) slot.init(kWarps);
        for (StageBarriers& slot : pipeline.second) slot.init(kWarps);
        pipeline.values.init(kWarps);
        for (StageBarriers& slot : pipeline.d_scores) slot.init(kWarps);
      }
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();
  }
};

template <Side kTileSide, typename Element, int kDim, int kRows, bool kModified = false>
struct BackwardConfig : Shape<Element, kDim, kRows> {
  static constexpr Side kSide = kTileSide;
  static constexpr bool kOfKeys = kSide == Side::kKeys;
  // A chunk of the first ring is in use for longer: from a step's first product to its last.
  static constexpr int kFirstSlots = 3 * (kRows / kChunk) * (kWidestKernel / kDim);
  static constexpr int kSecondSlots = 2 * kFirstSlots / 3;
  static constexpr bool kSumsDq = false;
  static constexpr bool kModifies = kModified;
  using SharedMemory = BackwardMemory<BackwardConfig>;
};

// Tiles of keys that also add their partial dq.
template <typename Element>
struct FusedConfig : BackwardConfig<Side::kKeys, Element, kWidestKernel, kConsumers * kConsumerRows> {
  static constexpr int kFirstSlots = 4;
  static constexpr int kSecondSlots = 2;
  static constexpr bool kSumsDq = true;
  using SharedMemory = BackwardMemory<FusedConfig>;
};

}  // namespace blocksieve::sm90
