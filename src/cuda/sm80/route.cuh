// A CTA's tile and its walk. They live in shared memory, and one thread steps them: the products need every register.
#pragma once

#include "core/problem.hpp"
#include "cuda/sm80/tile.cuh"

namespace blocksieve::sm80 {

// A chunk of keys to visit. The one after the last has no keys.
struct Stop {
  int64_t key_offset;
  int64_t value_offset;
  int first_key;
  int keys;
  bool on_edge;
};

struct Route {
  int batch;
  int head;
  int kv_head;
  int first_query;
  int queries;
  Walk walk;
  Stop stops[2];  // this one and the next, by turns

  // A head's last tiles go first, because under causality they are its longest.
  BLOCKSIEVE_DEVICE void start(const Problem& problem, int tile_rows) {
    const int per_head = ceil_div(problem.visibility.q_tokens, tile_rows);
    const RowIndex at = RowIndex::of(blockIdx.x, problem.heads, per_head);
    batch = static_cast<int>(at.batch);
    head = static_cast<int>(at.head);
    kv_head = static_cast<int>(problem.kv_head(head));
    first_query = (per_head - 1 - at.row) * tile_rows;
    queries = std::min(tile_rows, problem.visibility.q_tokens - first_query);
    walk = Walk(problem.visibility, batch, head, first_query, queries);
    find_stop(problem, 0);
  }

  BLOCKSIEVE_DEVICE void find_stop(const Problem& problem, int turn) {
    const int chunk = walk.next();
    const int first_key = chunk * kChunk;
    stops[turn] = {offset_of(problem.k, batch, kv_head, first_key), offset_of(problem.v, batch, kv_head, first_key),
                   first_key, chunk < walk.end() ? walk.range().readable(first_key, kChunk) : 0, walk.is_edge(chunk)};
  }

  // The tile's rows of q or of the output.
  [[nodiscard]] BLOCKSIEVE_DEVICE Tokens rows_of(const Tensor& tensor) const {
    return Tokens::of(tensor, offset_of(tensor, batch, head, first_query), queries);
  }
};

}  // namespace blocksieve::sm80
