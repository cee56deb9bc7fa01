// A CTA's route. It lives in shared memory, and one thread steps it: the products need every register.
#pragma once

#include "cuda/common/tokens/tokens.cuh"

namespace blocksieve::sm80 {

// A run of columns to visit. Those after the last have no tokens.
struct Step {
  gpu::Tokens tokens[2];  // in the two tensors of the columns' side
  int first;              // within the sequence
  bool on_edge;

  [[nodiscard]] BLOCKSIEVE_DEVICE bool exists() const { return tokens[0].count > 0; }
};

// Hands out each chunk in steps of kStep columns, into a ring of kRingSteps.
template <Side kSide, int kStep, int kRingSteps>
struct ChunkIterator {
  gpu::Route<kSide> route;
  int next_column;
  Step steps[kRingSteps];

  // By all threads; false if the CTA has no tile. Only thread 0 sees the route before the next barrier.
  // Under causality a head's longest tiles are its last of queries and its first of keys. They go first.
  BLOCKSIEVE_DEVICE bool start(const gpu::Sweep& sweep) {
    const int per_head = sweep.tiling.per_head();
    const auto cta = static_cast<int>(blockIdx.x);
    const auto tile = sweep.tiling.tile(kSide == Side::kKeys ? cta : cta + per_head - 1 - 2 * (cta % per_head));
    if (tile.rows > 0 && threadIdx.x == 0) {
      route = gpu::Route<kSide>(sweep, tile);
      next_column = 0;
    }
    return tile.rows > 0;
  }

  BLOCKSIEVE_DEVICE void find_step(int slot, const gpu::Sweep& sweep, const Tensor& first, const Tensor& second) {
    int column = next_column;
    if (kStep == kChunk || column % kChunk == 0 || route.columns(column, kStep).count == 0) {
      column = route.next(sweep) * kChunk;
    }
    if (column < 0) {
      next_column = steps[slot].tokens[0].count = 0;
      return;
    }
    const gpu::Run run = route.columns(column, kStep);
    steps[slot] = {
        {gpu::Tokens::of(first, run), gpu::Tokens::of(second, run)}, column, route.walk().is_edge(column / kChunk)};
    next_column = column + kStep;
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE gpu::Run rows() const { return route.rows(route.tile().first, route.tile().rows); }
};

}  // namespace blocksieve::sm80
