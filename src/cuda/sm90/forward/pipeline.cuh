// What a scout, a producer and their consumers share in the forward pass.
//
// Tasks come one at a time, each with its queries. Keys and values come through one ring, in the order of their use,
// with the keys a stage ahead: K0 K1 V0 K2 V1 V2. When a task is chained to the one before, that lead carries over:
// K2 V1 K0' V2 K1' V0'.
#pragma once

#include "cuda/common/chunk_mask.cuh"
#include "cuda/common/edge_mask.cuh"
#include "cuda/sm90/common/barriers.cuh"
#include "cuda/sm90/common/plan.hpp"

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

// A consumer warp's end of a pipeline.
template <typename Config>
class Intake {
 public:
  // `warp` counts over both consumers.
  BLOCKSIEVE_DEVICE Intake(ForwardMemory<Config>& shared, uint32_t warp)
      : shared_(shared),
        consumer_(warp / kConsumerWarps),
        pipeline_(Config::kPipelines == 1 ? 0 : consumer_),
        warp_(static_cast<int>(warp % (Config::kSharers * kConsumerWarps))) {}

  [[nodiscard]] BLOCKSIEVE_DEVICE int consumer() const { return static_cast<int>(consumer_); }
  // The shuffle keeps ptxas from holding the addresses that follow from this in registers, across the main loop.
  [[nodiscard]] BLOCKSIEVE_DEVICE int warp_in_tile() const { return gpu::uniform(warp_); }
  [[nodiscard]] BLOCKSIEVE_DEVICE Matrix rows() const { return shared_.arenas[pipeline_].rows(); }
  [[nodiscard]] BLOCKSIEVE_DEVICE Signals<Config>& signals() const { return shared_.signals[pipeline_]; }

  BLOCKSIEVE_DEVICE void await_task() { signals().task.await_fill(tasks_++ % 2); }
  [[nodiscard]] BLOCKSIEVE_DEVICE const Task& task() const { return signals().tasks[(tasks_ - 1) % 2]; }
  [[nodiscard]] BLOCKSIEVE_DEVICE const KeyRange& range() const { return signals().ranges[(tasks_ - 1) % 2]; }
  [[nodiscard]] BLOCKSIEVE_DEVICE const Task& task_before() const { return signals().tasks[tasks_ % 2]; }
  BLOCKSIEVE_DEVICE void release_task() const { signals().task.release(); }

  BLOCKSIEVE_DEVICE int await_slot() {
    const auto [slot, parity] = ring_.take();
    signals().slots[slot].await_fill(parity);
    return slot;
  }
  [[nodiscard]] BLOCKSIEVE_DEVICE Matrix matrix(int slot) const { return shared_.arenas[pipeline_].slot(slot); }
  [[nodiscard]] BLOCKSIEVE_DEVICE const Edge<Config::kStageChunks>& edge(int slot) const {
    return signals().edges[slot];
  }
  BLOCKSIEVE_DEVICE void release_slot(int slot) const { signals().slots[slot].release(); }

 private:
  ForwardMemory<Config>& shared_;
  uint32_t consumer_;
  uint32_t pipeline_;
  int warp_;
  Cursor<Arena<Config>::kSlots> ring_;
  uint32_t tasks_ = 0;  // received so far
};

}  // namespace blocksieve::sm90
