// The warpgroup that attends 64 queries of each task. forward.cu has the schedule.
#pragma once

#include "cuda/common/modifiers.cuh"
#include "cuda/sm90/common/wgmma.cuh"
#include "cuda/sm90/forward/carry.cuh"
#include "cuda/sm90/forward/config.cuh"
#include "cuda/sm90/forward/epilogue.cuh"
#include "cuda/sm90/forward/tilt.cuh"

namespace blocksieve::sm90 {

// Runs through the tasks up to the end of a pass. The first pass is fast. The second is careful, and nearly always
// empty: it has the tasks that failed in the first.
template <typename Config, bool kFast>
class Consumer {
  using Queries = gpu::Operand<typename Config::Element, Config::kDim>;
  using Scores = gpu::Accumulator<Config::kStageKeys>;
  using Weights = gpu::Operand<typename Config::Element, Config::kStageKeys>;
  using Output = gpu::Accumulator<Config::kDim + (Config::kDrops ? 0 : gpu::kSumColumns)>;
  using Carry = sm90::Carry<Config>;
  using Tilt = sm90::Tilt<typename Config::Element, Config::kDim>;

 public:
  BLOCKSIEVE_DEVICE Consumer(const Arguments& arguments, ConsumerState<Config>& state)
      : args_(arguments), state_(state), ping_pong_(state.consumer()) {}

  BLOCKSIEVE_DEVICE void run() {
    Queries queries;
    receive_task(queries);
    while (stages_ != Task::kEnd) {
      if (Config::kPipelineConsumers > 1 &&
          gpu::any_lane(state_.task().queries.count <= state_.consumer() * kConsumerRows)) {
        skip_task();
        receive_task(queries);
      } else if (stages_ == 0) {
        // The tile sees no key.
        release_task();
        receive_task(queries);
        Output zeros;
        zeros.clear();
        epilogue(zeros, {.in_range = true});
      } else if constexpr (kFast) {
        mainloop(queries);
      } else {
        careful_mainloop(queries);
      }
    }
    release_task();
  }

 private:
  // Attends the current task and all that are chained to it. With each stage's scores it starts the product of the
  // stage before, so that the tensor cores get both in one turn.
  BLOCKSIEVE_DEVICE void mainloop(Queries& queries) {
    // S0 = Q K0^T
    Scores scores;
    qk<0>(state_.wait_slot(), scores, queries, [] {});
    bool chained = false;
    do {
      gpu::FixedMaxSoftmax<typename Config::Element> softmax(args_.scale.magnitude);
      Weights weights;
      Output out;
      int values = 0;
      const auto start_pv = [&] {
        values = state_.wait_slot();
        start_gemm_nn(out, weights, state_.tiles().slot(values));
      };
      const auto finish_pv = [&] {
        wait_gemm<0>(out);
        state_.release_slot(values);
      };

      // m = max S0, P0 = exp2(scale S0 - m)
      softmax.start(scores);
      count_and_drop(scores, softmax);
      out.clear();
      softmax.round_weights(scores, weights, out, counted_);
      release_task();
#pragma unroll 1
      for (int stage = 1; stage < stages_; ++stage) {
        // Sj = Q Kj^T, and behind it O += P(j-1) V(j-1)
        // Pj = exp2(scale Sj - m), in floats until that product has let go of the weights
        if constexpr (Config::kIsVideo) {
          weigh_video_stage(scores, queries, softmax, start_pv);
        } else {
          qk<1>(state_.wait_slot(), scores, queries, start_pv);
          softmax.update(scores);
          count_and_drop(scores, softmax);
        }
        wgmma::pin(scores);
        finish_pv();
        softmax.round_weights(scores, weights, out, counted_);
        if (Carry::ends_segment(stage)) [[unlikely]] {
          Carry(args_).pass_on(stage, out, softmax.reference(), 1);
          scores.clear();  // so their registers were free
        }
      }
      if (Carry::is_needed(stages_)) [[unlikely]] {
        Carry(args_).add_to(out, softmax.reference(), 1);
        scores.clear();
      }
      if constexpr (Config::kIsVideo) {
        if (tilts()) {
          // U = Q slope, and behind it O += P V for the last stage
          multiply_slope<1>(state_.wait_slot(), scores, queries, start_pv);
          Tilt tilt(args_, state_.task(), 1);
          tilt.aim(scores, softmax.pooled_sums());
          finish_pv();
          tilt.add(out, scores);
        } else {
          start_pv();
          finish_pv();
        }
        receive_task(queries);
        epilogue(out, softmax.finish(out));
        return;
      }
      receive_task(queries);
      chained = Config::kChainsTasks && gpu::any_lane(state_.task().chained);
      // O += P V for the last stage, with the next task's S0 = Q K0^T if that is chained
      if (chained) {
        qk<1>(state_.wait_slot(), scores, queries, start_pv);
        finish_pv();
      } else {
        start_pv();
        finish_pv();
      }
      // out = O / l
      epilogue(out, softmax.template finish<Config::kDrops>(out));
    } while (chained);
  }

