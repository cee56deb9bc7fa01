// The warpgroup that gives the gradients of 64 rows of each task.
#pragma once

#include "cuda/common/backward/gradient.cuh"
#include "cuda/sm90/backward/partial_dq.cuh"

namespace blocksieve::sm90 {

template <typename Config>
class BackwardConsumer {
  using Element = Config::Element;
  static constexpr Side kSide = Config::kSide;
  using Rows = gpu::Operand<Element, Config::kDim>;
  using Scores = gpu::Sums<kChunk>;
  using Weights = gpu::Operand<Element, kChunk>;
  using Result = gpu::Sums<Config::kDim>;
  using PerQuery = gpu::PerQuery<kSide>;

 public:
  // `warp` counts over both consumers.
  BLOCKSIEVE_DEVICE BackwardConsumer(const BackwardArguments& arguments, BackwardMemory<Config>& shared, uint32_t warp)
      : args_(arguments),
        matrices_(shared.matrices[Config::kPipelines == 1 ? 0 : warp / kConsumerWarps]),
        signals_(shared.signals[Config::kPipelines == 1 ? 0 : warp / kConsumerWarps]),
        sharer_(static_cast<int>(Config::kSharers == 1 ? 0 : warp / kConsumerWarps)),
        row_in_chunk_(static_cast<int>(warp % kConsumerWarps) * gpu::kWarpRows),
        share_(arguments.shared_dq, shared, warp) {}

  BLOCKSIEVE_DEVICE void run() {
    for (;;) {
      const int slot = await_first();
      const int steps = gpu::uniform(signals_.notes[slot].steps);
      const int tile = gpu::uniform(signals_.notes[slot].tile);
      if (steps == Note<kSide>::kEnd) break;
      Result results[Config::kOfKeys ? 2 : 1];
      results[0].clear();
      if constexpr (Config::kOfKeys) results[1].clear();
      if (steps == 0) {
        signals_.first[slot].release();
      } else if constexpr (Config::kOfKeys) {
        differentiate_keys(slot, steps, results[0], results[1]);
      } else {
        differentiate_queries(slot, steps, results[0]);
      }
      store(tile, results);
    }
    if constexpr (Config::kSumsDq) DqShare<Config>::await_sent();
  }

 private:
  // A step has two pairs of products: its scores with the step before's dk, and then dP with dv. There are
  // registers for only one matrix of floats at a time, so P is rounded before dP is begun. The step before's share of
  // dq, if any, uses those registers in between, and is sent off under the product for dv.
  BLOCKSIEVE_DEVICE void differentiate_keys(int slot, int steps, Result& dk, Result& dv) {
    Rows keys;
    receive_rows(slot, [&](int own) {
      matrices_.first[own].read(row_in_chunk_, keys);
      if constexpr (Config::kSumsDq) share_.begin_tile(keys, signals_.notes[own].rows - row_in_chunk_);
    });
    wgmma::pin(keys);
    Scores scores;
    Weights weights;
    const auto finish_step = [&]<bool kWithShare>() {
      weights.round_from(scores);
      if constexpr (kWithShare) share_.start(scores);
      const int second = await_second();
      const Matrix d_out = matrices_.second[second];
      if constexpr (kWithShare) {
        start_weighing(dv, weights, d_out);
        await_product<1>(scores);
        share_.add(scores);
      }
      start_scores<Element, Config::kDim>(scores, matrices_.values[sharer_], d_out);
      if constexpr (!kWithShare) start_weighing(dv, weights, d_out);
      await_product<0>(dv);
      wgmma::pin(scores);
      wgmma::pin(weights);
      signals_.second[second].release();
      gpu::differentiate(weights, scores, PerQuery(signals_.statistics[slot].delta, 0));
      if constexpr (Config::kSumsDq) share_.put(weights, signals_.notes[slot].query_chunk);
    };

    slot = await_first();
    start_scores(scores, keys, matrices_.first[slot]);
    await_product<0>(scores);
    recall_weights(slot, scores, PerQuery(signals_.statistics[slot].lse, 0));
    signals_.values.await_fill(values_.take().parity);
    if constexpr (Config::kSumsDq) share_.put_keys(keys);
    finish_step.template operator()<false>();
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      const int before = slot;
      slot = await_first();
      start_scores(scores, keys, matrices_.first[slot]);
      start_weighing(dk, weights, matrices_.first[before]);
      await_product<1>(scores);
      recall_weights(slot, scores, PerQuery(signals_.statistics[slot].lse, 0));
      wgmma::pin(scores);
      await_product<0>(dk);
      signals_.first[before].release();
      finish_step.template operator()<Config::kSumsDq>();
    }
    if constexpr (Config::kSumsDq) {
      // The values' release also frees the place of the keys, so it follows the last share.
      add_last_step(slot, weights, dk);
      share_.start(scores);
      await_product<0>(scores);
      signals_.values.release();
      share_.add(scores);
    } else {
      signals_.values.release();
      add_last_step(slot, weights, dk);
    }
  }

