// The warpgroup that attends 64 queries of each task.
#pragma once

#include "cuda/sm90/output.cuh"
#include "cuda/sm90/wgmma.cuh"

namespace blocksieve::sm90 {

template <typename Config>
class Consumer {
  using Element = Config::Element;
  using Slot = Cursor<Config::kSlots>;

 public:
  // `warp` counts over both consumers.
  BLOCKSIEVE_DEVICE Consumer(const Arguments& arguments, SharedMemory<Config>& shared, int warp)
      : args_(arguments),
        shared_(shared),
        consumer_(warp / kConsumerWarps),
        pipeline_(Config::kPipelines == 1 ? 0 : consumer_),
        warp_(warp % (Config::kSharers * kConsumerWarps)),
        signals_(shared.signals[pipeline_]),
        turns_(consumer_) {}

  // The second pass has only the tasks in which the first one overflowed, and nearly always none.
  BLOCKSIEVE_DEVICE void run() {
    run_pass<gpu::FixedReference<Element>, Config::kTurns>();
    if constexpr (Config::kPipelines > 1 && Config::kTurns) turns_.finish(shared_.finished);
    run_pass<gpu::RunningMaximum<Element>, false>();
  }

 private:
  template <typename Softmax, bool kInTurns>
  BLOCKSIEVE_DEVICE void run_pass() {
    receive_task();
    while (stages_ != Task::kEnd) {
      if (Config::kSharers > 1 && gpu::uniform(task().tile.rows) <= consumer_ * kConsumerRows) {
        sit_out<kInTurns>();
      } else if (stages_ == 0) {
        release_task();
        receive_task();
        out_ = {};
        deliver<false>({});
      } else {
        attend_chain<Softmax, kInTurns>();
      }
    }
    release_task();
  }

  // Attends the current task and all that are chained to it.
  template <typename Softmax, bool kInTurns>
  BLOCKSIEVE_DEVICE void attend_chain() {
    score<kInTurns>();
    bool chained = false;
    do {
      Softmax softmax(args_.scale);
      softmax.start(scores_);
      out_ = {};
      softmax.settle(scores_, weights_, out_);
      release_task();
#pragma unroll 1
      for (int stage = 1; stage < stages_; ++stage) {
        const Slot values = score_and_start_weighing<kInTurns>();
        softmax.update(scores_);
        wgmma::pin(scores_);
#ifdef X_LATE
        if (X_LATE) { while (args_.scale_sign > 5 + __float_as_int(scores_.at[scores_.kSize - 1]) * (args_.scale_sign >> 2 & args_.scale_sign >> 3 & 0) + stage) asm volatile("nanosleep.u32 1;"); }
#endif
        finish_weighing(values);
        softmax.settle(scores_, weights_, out_);
      }
      receive_task();
      chained = gpu::any_lane(task().chained);
      if (chained) {
        finish_weighing(score_and_start_weighing<kInTurns>());
      } else {
        finish_weighing(weigh());
      }
      deliver<Softmax::kCanFail>(softmax.finish());
    } while (chained);
  }

  // A task of 64 rows or fewer has none for the second consumer, which only keeps the ring and the turns going.
  template <bool kInTurns>
  BLOCKSIEVE_DEVICE void sit_out() {
    release_task();
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) {
      signals_.slots[await_slot().index].release();
      if constexpr (kInTurns) {
        turns_.take();
        turns_.pass();
      }
      signals_.slots[await_slot().index].release();
    }
    receive_task();
  }

  template <bool kInTurns>
  BLOCKSIEVE_DEVICE void score() {
    const Slot keys = await_slot();
    const bool on_edge = signals_.edges[keys.index].present;
    if constexpr (kInTurns) turns_.take();
    start_scores(scores_, queries_, shared_.slots[pipeline_][keys.index]);
    if constexpr (kInTurns) turns_.pass();
    await_product<0>(scores_);
    finish_scores(keys, on_edge);
  }

  // Gives this stage's scores, and leaves the product of the last stage's weights and values running.
  template <bool kInTurns>
  BLOCKSIEVE_DEVICE Slot score_and_start_weighing() {
    const Slot keys = await_slot();
    const bool on_edge = signals_.edges[keys.index].present;
    if constexpr (kInTurns) turns_.take();
    start_scores(scores_, queries_, shared_.slots[pipeline_][keys.index]);
    const Slot values = weigh();
    if constexpr (kInTurns) turns_.pass();
    await_product<1>(scores_);
    finish_scores(keys, on_edge);
    return values;
  }

