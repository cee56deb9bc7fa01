// The warpgroup that gives the gradients of 64 rows of each task.
#pragma once

#include "cuda/common/backward/gradient.cuh"
#include "cuda/common/modifiers.cuh"
#include "cuda/sm90/backward/partial_dq.cuh"

namespace blocksieve::sm90 {

template <typename Config>
class BackwardConsumer {
  using Element = Config::Element;
  static constexpr Side kSide = Config::kSide;
  using Rows = gpu::Operand<Element, Config::kDim>;
  using Scores = gpu::Accumulator<kChunk>;
  using Weights = gpu::Operand<Element, kChunk>;
  using Result = gpu::Accumulator<Config::kDim>;
  using PerQuery = gpu::PerQuery<kSide>;

 public:
  // `warp` counts over both consumers.
  BLOCKSIEVE_DEVICE BackwardConsumer(const BackwardArguments& arguments, BackwardMemory<Config>& shared, uint32_t warp)
      : args_(arguments),
        matrices_(shared.matrices[Config::kPipelines == 1 ? 0 : warp / kConsumerWarps]),
        control_(shared.control[Config::kPipelines == 1 ? 0 : warp / kConsumerWarps]),
        consumer_(static_cast<int>(Config::kPipelineConsumers == 1 ? 0 : warp / kConsumerWarps)),
        row_in_chunk_(static_cast<int>(warp % kConsumerWarps) * gpu::kWarpRows),
        partial_dq_(arguments.shared_dq, shared, warp),
        rings_(control_) {}

  BLOCKSIEVE_DEVICE void run() {
    for (;;) {
      const int slot = rings_.wait_first();
      const int steps = gpu::uniform(control_.infos[slot].steps);
      const int tile = gpu::uniform(control_.infos[slot].tile);
      if (steps == ChunkInfo<kSide>::kEnd) break;
      Result results[Config::kOfKeys ? 2 : 1];
      results[0].clear();
      if constexpr (Config::kOfKeys) results[1].clear();
      if (Config::kOfKeys && has_pooled_keys()) d_biases()[0] = d_biases()[1] = 0;
      if (steps == 0) {
        control_.first[slot].release();
      } else if constexpr (Config::kOfKeys) {
        mainloop_dk_dv(slot, steps, results[0], results[1]);
      } else {
        mainloop_dq(slot, steps, results[0]);
      }
      epilogue(tile, results);
    }
    if constexpr (Config::kSumsDq) PartialDq<Config>::wait_sent();
  }

 private:
  // A step has two pairs of products: its scores with the step before's dk, and then dP with dv. There are
  // registers for only one matrix of floats at a time, so P is rounded before dP is begun. The step before's partial
  // dq, if any, uses those registers in between, and is sent off under the product for dv.
  BLOCKSIEVE_DEVICE void mainloop_dk_dv(int slot, int steps, Result& dk, Result& dv) {
    Rows keys;
    receive_rows(slot, [&](int own) {
      matrices_.first[own].read(row_in_chunk_, keys);
      if constexpr (Config::kSumsDq) partial_dq_.begin_tile(keys, control_.infos[own].rows - row_in_chunk_);
    });
    wgmma::pin(keys);
    Scores scores;
    Weights weights;

    // S^T = K Q^T, P^T = exp2(scale S^T - lse)
    slot = rings_.wait_first();
    start_gemm_nt(scores, keys, matrices_.first[slot]);
    recompute_weights<0>(slot, scores, PerQuery(control_.statistics[slot].lse, 0));
    rings_.wait_own();
    if constexpr (Config::kSumsDq) partial_dq_.put_keys(keys);
    finish_step<false>(slot, scores, weights, dv);
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      const int before = slot;
      slot = rings_.wait_first();
      // S^T = K Q^T, and behind it dK += dS^T Q for the step before
      start_gemm_nt(scores, keys, matrices_.first[slot]);
      start_gemm_nn(dk, weights, matrices_.first[before]);
      // P^T = exp2(scale S^T - lse)
      recompute_weights<1>(slot, scores, PerQuery(control_.statistics[slot].lse, 0));
      wgmma::pin(scores);
      if constexpr (Config::kSumsDq) partial_dq_.wait_put();
      wait_gemm<0>(dk);
      control_.first[before].release();
      finish_step<Config::kSumsDq>(slot, scores, weights, dv);
    }
    // dK += dS^T Q for the last step
    if constexpr (Config::kSumsDq) {
      // The values' release also frees the place of the keys, so it follows the last partial dq.
      add_last_step(slot, weights, dk);
      partial_dq_.wait_put();
      partial_dq_.start(scores);
      wait_gemm<0>(scores);
      control_.own.release();
      partial_dq_.add(scores);
    } else {
      control_.own.release();
      add_last_step(slot, weights, dk);
    }
  }

