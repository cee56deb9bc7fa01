// What a scheduler, a producer and their consumers share in 8 bits. Tasks come as in 16 bits; a slot of the ring is a
// whole stage.
#pragma once

#include "cuda/common/eight_bit/arithmetic.cuh"
#include "cuda/sm90/forward/pipeline.cuh"
#include "cuda/sm90/forward_8bit/chunk_list.cuh"
#include "cuda/sm90/forward_8bit/forward.hpp"

namespace blocksieve::sm90::eight_bit {

// The stages that the scheduler finds at once: a chunk for each of its lanes.
template <int kChunks>
struct StageBatch {
  static constexpr int kStages = gpu::kWarp / kChunks;

  int stages;                         // 0: there are no more
  uint32_t chunks[kStages][kChunks];  // of Quantized
  StageMask<kChunks> masks[kStages];  // whose chunk masks all apply, if any flag is set
};

template <typename Config>
struct alignas(8 * kPanelRowBytes) Pipeline {
  static constexpr int kChunks = Config::kStageChunks;
  static constexpr int kChunkBytes = kChunk * Config::kDim;
  static constexpr int kSlots = 640 / Config::kDim;
  static constexpr int kBatches = 2;
  static constexpr int kPanelBytes = Config::kRows * kPanelRowBytes;
  static constexpr uint32_t kFirstPooledByte = gpu::kFirstPooledColumn * kAtomColumns;

  struct Slot {
    std::byte keys[kChunks][kChunkBytes];
    // The atom behind a chunk's channels has the sum columns as its rows. The producer keeps those of pooled keys.
    std::byte values[kChunks][kChunkBytes + kAtomBytes];
  };

  std::byte row_panels[Config::kPanels][kPanelBytes];  // the queries come in here, and the output goes out
  Slot slots[kSlots];
  alignas(gpu::kVectorBytes) float key_steps[kSlots][kChunks][kKeyGroups];
  StageMask<kChunks> masks[kSlots];
  StageBarriers slot_barriers[kSlots];
  WarpChunkList::Ring listed;  // only the scheduler's
  SmemQueue<StageBatch<kChunks>, kBatches> batches;

  // A warp releases a task when it has read its queries and stored the task before.
  StageBarriers task;
  Task tasks[2];
  KeyRange ranges[2];
  int64_t heads[2];  // of the tasks' keys, over all sequences

  BLOCKSIEVE_DEVICE Matrix rows() { return {row_panels[0], kPanelBytes}; }

  // By all threads of the CTA.
  BLOCKSIEVE_DEVICE void init() {
    if (threadIdx.x < kAtomBytes / sizeof(uint32_t)) {
      const uint32_t word = threadIdx.x * sizeof(uint32_t) < kFirstPooledByte ? gpu::kFourOnes : 0;
      for (Slot& slot : slots) {
        for (auto& chunk : slot.values) reinterpret_cast<uint32_t*>(&chunk[kChunkBytes])[threadIdx.x] = word;
      }
    }
    if (threadIdx.x == 0) {
      for (StageBarriers& barriers : slot_barriers) barriers.init(Config::kPipelineConsumers * kConsumerWarps);
      batches.init(gpu::kWarp);
      task.init(Config::kPipelineConsumers * kConsumerWarps);
    }
  }
};

template <typename Element, int kDim, int kRows>
struct ByteConfig : Shape<Element, kDim, kRows> {
  static constexpr int kStageChunks = kRows / kChunk;
  static constexpr int kStageKeys = kRows;

  struct SharedMemory {
    Pipeline<ByteConfig> pipelines[pipelines_for(kRows)];
  };
};

}  // namespace blocksieve::sm90::eight_bit