  BLOCKSIEVE_DEVICE void finish_scores(const Slot& keys, bool on_edge) {
    if (gpu::any_lane(on_edge)) [[unlikely]] {
      hide_keys(signals_.edges[keys.index]);
    }
    signals_.slots[keys.index].release();
  }

  BLOCKSIEVE_DEVICE Slot weigh() {
    const Slot values = await_slot();
    start_weighing(out_, weights_, shared_.slots[pipeline_][values.index]);
    return values;
  }

  BLOCKSIEVE_DEVICE void finish_weighing(const Slot& values) {
    await_product<0>(out_);
    signals_.slots[values.index].release();
  }

  BLOCKSIEVE_DEVICE void hide_keys(const Edge<Config::kStageChunks>& edge) {
    constexpr int kPerChunk = gpu::Sums<kChunk>::kSize;
#pragma unroll
    for (int chunk = 0; chunk < Config::kStageChunks; ++chunk) {
      // A short chunk has its keys at the end: see map_chunks.
      const int first_column = kChunk - edge.range.readable(edge.first_key[chunk], kChunk);
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int query = edge.first_query + warp_ * gpu::kWarpRows + gpu::row_in_warp(side);
        const uint32_t seen = std::max(edge.range.end(query) - edge.first_key[chunk], 0);
#pragma unroll
        for (int i = 0; i < kPerChunk; ++i) {
          if (scores_.side(i) == side && static_cast<uint32_t>(scores_.column(i) - first_column) >= seen) {
            scores_.at[chunk * kPerChunk + i] = -INFINITY;
          }
        }
      }
    }
  }

  // Stores the task before the current one.
  template <bool kCanFail>
  BLOCKSIEVE_DEVICE void deliver(const gpu::RowTotals& totals) {
    const Task& done = signals_.tasks[tasks_ % 2];
    out_.scale_rows({totals.inverse(0), totals.inverse(1)});
    gpu::Operand<Element, Config::kDim> rows;
    rows.round_from(out_);
    if (kCanFail && gpu::any_lane(!totals.sound || !rows.is_finite())) [[unlikely]] {
      list_failure(args_.plan, done.job, warp_, signals_.first_failed);
    } else if (gpu::any_lane((done.warps >> warp_ & 1) != 0)) {
      store_rows(args_, done.tile, warp_, rows, totals, shared_.rows[consumer_]);
    }
  }

  // Takes the queries out of their buffer at once, because the task before is about to be stored through it.
  BLOCKSIEVE_DEVICE void receive_task() {
    signals_.task.await_fill(tasks_++ % 2);
    stages_ = gpu::uniform(task().stages);
    shared_.rows[consumer_].read(warp_ % kConsumerWarps * gpu::kWarpRows, queries_);
    if (args_.scale_sign <= 0) [[unlikely]] {
      constexpr uint32_t kSignBits = 0x80008000;
#pragma unroll
      for (uint32_t& pair : queries_.at) pair = args_.scale_sign == 0 ? 0 : pair ^ kSignBits;
    }
    wgmma::pin(queries_);
  }

  BLOCKSIEVE_DEVICE void release_task() {
    await_stored_rows();
    signals_.task.release();
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE const Task& task() const { return signals_.tasks[(tasks_ - 1) % 2]; }

  BLOCKSIEVE_DEVICE Slot await_slot() {
    const Slot slot = ring_.take();
    signals_.slots[slot.index].await_fill(slot.parity);
    return slot;
  }

  const Arguments& args_;
  SharedMemory<Config>& shared_;
  int consumer_;
  int pipeline_;
  int warp_;  // within a tile
  Signals<Config>& signals_;
  Turns turns_;
  Slot ring_;
  uint32_t tasks_ = 0;  // received so far
  int stages_ = 0;      // of the current task

  gpu::Operand<Element, Config::kDim> queries_;
  gpu::Sums<Config::kKeys> scores_;
  gpu::Operand<Element, Config::kKeys> weights_;
  gpu::Sums<Config::kDim> out_;
};

}  // namespace blocksieve::sm90
