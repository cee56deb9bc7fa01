// What a producer and its consumers share.
//
// Tasks come one at a time, each with its queries. Keys and values come through one ring, in the order of their use,
// with the keys a stage ahead: K0 K1 V0 K2 V1 V2. When a task is chained to the one before, that lead carries over:
// K2 V1 K0' V2 K1' V0'.
#pragma once

#include "cuda/sm90/arena.cuh"
#include "cuda/sm90/plan.hpp"
#include "cuda/sm90/sync.cuh"

namespace blocksieve::sm90 {

inline constexpr int kConsumerWarps = kWarpgroup / gpu::kWarp;

struct Task {
  static constexpr int kEnd = -1;

  Tiling::Tile tile;
  int stages;  // kEnd: the pass is over
  int job;
  uint32_t warps;  // those that store their rows
  bool chained;
};

// What is needed to hide single keys of a stage.
template <int kChunks>
struct Edge {
  bool present;  // if not, the rest is stale
  int first_query;
  KeyRange range;
  int first_key[kChunks];
};

template <typename Config>
struct Signals {
  Handover slots[Arena<Config>::kSlots];
  Edge<Config::kStageChunks> edges[Arena<Config>::kSlots];
  // Hands over a task and its queries. A warp releases it when it has read those and stored the task before, so that
  // two tasks are in use at a time.
  Handover task;
  Task tasks[2];
  int first_failed;
};

template <typename Config>
struct SharedMemory {
  Arena<Config> arenas[Config::kPipelines];
  Signals<Config> signals[Config::kPipelines];
  bool finished[kConsumers];

  // By all threads.
  BLOCKSIEVE_DEVICE void init() {
    for (Arena<Config>& arena : arenas) arena.fill_ones();
    if (threadIdx.x == 0) {
      for (Signals<Config>& pipeline : signals) {
        for (Handover& slot : pipeline.slots) slot.init(Config::kSharers * kConsumerWarps);
        pipeline.task.init(Config::kSharers * kConsumerWarps);
        pipeline.first_failed = kNoJob;
      }
      finished[0] = finished[1] = false;
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();
  }
};

}  // namespace blocksieve::sm90
