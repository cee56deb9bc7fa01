// The one thread that feeds a pipeline of the backward pass.
#pragma once

#include "cuda/sm90/backward/pipeline.cuh"

namespace blocksieve::sm90 {

template <typename Config>
class BackwardProducer {
  static constexpr Side kSide = Config::kSide;
  static constexpr uint32_t kChunkBytes = Chunks<Config, 1>::kChunkBytes;
  using Route = gpu::Route<kSide>;

 public:
  BLOCKSIEVE_DEVICE BackwardProducer(const BackwardArguments& arguments, BackwardMemory<Config>& shared, int pipeline)
      : args_(arguments),
        matrices_(shared.matrices[pipeline]),
        signals_(shared.signals[pipeline]),
        pipeline_(pipeline) {}

  // The kernel for queries needs nothing of the one for keys, and takes over each SM as that leaves it. It cannot start
  // before the plans are there, and must not end before the other has.
  BLOCKSIEVE_DEVICE void run() {
    if constexpr (Config::kOfKeys) {
      cudaGridDependencySynchronize();
      cudaTriggerProgrammaticLaunchCompletion();
    }
    const Plan& plan = args_.plan;
    for (int job = static_cast<int>(pipeline_ * gridDim.x + blockIdx.x); job < plan.tiles;
         job = atomicAdd(&plan.queue->next, 1)) {
      feed(plan.jobs[job]);
    }
    signals_.first[announce(Note<kSide>::kEnd, 0)].fill(0);
    if constexpr (!Config::kOfKeys) cudaGridDependencySynchronize();
  }

 private:
  BLOCKSIEVE_DEVICE void feed(const Job job) {
    const gpu::Sweep& sweep = args_.plan.sweep;
    const Tiling::Tile tile = sweep.tiling.tile(job.tile);
    if (tile.rows == 0) return;
    if (job.chunks() == 0) {
      signals_.first[announce(0, job.tile)].fill(0);
      return;
    }
    Route& route = signals_.route;
    route = Route(sweep, tile);
#pragma unroll 1
    for (int row = 0; row < Config::kRows; row += kChunk) {
      const gpu::Run rows = route.rows(tile.first + row, kChunk);
      const int chunk = (tile.first + (row < tile.rows ? row : 0)) / kChunk;
      const int slot = announce(job.chunks(), job.tile);
      signals_.notes[slot].rows = rows.count;
      start_loading_rows(matrices_.first[slot], 0, rows, fill_first<!Config::kOfKeys>(slot, route, chunk));
      if constexpr (!Config::kOfKeys) {
        const int second = claim_second();
        start_loading_rows(matrices_.second[second], 1, rows, signals_.second[second].fill(kChunkBytes));
      }
    }
    for (int step = 0; step < job.chunks(); ++step) {
      // The route is not trusted to match the plan's count: a caller's race on the mask must not hang the GPU.
      const int chunk = std::max(route.next(sweep), 0);
      const gpu::Run columns = route.columns(chunk * kChunk, kChunk);
      const bool on_edge = route.walk().is_edge(chunk);
      const int slot = claim_first();
      Note<kSide>& note = signals_.notes[slot];
      if constexpr (Config::kSumsDq) note.query_chunk = args_.statistics.first_entry(route) + chunk;
      note.on_edge = on_edge;
      if (on_edge) {
        note.first_row = route.tile().first;
        note.columns = {chunk * kChunk, kChunk - columns.count};
        note.range = route.range();
      }
      start_loading_columns(matrices_.first[slot], 0, columns, fill_first<Config::kOfKeys>(slot, route, chunk));
      const int second = claim_second();
      start_loading_columns(matrices_.second[second], 1, columns, signals_.second[second].fill(kChunkBytes));
      // As late as they are needed, since their place is in use until the task before has ended.
      if (Config::kOfKeys && step == 0) load_values(route);
    }
  }

  BLOCKSIEVE_DEVICE int claim_first() {
    const auto [slot, parity] = first_.take();
    signals_.first[slot].await_release(parity);
    return slot;
  }

  BLOCKSIEVE_DEVICE int announce(int steps, int tile) {
    const int slot = claim_first();
    signals_.notes[slot].steps = steps;
    signals_.notes[slot].tile = tile;
    return slot;
  }

  // Handover::fill, which for a chunk of queries also starts loading their statistics.
  template <bool kHasQueries>
  BLOCKSIEVE_DEVICE uint64_t* fill_first(int slot, const Route& route, int chunk) {
    constexpr uint32_t kStatisticsBytes = kHasQueries ? sizeof(gpu::Statistics) : 0;
    uint64_t* const filled = signals_.first[slot].fill(kChunkBytes + kStatisticsBytes);
    if constexpr (kHasQueries) {
      const gpu::Statistics* const entry = args_.statistics.entries + args_.statistics.first_entry(route) + chunk;
      ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, &signals_.statistics[slot], entry,
                         uint32_t{kStatisticsBytes}, filled);
    }
    return filled;
  }

  BLOCKSIEVE_DEVICE int claim_second() {
    const auto [slot, parity] = second_.take();
    signals_.second[slot].await_release(parity);
    return slot;
  }

  BLOCKSIEVE_DEVICE void start_loading_rows(const Matrix& to, int tensor, const gpu::Run& run, uint64_t* filled) const {
    to.start_loading_rows<Config::kPanels>(args_.rows[tensor], run, filled);
  }

  BLOCKSIEVE_DEVICE void start_loading_columns(const Matrix& to, int tensor, const gpu::Run& run,
                                               uint64_t* filled) const {
    to.start_loading_chunk<Config::kPanels>(0, args_.columns[tensor], run, filled);
  }

  BLOCKSIEVE_DEVICE void load_values(const Route& route) {
    signals_.values.await_release(values_.take().parity);
    uint64_t* const filled = signals_.values.fill(Config::kSharers * kChunkBytes);
#pragma unroll
    for (int i = 0; i < Config::kSharers; ++i) {
      const gpu::Run rows = route.rows(route.tile().first + i * kChunk, kChunk);
      start_loading_rows(matrices_.values[i], 1, rows, filled);
    }
  }

  const BackwardArguments& args_;
  BackwardMemory<Config>::Matrices& matrices_;
  BackwardSignals<Config>& signals_;
  int pipeline_;
  Cursor<Config::kFirstSlots> first_;
  Cursor<Config::kSecondSlots> second_;
  Cursor<1> values_;
};

}  // namespace blocksieve::sm90
