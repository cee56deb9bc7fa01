// The warpgroup that attends 64 queries of each task.
#pragma once

#include "cuda/sm90/common/wgmma.cuh"
#include "cuda/sm90/forward/epilogue.cuh"

namespace blocksieve::sm90 {

// Runs through the tasks up to the end of a pass. The first pass is fast. The second is careful, and nearly always
// empty: it has the tasks that failed in the first, and those that are too long for it.
template <typename Config, bool kFast>
class Pass {
  using Queries = gpu::Operand<typename Config::Element, Config::kDim>;
  using Scores = gpu::Sums<Config::kStageKeys>;
  using Weights = gpu::Operand<typename Config::Element, Config::kStageKeys>;
  using Output = gpu::Sums<Config::kDim + gpu::kSumColumns>;

 public:
  BLOCKSIEVE_DEVICE Pass(const Arguments& arguments, Intake<Config>& intake)
      : args_(arguments), intake_(intake), turns_(intake.consumer()) {}

  BLOCKSIEVE_DEVICE void run() {
    Queries queries;
    receive_task(queries);
    while (stages_ != Task::kEnd) {
      if (Config::kSharers > 1 && gpu::any_lane(intake_.task().queries.count <= intake_.consumer() * kConsumerRows)) {
        sit_out();
        receive_task(queries);
      } else if (stages_ == 0) {
        release_task();
        receive_task(queries);
        Output zeros;
        zeros.clear();
        deliver(zeros, {.sound = true});
      } else if constexpr (kFast) {
        attend_chain(queries);
      } else {
        attend_chain_carefully(queries);
      }
    }
    release_task();
  }

 private:
  // Attends the current task and all that are chained to it. With each stage's scores it starts the product of the
  // stage before, so that the tensor cores get both in one turn.
  BLOCKSIEVE_DEVICE void attend_chain(Queries& queries) {
    Scores scores;
    score<0>(intake_.await_slot(), scores, queries, [] {});
    bool chained = false;
    do {
      gpu::FixedReference<typename Config::Element> softmax(args_.scale.magnitude);
      Weights weights;
      Output out;
      int values = 0;
      const auto weigh = [&] {
        values = intake_.await_slot();
        start_weighing(out, weights, intake_.matrix(values));
      };
      const auto finish_weighing = [&] {
        await_product<0>(out);
        intake_.release_slot(values);
      };

      softmax.start(scores);
      out.clear();
      softmax.settle(scores, weights, out, counted_);
      release_task();
#pragma unroll 1
      for (int stage = 1; stage < stages_; ++stage) {
        score<1>(intake_.await_slot(), scores, queries, weigh);
        softmax.update(scores);
        wgmma::pin(scores);
        finish_weighing();
        softmax.settle(scores, weights, out, counted_);
      }
      receive_task(queries);
      chained = gpu::any_lane(intake_.task().chained);
      if (chained) {
        score<1>(intake_.await_slot(), scores, queries, weigh);
        finish_weighing();
      } else {
        weigh();
        finish_weighing();
      }
      deliver(out, softmax.finish(out));
    } while (chained);
  }

  // One product at a time, and each stage's apart from the output: see kLongestFastRow.
  BLOCKSIEVE_DEVICE void attend_chain_carefully(Queries& queries) {
    int keys = intake_.await_slot();
    bool chained = false;
    do {
      gpu::RunningMaximum<typename Config::Element> softmax;
      Output out;
      out.clear();
#pragma unroll 1
      for (int stage = 0, last = stages_ - 1; stage <= last; ++stage) {
        Scores scores;
        Weights weights;
        scores.clear();
        score<0>(keys, scores, queries, [] {});
        float factor[2];
        softmax.take(scores, args_.scale.magnitude, weights, factor, counted_);
        out.scale_rows(factor);
        if (stage == 0) release_task();
        if (stage == last) {
          receive_task(queries);
          chained = gpu::any_lane(intake_.task().chained);
        }
        if (stage < last || chained) keys = intake_.await_slot();
        const int values = intake_.await_slot();
        Output part;
        part.clear();
        start_weighing(part, weights, intake_.matrix(values));
        await_product<0>(part);
        intake_.release_slot(values);
        out.add(part);
      }
      deliver(out, softmax.finish(out, args_.scale.magnitude));
    } while (chained);
  }

