// The one thread that feeds a pipeline of the backward pass.
#pragma once

#include "cuda/runtime/kernel.cuh"
#include "cuda/sm90/backward/pipeline.cuh"

namespace blocksieve::sm90 {

template <typename Config>
class BackwardProducer {
  static constexpr Side kSide = Config::kSide;
  static constexpr uint32_t kChunkBytes = Chunks<Config, 1>::kChunkBytes;
  static constexpr uint32_t kStatisticsBytes = sizeof(gpu::Statistics);
  using Route = gpu::Route<kSide>;

 public:
  BLOCKSIEVE_DEVICE BackwardProducer(const BackwardArguments& arguments, BackwardMemory<Config>& shared, int pipeline)
      : args_(arguments),
        matrices_(shared.matrices[pipeline]),
        control_(shared.control[pipeline]),
        pipeline_(pipeline) {}

  // The kernel for queries needs nothing of the one for keys, and takes over each SM as that leaves it. It cannot start
  // before the plans are there, and must not end before the other has.
  BLOCKSIEVE_DEVICE void run() {
    if constexpr (Config::kOfKeys) gpu::wait_for_earlier_kernels();
    const Plan& plan = args_.plan;
    for (int job = static_cast<int>(pipeline_ * gridDim.x + blockIdx.x); job < plan.tiles;
         job = plan.is_implicit() ? job + plan.workers : atomicAdd(&plan.queue->next, 1)) {
      load_task(plan.is_implicit() ? Job::of(job, 0, Part::kWhole) : plan.jobs[job]);
    }
    control_.first[begin_task(ChunkInfo<kSide>::kEnd, 0)].expect_bytes(0);
    if constexpr (!Config::kOfKeys) gpu::wait_for_earlier_kernels();
  }

 private:
  BLOCKSIEVE_DEVICE void load_task(Job job) {
    const gpu::Sweep& sweep = args_.plan.sweep;
    const Tiling::Tile tile = sweep.tiling.tile(job.tile);
    if (tile.rows == 0) return;
    Route& route = control_.route;
    route = Route(sweep, tile);
    if (args_.plan.is_implicit()) job = Job::of(job.tile, route.walk().count_unmasked(), Part::kWhole);
    if (job.chunks() == 0) {
      control_.first[begin_task(0, job.tile)].expect_bytes(0);
      return;
    }
    if constexpr (Config::kIsWide) {
      const int slot = begin_task(job.chunks(), job.tile);
      control_.infos[slot].rows = tile.rows;
      control_.first[slot].expect_bytes(0);
    }
#pragma unroll 1
    for (int row = 0; !Config::kIsWide && row < Config::kRows; row += kChunk) {
      const gpu::Run rows = route.rows(tile.first + row, kChunk);
      const int chunk = (tile.first + (row < tile.rows ? row : 0)) / kChunk;
      const int slot = begin_task(job.chunks(), job.tile);
      control_.infos[slot].rows = rows.count;
      start_loading_rows(matrices_.first[slot], 0, rows, expect_first<!Config::kOfKeys>(slot, route, chunk));
      if constexpr (!Config::kOfKeys) {
        const int second = acquire_second();
        start_loading_rows(matrices_.second[second], 1, rows, control_.second[second].expect_bytes(kChunkBytes));
      }
    }
    for (int step = 0; step < job.chunks(); ++step) {
      // The route is not trusted to match the plan's count: a caller's race on the mask must not hang the GPU.
      const int chunk = std::max(route.next(sweep), 0);
      const gpu::Run columns = route.columns(chunk * kChunk, kChunk);
      const bool on_edge = route.walk().is_edge(chunk);
      const int slot = acquire_first();
      ChunkInfo<kSide>& info = control_.infos[slot];
      if constexpr (Config::kSumsDq) info.query_chunk = args_.statistics.first_entry(route) + chunk;
      info.on_edge = on_edge;
      if constexpr (Config::kModifies) {
        info.batch = route.tile().batch;
        info.query_head = route.query_head();
      }
      if (on_edge || Config::kModifies) {
        info.first_row = route.tile().first;
        info.columns = {chunk * kChunk, kChunk - columns.count};
        if (on_edge) info.range = route.range();
      }
      start_loading_columns(matrices_.first[slot], 0, columns, expect_first<Config::kOfKeys>(slot, route, chunk));
      const int second = acquire_second();
      start_loading_columns(matrices_.second[second], 1, columns, control_.second[second].expect_bytes(kChunkBytes));
      // As late as they are needed, since their place is in use until the task before has ended.
      if ((Config::kOfKeys || Config::kIsWide) && step == 0) load_own_rows(route);
    }
  }

