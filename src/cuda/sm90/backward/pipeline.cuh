// What a producer and its consumers share in the backward pass.
//
// Chunks of q or k go through the first ring, and chunks of d_out or v through the second. A task begins with its own
// rows, one chunk for each consumer, who moves them into registers; its columns follow, a chunk for each step. Only the
// values of a tile of keys have a place of their own, for lack of registers. With wide heads all of a task's rows have.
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
  int rows;  // of this chunk, or with wide heads of the tile

  // With columns.
  int query_chunk;  // its number in the sums of dq, if there are any
  bool on_edge;     // if not, the rest is stale, but for what a modified kernel needs
  int batch;
  int query_head;
  int first_row;
  gpu::Columns columns;
  gpu::Range<kSide> range;

  // For the weights of a warp whose rows start here in the tile.
  BLOCKSIEVE_DEVICE void mask_edge(gpu::Accumulator<kChunk>& weights, int row) const {
    gpu::mask_edge<kChunk>(weights, range, first_row + row, columns, 0);
  }
};

template <typename Config>
struct BackwardControl {
  gpu::Statistics statistics[Config::kFirstSlots];  // these come with chunks of q
  ChunkInfo<Config::kSide> infos[Config::kFirstSlots];
  StageBarriers first[Config::kFirstSlots];
  StageBarriers second[Config::kSecondSlots];
  StageBarriers own;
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
    Chunks<Config, Config::kOwnTensors * Config::kRows / kChunk> own;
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
        pipeline.own.init(kWarps);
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
  static constexpr int kOwnTensors = 1;
  static constexpr bool kIsWide = false;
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

// See wide_consumer.cuh. Both consumers share one pipeline, even for a tile of 64 keys.
template <Side kTileSide, typename Element>
struct WideBackwardConfig : BackwardConfig<kTileSide, Element, kMaxDim, kConsumers * kConsumerRows> {
  static constexpr int kRows = kTileSide == Side::kKeys ? kConsumerRows : kConsumers * kConsumerRows;
  static constexpr int kFirstSlots = kTileSide == Side::kKeys ? 3 : 2;
  static constexpr int kSecondSlots = kFirstSlots - 1;
  static constexpr int kOwnTensors = 2;
  static constexpr bool kIsWide = true;
  using SharedMemory = BackwardMemory<WideBackwardConfig>;
};

// A consumer's places in the rings, and among the rounds of a task's own rows.
template <typename Config>
class RingReader {
 public:
  BLOCKSIEVE_DEVICE explicit RingReader(BackwardControl<Config>& control) : control_(control) {}

  // These two give the slot.
  BLOCKSIEVE_DEVICE int wait_first() {
    const auto [slot, phase] = first_.advance();
    control_.first[slot].wait_full(phase);
    return slot;
  }

  BLOCKSIEVE_DEVICE int wait_second() {
    const auto [slot, phase] = second_.advance();
    control_.second[slot].wait_full(phase);
    return slot;
  }

  BLOCKSIEVE_DEVICE void wait_own() { control_.own.wait_full(own_.advance().phase); }

 private:
  BackwardControl<Config>& control_;
  PipelineState<Config::kFirstSlots> first_;
  PipelineState<Config::kSecondSlots> second_;
  PipelineState<1> own_;
};

}  // namespace blocksieve::sm90