  // One product at a time, and each stage's apart from the output: see longest_segment.
  BLOCKSIEVE_DEVICE void careful_mainloop(Queries& queries) {
    int keys = state_.wait_slot();
    bool chained = false;
    do {
      gpu::OnlineSoftmax<typename Config::Element> softmax;
      Output out;
      out.clear();
#pragma unroll 1
      for (int stage = 0, last = stages_ - 1; stage <= last; ++stage) {
        Scores scores;
        Weights weights;
        // S = Q K^T
        scores.clear();
        qk<0>(keys, scores, queries, [] {});
        // m = max(m, max S), P = exp2(scale (S - m)), O *= exp2(scale (m before - m))
        float factor[2];
        softmax.update(scores, args_.scale.magnitude, factor, Config::kDrops ? gpu::Counted::kAll : counted_);
        if constexpr (Config::kDrops) drop(scores);
        weights.round_from(scores);
        out.scale_rows(factor);
        if (stage == 0) release_task();
        if (stage == last && !Config::kIsVideo) {
          receive_task(queries);
          chained = Config::kChainsTasks && gpu::any_lane(state_.task().chained);
        }
        if (stage < last || chained || tilts()) keys = state_.wait_slot();
        // O += P V
        const int values = state_.wait_slot();
        Output part;
        part.clear();
        start_gemm_nn(part, weights, state_.tiles().slot(values));
        wait_gemm<0>(part);
        state_.release_slot(values);
        out.add(part);
      }
      const gpu::RowTotals totals = softmax.finish(out, args_.scale.magnitude);
      if constexpr (Config::kIsVideo) {
        if (tilts()) {
          // U = Q slope
          Scores products;
          products.clear();
          multiply_slope<0>(keys, products, queries, [] {});
          Tilt tilt(args_, state_.task(), 1);
          tilt.aim(products, {totals.pooled_sum[0], totals.pooled_sum[1]});
          tilt.add_within_range(out, products, totals.sum);
        }
        receive_task(queries);
      }
      // out = O / l
      epilogue(out, totals);
    } while (chained);
  }