  BLOCKSIEVE_DEVICE int acquire_first() {
    const auto [slot, phase] = first_.advance();
    control_.first[slot].wait_empty(phase);
    return slot;
  }

  BLOCKSIEVE_DEVICE int begin_task(int steps, int tile) {
    const int slot = acquire_first();
    control_.infos[slot].steps = steps;
    control_.infos[slot].tile = tile;
    return slot;
  }

  // StageBarriers::expect_bytes, which for a chunk of queries also starts loading their statistics.
  template <bool kHasQueries>
  BLOCKSIEVE_DEVICE uint64_t* expect_first(int slot, const Route& route, int chunk) {
    uint64_t* const full = control_.first[slot].expect_bytes(kChunkBytes + (kHasQueries ? kStatisticsBytes : 0));
    if constexpr (kHasQueries) start_loading_statistics(slot, route, chunk, full);
    return full;
  }

  BLOCKSIEVE_DEVICE void start_loading_statistics(int slot, const Route& route, int chunk, uint64_t* full) const {
    const gpu::Statistics* const entry = args_.statistics.entries + args_.statistics.first_entry(route) + chunk;
    ptx::cp_async_bulk(ptx::space_cluster, ptx::space_global, &control_.statistics[slot], entry,
                       uint32_t{kStatisticsBytes}, full);
  }

  BLOCKSIEVE_DEVICE int acquire_second() {
    const auto [slot, phase] = second_.advance();
    control_.second[slot].wait_empty(phase);
    return slot;
  }

  BLOCKSIEVE_DEVICE void start_loading_rows(const Matrix& to, int tensor, const gpu::Run& run, uint64_t* full) const {
    to.start_loading_rows<Config::kPanels>(args_.rows[tensor], run, full);
  }

  BLOCKSIEVE_DEVICE void start_loading_columns(const Matrix& to, int tensor, const gpu::Run& run,
                                               uint64_t* full) const {
    to.start_loading_chunk<Config::kPanels>(0, args_.columns[tensor], run, full);
  }

  // Those of the second tensor come first.
  BLOCKSIEVE_DEVICE void load_own_rows(const Route& route) {
    constexpr int kChunks = Config::kRows / kChunk;
    control_.own.wait_empty(own_.advance().phase);
    uint64_t* const full = control_.own.expect_bytes(
        kChunks * (Config::kOwnTensors * kChunkBytes + (Config::kOfKeys ? 0 : kStatisticsBytes)));
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const int first = route.tile().first + i * kChunk;
      const gpu::Run rows = route.rows(first, kChunk);
#pragma unroll
      for (int own = 0; own < Config::kOwnTensors; ++own) {
        start_loading_rows(matrices_.own[own * kChunks + i], 1 - own, rows, full);
      }
      if constexpr (!Config::kOfKeys) {
        start_loading_statistics(i, route, (rows.count > 0 ? first : route.tile().first) / kChunk, full);
      }
    }
  }

  const BackwardArguments& args_;
  BackwardMemory<Config>::Matrices& matrices_;
  BackwardControl<Config>& control_;
  int pipeline_;
  PipelineState<Config::kFirstSlots> first_;
  PipelineState<Config::kSecondSlots> second_;
  PipelineState<1> own_;
};

}  // namespace blocksieve::sm90