  // From P in `scores` to dS in `weights`.
  template <bool kWithDq>
  BLOCKSIEVE_DEVICE void finish_step(int slot, Scores& scores, Weights& weights, Result& dv)
    requires(!Config::kModifies)
  {
    weights.round_from(scores);
    // dQ = dS K for the step before, dV += P^T dO, and dP^T = V dO^T
    if constexpr (kWithDq) partial_dq_.start(scores);
    const int second = rings_.wait_second();
    const Matrix d_out = matrices_.second[second];
    if constexpr (kWithDq) {
      start_gemm_nn(dv, weights, d_out);
      wait_gemm<1>(scores);
      partial_dq_.add(scores);
    }
    start_gemm_nt<Element, Config::kDim>(scores, matrices_.own[consumer_], d_out);
    if constexpr (!kWithDq) start_gemm_nn(dv, weights, d_out);
    wait_gemm<0>(dv);
    wgmma::pin(scores);
    wgmma::pin(weights);
    control_.second[second].release();
    // dS^T = P^T (dP^T - delta), in the place of P^T
    gpu::softmax_backward(weights, scores, PerQuery(control_.statistics[slot].delta, 0));
    if constexpr (Config::kSumsDq) partial_dq_.put(weights, control_.infos[slot].query_chunk);
  }

  // The weights that dv gets are not those that dS needs. There are registers for both only while dP has none.
  template <bool kWithDq>
  BLOCKSIEVE_DEVICE void finish_step(int slot, Scores& scores, Weights& weights, Result& dv)
    requires(Config::kModifies)
  {
    weights.round_from(scores);
    if (drops()) draws_.drop(scores, args_.modifiers);
    // dV += P^T dO, less what is dropped
    Weights kept_weights;
    kept_weights.round_from(scores);
    const int second = rings_.wait_second();
    start_gemm_nn(dv, kept_weights, matrices_.second[second]);
    wait_gemm<0>(dv);
    wgmma::pin(kept_weights);
    // dP^T = V dO^T
    Scores d_weights;
    d_weights.clear();
    start_gemm_nt<Element, Config::kDim>(d_weights, matrices_.own[consumer_], matrices_.second[second]);
    wait_gemm<0>(d_weights);
    control_.second[second].release();
    if (drops()) draws_.drop(d_weights, args_.modifiers, args_.modifiers.kept_factor);
    // dS^T = P^T (dP^T - delta), in the place of P^T
    gpu::softmax_backward(weights, d_weights, PerQuery(control_.statistics[slot].delta, 0));
    if (args_.pooled.any()) weights.add_rows_to(d_biases());
    scores = d_weights;  // any value will do, and this one needs no other registers
  }