  // A step starts its scores and dP together with the step before's dq.
  BLOCKSIEVE_DEVICE void differentiate_queries(int slot, int steps, Result& dq) {
    Rows queries;
    Rows d_out;
    PerQuery lse;
    PerQuery delta;
    receive_rows(slot, [&](int own) {
      matrices_.first[own].read(row_in_chunk_, queries);
      const int first = kChunk - signals_.notes[own].rows + row_in_chunk_;
      lse = PerQuery(signals_.statistics[own].lse, first);
      delta = PerQuery(signals_.statistics[own].delta, first);
    });
#pragma unroll
    for (int sharer = 0; sharer < Config::kSharers; ++sharer) {
      const int second = await_second();
      if (sharer == sharer_) matrices_.second[second].read(row_in_chunk_, d_out);
      finish_reading();
      signals_.second[second].release();
    }
    wgmma::pin(queries);
    wgmma::pin(d_out);
    Scores scores;
    Scores d_weights;
    Weights weights;
    const auto begin_step = [&]<int kLater>(const auto& start_later) {
      slot = await_first();
      const int second = await_second();
      start_scores(scores, queries, matrices_.first[slot]);
      start_scores(d_weights, d_out, matrices_.second[second]);
      start_later();
      await_product<1 + kLater>(scores);
      recall_weights(slot, scores, lse);
      wgmma::pin(scores);
      await_product<kLater>(d_weights);
      signals_.second[second].release();
      gpu::differentiate(scores, d_weights, delta);
    };

    begin_step.template operator()<0>([] {});
    weights.round_from(scores);
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      const int before = slot;
      begin_step.template operator()<1>([&] { start_weighing(dq, weights, matrices_.first[before]); });
      wgmma::pin(scores);
      await_product<0>(dq);
      signals_.first[before].release();
      weights.round_from(scores);
    }
    add_last_step(slot, weights, dq);
  }

  // A release can overtake reads whose values have not been used yet, and TMA would then overwrite what they read.
  static BLOCKSIEVE_DEVICE void finish_reading() {
    ptx::fence_proxy_async(ptx::space_shared);
    __syncwarp();
  }

  // `slot` is that of the first consumer's rows.
  template <typename Read>
  BLOCKSIEVE_DEVICE void receive_rows(int slot, const Read& read) {
    const int last = Config::kSharers > 1 ? await_first() : slot;
    read(sharer_ == 0 ? slot : last);
    finish_reading();
    signals_.first[slot].release();
    if constexpr (Config::kSharers > 1) signals_.first[last].release();
  }

  BLOCKSIEVE_DEVICE void recall_weights(int slot, Scores& scores, const PerQuery& lse) const {
    const Note<kSide>& note = signals_.notes[slot];
    const bool on_edge = note.on_edge;
    gpu::recall_weights(scores, args_.scale_in_base_two, lse);
    if (gpu::any_lane(on_edge)) [[unlikely]] {
      gpu::hide<kChunk>(scores, note.range, note.first_row + row_in_tile(), note.columns, 0);
    }
  }

  BLOCKSIEVE_DEVICE void add_last_step(int slot, Weights& weights, Result& result) {
    start_weighing(result, weights, matrices_.first[slot]);
    await_product<0>(result);
    signals_.first[slot].release();
  }

  template <int kCount>
  BLOCKSIEVE_DEVICE void store(int number, Result (&results)[kCount]) const {
    const Tiling::Tile tile = args_.plan.sweep.tiling.tile(number);
    const Sequence sequence(args_.plan.sweep.rules, tile.batch);
    // Each row is on its own in every product. So keys past the length, which may be NaN, have spoilt only their dk.
    if constexpr (Config::kOfKeys) results[0].keep_rows(sequence.length - tile.first - row_in_tile());
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      gpu::store_gradient<Element, kSide>(args_.results[i], tile, sequence, row_in_tile(), results[i]);
    }
    __syncwarp();
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE int row_in_tile() const { return sharer_ * kConsumerRows + row_in_chunk_; }

  BLOCKSIEVE_DEVICE int await_first() {
    const auto [slot, parity] = first_.take();
    signals_.first[slot].await_fill(parity);
    return slot;
  }

  BLOCKSIEVE_DEVICE int await_second() {
    const auto [slot, parity] = second_.take();
    signals_.second[slot].await_fill(parity);
    return slot;
  }

  const BackwardArguments& args_;
  BackwardMemory<Config>::Matrices& matrices_;
  BackwardSignals<Config>& signals_;
  int sharer_;
  int row_in_chunk_;
  DqShare<Config> share_;
  Cursor<Config::kFirstSlots> first_;
  Cursor<Config::kSecondSlots> second_;
  Cursor<1> values_;
};

}  // namespace blocksieve::sm90