  // Gives the scores of the keys in a slot. `start_later` starts `kLater` more products in the same turn, which are
  // left running.
  template <int kLater, typename Start>
  BLOCKSIEVE_DEVICE void score(int keys, Scores& scores, const Queries& queries, const Start& start_later) {
    const bool on_edge = intake_.edge(keys).kinds != 0;
    if constexpr (kFast) turns_.take();
    start_scores(scores, queries, intake_.matrix(keys));
    start_later();
    if constexpr (kFast) turns_.pass();
    await_product<kLater>(scores);
    counted_ = is_given(args_.lse) ? gpu::Counted::kAll : gpu::Counted::kNone;
    if (gpu::any_lane(on_edge)) [[unlikely]] {
      const auto& edge = intake_.edge(keys);
      if (gpu::any_lane((edge.kinds & edge.kLastPooled) != 0)) counted_ = gpu::Counted::kLast;
      if (gpu::any_lane((edge.kinds & edge.kAllPooled) != 0)) counted_ = gpu::Counted::kAll;
      if (gpu::any_lane((edge.kinds & 1) != 0)) edge.notes[0].apply(scores, args_.scale.inverse);
      if constexpr (Config::kStageChunks > 1) {
        if (gpu::any_lane((edge.kinds & 2) != 0)) edge.notes[1].template apply<kChunk>(scores, args_.scale.inverse);
      }
      if (gpu::any_lane((edge.kinds & edge.kOfRange) != 0)) hide_keys(scores, edge);
    }
    intake_.release_slot(keys);
  }

  BLOCKSIEVE_DEVICE void hide_keys(Scores& scores, const Edge<Config::kStageChunks>& edge) const {
    const int first_query = intake_.task().first_query + intake_.warp_in_tile() * gpu::kWarpRows;
    const KeyRange range = intake_.range();
    gpu::hide<kChunk>(scores, range, first_query, edge.chunks[0], -INFINITY);
    if constexpr (Config::kStageChunks > 1)
      gpu::hide<kChunk, kChunk>(scores, range, first_query, edge.chunks[1], -INFINITY);
  }

  // A task of 64 rows or fewer has none for the second consumer, which only keeps the ring and the turns going.
  BLOCKSIEVE_DEVICE void sit_out() {
    release_task();
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) {
      intake_.release_slot(intake_.await_slot());
      if constexpr (kFast) {
        turns_.take();
        turns_.pass();
      }
      intake_.release_slot(intake_.await_slot());
    }
  }

  // Stores the task before the current one.
  BLOCKSIEVE_DEVICE void deliver(Output& out, const gpu::RowTotals& totals) {
    const Task& done = intake_.task_before();
    const int warp = intake_.warp_in_tile();
    Queries rows;
    totals.normalise(out, rows);
    if (kFast && gpu::any_lane(!totals.sound || !rows.is_finite())) [[unlikely]] {
      list_failure(args_.plan, done.job, warp, intake_.signals().first_failed);
    } else if (gpu::any_lane((done.warps >> warp & 1) != 0)) {
      store_rows(args_, done.queries, warp, rows, totals, intake_.rows());
    }
  }

  // Takes the queries out of their buffer at once, because the task before is about to be stored through it.
  BLOCKSIEVE_DEVICE void receive_task(Queries& queries) {
    intake_.await_task();
    stages_ = gpu::uniform(intake_.task().stages);
    intake_.rows().read(intake_.warp_in_tile() * gpu::kWarpRows, queries);
    if (args_.scale.sign <= 0) [[unlikely]] {
      constexpr uint32_t kSignBits = 0x80008000;
#pragma unroll
      for (int i = 0; i < Queries::kSize; ++i) queries.at[i] = args_.scale.sign == 0 ? 0 : queries.at[i] ^ kSignBits;
    }
    // Rows past the tile may be another sequence's, and must not send this one to the careful pass.
    if (const int rows = intake_.task().queries.count - intake_.warp_in_tile() * gpu::kWarpRows;
        gpu::any_lane(rows < gpu::kWarpRows)) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < Queries::kSize; ++i) queries.at[i] = gpu::row_in_warp(i % 2) < rows ? queries.at[i] : 0;
    }
    wgmma::pin(queries);
  }

  BLOCKSIEVE_DEVICE void release_task() {
    await_stored_rows();
    intake_.release_task();
  }

  const Arguments& args_;
  Intake<Config>& intake_;
  Turns turns_;
  int stages_ = 0;                              // of the current task
  gpu::Counted counted_ = gpu::Counted::kNone;  // of the latest scores
};

template <typename Config>
BLOCKSIEVE_DEVICE void consume(const Arguments& arguments, ForwardMemory<Config>& shared, int warp) {
  Intake<Config> intake(shared, warp);
  const Turns turns(intake.consumer());
  if (intake.consumer() == 1) turns.pass();
  Pass<Config, true>(arguments, intake).run();
  if constexpr (Config::kPipelines > 1) turns.finish(shared.finished);
  Pass<Config, false>(arguments, intake).run();
}

}  // namespace blocksieve::sm90