  // A step starts its scores and dP together with the step before's dq.
  BLOCKSIEVE_DEVICE void mainloop_dq(int slot, int steps, Result& dq) {
    Rows queries;
    Rows d_out;
    PerQuery lse;
    PerQuery delta;
    receive_rows(slot, [&](int own) {
      matrices_.first[own].read(row_in_chunk_, queries);
      const int first = kChunk - control_.infos[own].rows + row_in_chunk_;
      lse = PerQuery(control_.statistics[own].lse, first);
      delta = PerQuery(control_.statistics[own].delta, first);
    });
#pragma unroll
    for (int consumer = 0; consumer < Config::kPipelineConsumers; ++consumer) {
      const int second = rings_.wait_second();
      if (consumer == consumer_) matrices_.second[second].read(row_in_chunk_, d_out);
      finish_reading();
      control_.second[second].release();
    }
    wgmma::pin(queries);
    wgmma::pin(d_out);
    Scores scores;
    Scores d_weights;
    Weights weights;
    const auto begin_step = [&]<int kLater>(const auto& start_later) {
      slot = rings_.wait_first();
      const int second = rings_.wait_second();
      // S = Q K^T, dP = dO V^T
      start_gemm_nt(scores, queries, matrices_.first[slot]);
      start_gemm_nt(d_weights, d_out, matrices_.second[second]);
      start_later();
      // P = exp2(scale S - lse)
      recompute_weights<1 + kLater>(slot, scores, lse);
      wgmma::pin(scores);
      wait_gemm<kLater>(d_weights);
      control_.second[second].release();
      if (drops()) draws_.drop(d_weights, args_.modifiers, args_.modifiers.kept_factor);
      // dS = P (dP - delta)
      gpu::softmax_backward(scores, d_weights, delta);
    };

    begin_step.template operator()<0>([] {});
    weights.round_from(scores);
#pragma unroll 1
    for (int step = 1; step < steps; ++step) {
      const int before = slot;
      // With this step, dQ += dS K for the step before
      begin_step.template operator()<1>([&] { start_gemm_nn(dq, weights, matrices_.first[before]); });
      wgmma::pin(scores);
      wait_gemm<0>(dq);
      control_.first[before].release();
      weights.round_from(scores);
    }
    // dQ += dS K for the last step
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
    const int last = Config::kPipelineConsumers > 1 ? rings_.wait_first() : slot;
    read(consumer_ == 0 ? slot : last);
    finish_reading();
    control_.first[slot].release();
    if constexpr (Config::kPipelineConsumers > 1) control_.first[last].release();
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE gpu::Place<kSide> place(int slot) const {
    const ChunkInfo<kSide>& info = control_.infos[slot];
    return {info.batch, info.query_head, info.first_row + row_in_tile(), info.columns.first - info.columns.padding};
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE bool drops() const { return Config::kModifies && args_.modifiers.drops(); }
  [[nodiscard]] BLOCKSIEVE_DEVICE bool has_pooled_keys() const { return Config::kModifies && args_.pooled.any(); }

  [[nodiscard]] BLOCKSIEVE_DEVICE auto& d_biases() const {
    return control_.d_biases[gpu::fresh_thread_index() % kWarpgroup];
  }

  // Waits for the scores, behind which kLater products were started, and turns them into P.
  template <int kLater>
  BLOCKSIEVE_DEVICE void recompute_weights(int slot, Scores& scores, const PerQuery& lse) {
    const ChunkInfo<kSide>& info = control_.infos[slot];
    if (drops()) draws_ = place(slot).draws(Dropout(args_.modifiers, info.batch, info.query_head));
    float2 terms{};
    if (has_pooled_keys())
      terms = place(slot).own_terms(args_.pooled, Config::kOfKeys ? info.columns.first : info.first_row);
    wait_gemm<kLater>(scores);
    const bool on_edge = info.on_edge;
    if (has_pooled_keys()) gpu::Place<kSide>::add_terms(scores, args_.scale_in_base_two, terms);
    gpu::recompute_weights(scores, has_pooled_keys() ? 1 : args_.scale_in_base_two, lse);
    if (gpu::any_lane(on_edge)) [[unlikely]] {
      info.mask_edge(scores, row_in_tile());
    }
  }

  BLOCKSIEVE_DEVICE void add_last_step(int slot, Weights& weights, Result& result) {
    start_gemm_nn(result, weights, matrices_.first[slot]);
    wait_gemm<0>(result);
    control_.first[slot].release();
  }

  template <int kCount>
  BLOCKSIEVE_DEVICE void epilogue(int number, Result (&results)[kCount]) const {
    const Tiling::Tile tile = args_.plan.sweep.tiling.tile(number);
    const Sequence sequence(args_.plan.sweep.rules, tile.batch);
    // Each row is on its own in every product. So keys past the length, which may be NaN, have spoilt only their dk.
    if constexpr (Config::kOfKeys) results[0].keep_rows(sequence.length - tile.first - row_in_tile());
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      gpu::store_gradient<Element, kSide>(args_.results[i], tile, sequence, row_in_tile(), results[i]);
    }
    if (Config::kOfKeys && has_pooled_keys()) {
      gpu::store_d_biases<Element>(args_.d_biases, tile, sequence, row_in_tile(), d_biases());
    }
    __syncwarp();
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE int row_in_tile() const { return consumer_ * kConsumerRows + row_in_chunk_; }

  const BackwardArguments& args_;
  BackwardMemory<Config>::Matrices& matrices_;
  BackwardControl<Config>& control_;
  int consumer_;
  int row_in_chunk_;
  PartialDq<Config> partial_dq_;
  RingReader<Config> rings_;
  gpu::Draws draws_{};  // of the step, with dropout
};

}  // namespace blocksieve::sm90
