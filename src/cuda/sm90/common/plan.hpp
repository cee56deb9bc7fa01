// The order in which a kernel's pipelines take its tiles.
#pragma once

#include "cuda/common/attention.hpp"
#include "cuda/common/tokens/route.hpp"
#include "cuda/runtime/kernel.hpp"
#include "cuda/sm90/common/config.hpp"

namespace blocksieve::sm90 {

inline constexpr int kNoJob = -1;

enum class Part : uint8_t { kWhole, kFirstHalf, kSecondHalf };

// Small, because one CTA writes them all.
struct alignas(8) Job {
  int tile;
  int chunks_and_part;

  static BLOCKSIEVE_HOST_DEVICE Job of(int tile, int chunks, Part part) {
    return {tile, chunks << 2 | static_cast<int>(part)};
  }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int chunks() const { return chunks_and_part >> 2; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE Part part() const { return static_cast<Part>(chunks_and_part & 3); }
};

// The forward kernel lists the jobs that it must do again.
struct alignas(8) Failure {
  uint32_t warps;
  int next_job;
};

// Where a tile falls in the sort.
struct alignas(8) Place {
  int bucket;
  int in_bucket;
};

struct Queue {
  int jobs;
  int next;
};

using gpu::Tiling;

struct Plan {
  gpu::Sweep sweep;
  bool halves;               // whether a job may be half a tile
  bool keeps_order = false;  // within a head; otherwise its longest tiles go first
  // If there are any, no kernel fills the plan. Each worker takes every `workers`-th job, and counts its chunks itself.
  int implicit_jobs = 0;
  int tiles;
  int ctas;
  int workers;  // pipelines, over all CTAs. Each starts on the job of its own number, and then draws from the queue.

  // Scratch of the planning kernel.
  int* chunks;            // of each tile
  float* cost_from_head;  // of all tiles from each head's first on
  Place* places;          // of each tile

  Job* jobs;
  Failure* failures;  // one for each job
  Queue* queue;

  // `pipelines` are those of a CTA.
  Plan(const gpu::Sweep& tiles_of, bool may_halve, int pipelines, int32_t device, Workspace& workspace);
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int most_jobs() const { return tiles + workers / 2; }

  // The tiles of a last round that would leave most workers idle.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int halved_at_end() const {
    return halves && 2 * (tiles % workers) <= workers ? tiles % workers : 0;
  }

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool is_implicit() const { return implicit_jobs > 0; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int whole_jobs() const { return 2 * tiles - implicit_jobs; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE Job implicit_job(int index) const {
    const int half = index - whole_jobs();
    if (half < 0) return Job::of(index, 0, Part::kWhole);
    return Job::of(whole_jobs() + half / 2, 0, half % 2 == 0 ? Part::kFirstHalf : Part::kSecondHalf);
  }
};

// Queues the kernel that fills the plan's arrays, or makes the plan implicit.
void fill_plan(Plan& plan, Side side, const Context& context);

inline constexpr int kPlanCtas = 8;
inline constexpr int kPlanThreads = 1024;
inline constexpr auto kPlan = gpu::family<void(Plan)>({BLOCKSIEVE_SM90_PLAN(BLOCKSIEVE_VARIANT)});

}  // namespace blocksieve::sm90
