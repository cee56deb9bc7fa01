// What a scout, a producer and their consumers share in the forward pass.
//
// Tasks come one at a time, each with its queries. Keys and values come through one ring, in the order of their use,
// with the keys a stage ahead: K0 K1 V0 K2 V1 V2. When a task is chained to the one before, that lead carries over:
// K2 V1 K0' V2 K1' V0'.
#pragma once

#include "cuda/common/chunk_mask.cuh"
#include "cuda/common/edge_mask.cuh"
#include "cuda/sm90/common/barriers.cuh"
#include "cuda/sm90/common/mailbox.cuh"
#include "cuda/sm90/common/plan.hpp"
#include "cuda/sm90/forward/arena.cuh"

namespace blocksieve::sm90 {

struct Task {
  static constexpr int kEnd = -1;

  gpu::Run queries;
  int first_query;  // within the sequence
  int stages;       // kEnd: the pass is over
  int job;
  uint32_t warps;  // those that store their rows
  bool chained;
};

// Where a stage's keys and values lie, along the tensors' token axis.
template <int kChunks>
struct Stage {
  int starts[kChunks];
  int end;  // of what may be read
  int kv_head;
  int slab;
};

// Through the jobs.
struct Progress {
  int source;
  int job;
  int jobs;
  // Of the job.
  int chunks_left;
  ChunkRules::Head head;
};

// What is needed to hide single keys of a stage.
template <int kChunks>
struct Edge {
  static constexpr uint32_t kOfRange = 1U << kChunks;
  // The first chunk is pooled, and so all are; or only the last is.
  static constexpr uint32_t kAllPooled = 2 * kOfRange;
  static constexpr uint32_t kLastPooled = 4 * kOfRange;

  uint32_t kinds;  // those, and a bit for each note that applies. What is not among them is stale.
  gpu::Columns chunks[kChunks];
  gpu::ChunkNote notes[kChunks];
};

// As the scout tells it to the producer. An Edge follows for each stage.
struct FoundTask {
  Task task;  // but for `chained`
  KeyRange range;
  gpu::Run keys;  // all of the sequence
};

inline constexpr int kScoutedStages = 12;

template <typename Config>
struct Signals {
  Mailbox<FoundTask, 1> next_task;
  Mailbox<Edge<Config::kStageChunks>, kScoutedStages> next_stages;

  Handover slots[Arena<Config>::kSlots];
  Edge<Config::kStageChunks> edges[Arena<Config>::kSlots];
  // Hands over a task and its queries. A warp releases it when it has read those and stored the task before, so that
  // two tasks are in use at a time.
  Handover task;
  Task tasks[2];
  KeyRange ranges[2];  // of the tasks
  int first_failed;

  Progress progress;  // only the scout's, who is short of registers
};

template <typename Config>
struct ForwardMemory {
  Arena<Config> arenas[Config::kPipelines];
  Signals<Config> signals[Config::kPipelines];
  int finished;

  // By all threads.
  BLOCKSIEVE_DEVICE void init() {
    for (Arena<Config>& arena : arenas) arena.fill_ones();
    if (threadIdx.x == 0) {
      for (Signals<Config>& pipeline : signals) {
        pipeline.next_task.init();
        pipeline.next_stages.init();
        for (Handover& slot : pipeline.slots) slot.init(Config::kSharers * kConsumerWarps);
        pipeline.task.init(Config::kSharers * kConsumerWarps);
        pipeline.first_failed = kNoJob;
      }
      finished = 0;
    }
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();
  }
};

template <typename Element, int kDim, int kRows>
struct ForwardConfig : Shape<Element, kDim, kRows> {
  // A stage is the chunks of keys, adjacent or not, that go through one product: as many keys as a tile has rows.
  static constexpr int kStageChunks = kRows / kChunk;
  static constexpr int kStageKeys = kRows;
  using SharedMemory = ForwardMemory<ForwardConfig>;
};

}  // namespace blocksieve::sm90