  // S = Q K^T for the keys in a slot, with -inf where one is hidden. `start_later` starts `kLater` more products in the
  // same turn, which are left running.
  template <int kLater, typename Start>
  BLOCKSIEVE_DEVICE void qk(int keys, Scores& scores, const Queries& queries, const Start& start_later) {
    const bool on_edge = state_.mask(keys).flags != 0;
    if constexpr (kFast) ping_pong_.wait_turn();
    start_gemm_nt(scores, queries, state_.tiles().slot(keys));
    start_later();
    if constexpr (kFast) ping_pong_.pass_turn();
    if constexpr (Config::kDrops) draw(state_.mask(keys));
    wait_gemm<kLater>(scores);
    counted_ = !Config::kIsVideo && !Config::kDrops && is_given(args_.lse) ? gpu::Counted::kAll : gpu::Counted::kNone;
    if (gpu::any_lane(on_edge)) [[unlikely]] {
      const auto& mask = state_.mask(keys);
      if constexpr (Config::kIsVideo) {
        if (gpu::any_lane((mask.flags & mask.kLastPooled) != 0)) counted_ = gpu::Counted::kLast;
        if (gpu::any_lane((mask.flags & mask.kFirstPooled) != 0))
          counted_ = counted_ == gpu::Counted::kLast ? gpu::Counted::kAll : gpu::Counted::kFirst;
      }
      if (gpu::any_lane((mask.flags & 1) != 0)) mask.chunk_masks[0].apply(scores, args_.scale.inverse);
      if constexpr (Config::kStageChunks > 1) {
        if (gpu::any_lane((mask.flags & 2) != 0))
          mask.chunk_masks[1].template apply<kChunk>(scores, args_.scale.inverse);
      }
      if (!Config::kIsVideo && gpu::any_lane((mask.flags & mask.kOnEdge) != 0)) state_.mask_edges(scores, mask);
    }
    state_.release_slot(keys);
  }

  template <typename Softmax>
  BLOCKSIEVE_DEVICE void count_and_drop(Scores& weights, Softmax& softmax) const {
    if constexpr (Config::kDrops) {
      softmax.count(weights);
      drop(weights);
    }
  }

  BLOCKSIEVE_DEVICE void draw(const StageMask<Config::kStageChunks>& mask) {
    const Dropout dropout = state_.control().dropouts[state_.task_place()];
    const int first_query = state_.first_query();
#pragma unroll
    for (int chunk = 0; chunk < Config::kStageChunks; ++chunk) {
      const gpu::Columns& columns = mask.chunks[chunk];
      draws_[chunk] = gpu::Place<Side::kQueries>{0, 0, first_query, columns.first - columns.padding}.draws(dropout);
      // The same, but the compiler would not see that.
      draws_[chunk].rows[0] = draws_[0].rows[0];
      draws_[chunk].rows[1] = draws_[0].rows[1];
    }
  }

  // From the latest scores.
  BLOCKSIEVE_DEVICE void drop(Scores& weights) const {
    draws_[0].drop(weights, args_.modifiers);
    draws_[1].template drop<kChunk>(weights, args_.modifiers);
  }

