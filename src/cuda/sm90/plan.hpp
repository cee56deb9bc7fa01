// The order in which the forward kernel's pipelines take tiles of queries.
#pragma once

#include "cuda/common/attention.hpp"
#include "cuda/sm90/config.hpp"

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
  int next_careful;  // the second pass goes through the jobs again, for the very long ones
};

// How the queries are cut.
struct Tiling {
  int rows;
  int per_head;
  int heads;

  explicit Tiling(const Problem& problem);

  struct Tile {
    int batch;
    int head;
    int first_query;
    int rows;

    [[nodiscard]] BLOCKSIEVE_HOST_DEVICE Walk walk(const Visibility& rules) const {
      return {rules, batch, head, first_query, rows};
    }
  };

  // Not RowIndex::of, whose 64-bit divisions would hold the producer up.
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE Tile tile(int index, int q_tokens) const {
    const int plane = index / per_head;
    const int first_query = index % per_head * rows;
    return {plane / heads, plane % heads, first_query, std::min(rows, q_tokens - first_query)};
  }
};

struct Plan {
  Tiling tiling;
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

  Plan(const Problem& problem, Workspace& workspace);
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int most_jobs() const { return tiles + workers / 2; }
};

// Queues the kernel that fills the plan's arrays.
void fill_plan(const Plan& plan, const Visibility& rules, const Context& context);

}  // namespace blocksieve::sm90
