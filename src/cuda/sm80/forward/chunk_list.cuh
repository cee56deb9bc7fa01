// The chunks that a tile of queries visits, as a list in shared memory. All threads fill it together, ahead of the
// products: one thread that walked the mask between them would hold up the whole CTA at every chunk.
#pragma once

#include "cuda/common/chunk_mask.cuh"
#include "cuda/common/edge_mask.cuh"
#include "cuda/sm80/common/tile.cuh"

namespace blocksieve::sm80 {

class Visit {
 public:
  static BLOCKSIEVE_DEVICE Visit of(int chunk, bool on_edge) { return Visit(2 * chunk + (on_edge ? 1 : 0)); }
  static BLOCKSIEVE_DEVICE Visit none() { return Visit(-2); }

  [[nodiscard]] BLOCKSIEVE_DEVICE bool exists() const { return code_ >= 0; }
  [[nodiscard]] BLOCKSIEVE_DEVICE int chunk() const { return code_ >> 1; }
  [[nodiscard]] BLOCKSIEVE_DEVICE int first_key() const { return chunk() * kChunk; }
  [[nodiscard]] BLOCKSIEVE_DEVICE bool on_edge() const { return (code_ & 1) != 0; }

 private:
  explicit BLOCKSIEVE_DEVICE Visit(int code) : code_(code) {}

  int code_;
};

//   while (itinerary.fill(rules)) for (int turn = 0; itinerary[turn].exists(); ++turn) ...
template <int kThreads>
class Itinerary {
 public:
  // By one thread, before a barrier.
  BLOCKSIEVE_DEVICE void start(const gpu::Sweep& sweep, const gpu::Tiling::Tile& tile) {
    route_ = gpu::Route<Side::kQueries>(sweep, tile);
    resume_ = 0;
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE const gpu::Route<Side::kQueries>& route() const { return route_; }
  [[nodiscard]] BLOCKSIEVE_DEVICE gpu::Run queries() const {
    return route_.rows(route_.tile().first, route_.tile().rows);
  }
  [[nodiscard]] BLOCKSIEVE_DEVICE gpu::Run keys() const { return route_.columns(0, kMaxTokens); }
  BLOCKSIEVE_DEVICE Visit operator[](int turn) const { return visits_[turn]; }

  // By all threads. Lists the next visits, between barriers; false, with no barrier, if the walk is over.
  BLOCKSIEVE_DEVICE bool fill(const ChunkRules& rules) {
    if (is_over()) return false;
    int listed = 0;
    do {
      listed = try_chunks(rules, listed);
    } while (listed <= kCapacity && !is_over());
    __syncthreads();
    if (threadIdx.x == 0) {
      if (listed > kCapacity) resume_ = visits_[kCapacity].chunk();
      visits_[std::min(listed, int{kCapacity})] = Visit::none();
    }
    __syncthreads();
    return true;
  }

  // By all threads, with a barrier between this and `mask`, and another before the next call.
  BLOCKSIEVE_DEVICE void prepare_mask(int turn, const ChunkRules& rules) {
    if (visits_[turn].on_edge() && rules.any() && threadIdx.x == 0) [[unlikely]] {
      take_note(note_, rules, visits_[turn].chunk());
    }
  }

  // For a visit on an edge, and a warp's 16 rows of the tile from `row` on.
  BLOCKSIEVE_DEVICE void mask(gpu::Sums<kChunk>& scores, int turn, int row, const ChunkRules& rules,
                              float inverse_scale) const {
    if (rules.any() && visits_[turn].on_edge()) note_.apply(scores, inverse_scale);
    gpu::hide<kChunk>(scores, route_.range(), route_.tile().first + row, {visits_[turn].first_key()}, -INFINITY);
  }

 private:
  // With 48 KiB of tiles, a kibibyte is left to each of two CTAs on the smallest GPUs.
  static constexpr int kCapacity = 176;
  static constexpr int kWarps = kThreads / gpu::kWarp;

  BLOCKSIEVE_DEVICE bool is_over() { return resume_ >= route_.walk().end(); }

  BLOCKSIEVE_DEVICE bool take_note(gpu::ChunkNote& note, const ChunkRules& rules, int chunk) {
    return note.take(rules, rules.head(keys().slab, keys().head), route_.walk(), chunk, 0);
  }

  // Each thread tries one of the next chunks. Gives the new length of the list, with what did not fit.
  BLOCKSIEVE_DEVICE int try_chunks(const ChunkRules& rules, int listed) {
    const uint32_t thread = fresh_thread_index();
    const int chunk = resume_ + static_cast<int>(thread);
    Walk walk = route_.walk();
    walk.seek(chunk);
    const int found = walk.next();
    const bool is_visited = found <= chunk && chunk < walk.end();
    gpu::ChunkNote note;
    const bool on_edge = is_visited && (walk.is_edge(chunk) || (rules.any() && take_note(note, rules, chunk)));
    const uint32_t lanes = gpu::lanes_where(is_visited);
    __syncthreads();
    if (thread % gpu::kWarp == 0) of_warps_[thread / gpu::kWarp] = count_bits(lanes);
    if (thread == kThreads - 1) resume_ = std::max(found, chunk + 1);
    __syncthreads();
    int place = listed + count_bits(lanes & ((1U << thread % gpu::kWarp) - 1));
#pragma unroll
    for (uint32_t warp = 0; warp < kWarps; ++warp) {
      place += warp < thread / gpu::kWarp ? of_warps_[warp] : 0;
      listed += of_warps_[warp];
    }
    if (is_visited && place <= kCapacity) visits_[place] = Visit::of(chunk, on_edge);
    return listed;
  }

  gpu::Route<Side::kQueries> route_;
  gpu::ChunkNote note_;
  int resume_;  // no chunk before this one is still to be listed
  int of_warps_[kWarps];
  Visit visits_[kCapacity + 1];
};

}  // namespace blocksieve::sm80