  // `qk` and `update` in one. At a low density a quarter of the stages are pooled, so their terms are fetched while the
  // product runs, and added between the exponentials.
  template <typename Softmax, typename Start>
  BLOCKSIEVE_DEVICE void weigh_video_stage(Scores& scores, const Queries& queries, Softmax& softmax,
                                           const Start& start_pv) {
    const int keys = state_.wait_slot();
    ping_pong_.wait_turn();
    start_gemm_nt(scores, queries, state_.tiles().slot(keys));
    start_pv();
    ping_pong_.pass_turn();
    counted_ = gpu::Counted::kNone;
    const auto& mask = state_.mask(keys);
    const uint32_t flags = mask.flags;
    if (!gpu::any_lane(flags != 0)) [[likely]] {
      wait_gemm<1>(scores);
      state_.release_slot(keys);
      softmax.update(scores);
      return;
    }
    const float2 terms[2] = {mask.chunk_masks[0].own_terms(), mask.chunk_masks[1].own_terms()};
    wait_gemm<1>(scores);
    state_.release_slot(keys);
    const auto add = [&](int i, float term) { scores.at[i] = fmaf(term, args_.scale.inverse, scores.at[i]); };
    gpu::for_each_column<0>({terms[0].x, terms[0].y}, add);
    gpu::for_each_column<kChunk>({terms[1].x, terms[1].y}, add);
    softmax.update(scores);
    softmax.count(scores, (flags & mask.kFirstPooled) != 0, (flags & mask.kLastPooled) != 0);
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE bool tilts() const { return Config::kIsVideo && args_.slope.exists(); }

  // As `qk`. With a head size of 64, only the first 64 columns mean anything.
  template <int kLater, typename Start>
  BLOCKSIEVE_DEVICE void multiply_slope(int slot, Scores& products, Queries& queries, const Start& start_later) {
    if constexpr (kFast) ping_pong_.wait_turn();
    start_gemm_nn<false>(products, queries, state_.tiles().slot(slot));
    start_later();
    if constexpr (kFast) ping_pong_.pass_turn();
    wait_gemm<kLater>(products);
    state_.release_slot(slot);
  }

  // A task of 64 rows or fewer has none for the second consumer, which only keeps the ring and the turns going.
  BLOCKSIEVE_DEVICE void skip_task() {
    release_task();
#pragma unroll 1
    for (int stage = 0; stage < stages_ + (tilts() && stages_ > 0 ? 1 : 0); ++stage) {
      state_.release_slot(state_.wait_slot());
      if constexpr (kFast) {
        ping_pong_.wait_turn();
        ping_pong_.pass_turn();
      }
      if (stage < stages_) state_.release_slot(state_.wait_slot());
    }
  }

  // Stores the task before the current one.
  BLOCKSIEVE_DEVICE void epilogue(Output& out, gpu::RowTotals totals) {
    if constexpr (Config::kDrops) totals.divide_for_dropout(args_.modifiers.kept_factor);
    if constexpr (Config::kIsVideo) totals.take_rounded_sums();
    const Task& done = state_.previous_task();
    const int warp = state_.warp_in_tile();
    Queries rows;
    totals.normalise(out, rows);
    if (kFast && gpu::any_lane(!totals.in_range || !rows.is_finite())) [[unlikely]] {
      record_failure(args_.plan, done.job, warp, state_.control().first_failed);
    } else if (gpu::any_lane((done.warps >> warp & 1) != 0)) {
      store_rows<Config>(args_, done.queries, warp, rows, totals, state_.tiles().rows());
    }
  }

  // Takes the queries out of their buffer at once, because the task before is about to be stored through it.
  BLOCKSIEVE_DEVICE void receive_task(Queries& queries) {
    state_.wait_task();
    stages_ = gpu::uniform(state_.task().stages);
    state_.tiles().rows().read(state_.warp_in_tile() * gpu::kWarpRows, queries);
    if (args_.scale.sign <= 0) [[unlikely]] {
      constexpr uint32_t kSignBits = 0x80008000;
#pragma unroll
      for (int i = 0; i < Queries::kSize; ++i) queries.at[i] = args_.scale.sign == 0 ? 0 : queries.at[i] ^ kSignBits;
    }
    // Rows past the tile may be another sequence's, and must not send this one to the careful pass.
    if (const int rows = state_.task().queries.count - state_.warp_in_tile() * gpu::kWarpRows;
        gpu::any_lane(rows < gpu::kWarpRows)) [[unlikely]] {
#pragma unroll
      for (int i = 0; i < Queries::kSize; ++i) queries.at[i] = gpu::row_in_warp(i % 2) < rows ? queries.at[i] : 0;
    }
    wgmma::pin(queries);
  }

  BLOCKSIEVE_DEVICE void release_task() {
    if constexpr (!Config::kIsVideo) wait_stored_rows();
    state_.release_task();
  }

  const Arguments& args_;
  ConsumerState<Config>& state_;
  PingPong ping_pong_;
  int stages_ = 0;  // of the current task
  // Which chunks of the latest scores also enter a sum in registers: all for lse, or the pooled ones for their share.
  gpu::Counted counted_ = gpu::Counted::kNone;
  gpu::Draws draws_[Config::kStageChunks] = {};  // theirs, with dropout
};

template <typename Config>
  requires(Config::kHasCarefulPass)
BLOCKSIEVE_DEVICE void consume(const Arguments& arguments, ForwardMemory<Config>& shared, int warp) {
  ConsumerState<Config> state(shared, warp);
  const PingPong ping_pong(state.consumer());
  // Consumer 0 has the first turn.
  if (state.consumer() == 1) ping_pong.pass_turn();
  Consumer<Config, true>(arguments, state).run();
  if constexpr (Config::kPipelines > 1) ping_pong.finish(shared.finished);
  Consumer<Config, false>(arguments, state).run();
}

}  // namespace blocksieve::sm90
