// The warpgroup that attends 64 queries of each task, for heads of over 128.
//
// Its output alone takes 128 registers. So Q stays in shared memory until the task's last product with it, a stage is
// one chunk, and the rows leave straight from registers. A score costs the tensor cores twice as much as with narrower
// heads, which leaves time for the online softmax and for summing the weights. So there is no careful pass.
#pragma once

#include "cuda/common/tokens/tokens.cuh"
#include "cuda/sm90/common/wgmma.cuh"
#include "cuda/sm90/forward/carry.cuh"
#include "cuda/sm90/forward/config.cuh"
#include "cuda/sm90/forward/tilt.cuh"

namespace blocksieve::sm90 {

template <typename Config>
class WideConsumer {
  using Element = Config::Element;
  using Scores = gpu::Accumulator<kChunk>;
  using Output = gpu::Accumulator<Config::kDim>;

 public:
  BLOCKSIEVE_DEVICE WideConsumer(const Arguments& arguments, ForwardMemory<Config>& shared, int warp)
      : args_(arguments), state_(shared, warp), ping_pong_(state_.consumer()) {}

  BLOCKSIEVE_DEVICE void run() {
    // Consumer 0 has the first turn.
    if (state_.consumer() == 1) ping_pong_.pass_turn();
    for (;;) {
      state_.wait_task();
      stages_ = gpu::uniform(state_.task().stages);
      if (stages_ == Task::kEnd) return;
      if (gpu::any_lane(state_.task().queries.count <= state_.consumer() * kConsumerRows)) {
        skip_task();
      } else {
        attend();
      }
    }
  }

 private:
  BLOCKSIEVE_DEVICE void attend() {
    // The gatherer's copies are not TMA's.
    if constexpr (Config::kIsVideo) ptx::fence_proxy_async(ptx::space_shared);
    gpu::OnlineSoftmax<Element> softmax;
    Output out;
    out.clear();
    float sums[2] = {};
    if (stages_ == 0) {
      state_.release_task();
    } else {
      mainloop(softmax, out, sums);
    }
    gpu::RowTotals totals = softmax.finish(
        float2{gpu::sum_over(gpu::kQuad, sums[0]), gpu::sum_over(gpu::kQuad, sums[1])}, args_.scale.magnitude);
    if constexpr (Config::kIsVideo) totals.take_rounded_sums();
    // out = O / l
    gpu::Operand<Element, Config::kDim> rows;
    totals.normalise(out, rows);
    const auto queries = [&] { return state_.task().queries.from(state_.warp_in_tile() * gpu::kWarpRows); };
    totals.store(args_.lse, args_.chunks.shares, queries());
    if (tilts()) tilt(rows, {totals.pooled_share(0), totals.pooled_share(1)});
    gpu::QueryTokens(args_.out_rows, queries(), args_.chunks).store(rows);
    __syncwarp();
  }

  BLOCKSIEVE_DEVICE void mainloop(gpu::OnlineSoftmax<Element>& softmax, Output& out, float (&sums)[2]) {
    Scores scores;
    gpu::Operand<Element, kChunk> weights;
    float factors[2] = {};
    int values = 0;
    const auto start_pv = [&] {
      values = state_.wait_slot();
      start_gemm_nn(out, weights, state_.tiles().slot(values));
    };
    const auto finish_pv = [&] {
      wait_gemm<0>(out);
      state_.release_slot(values);
    };
    const auto round_weights = [&] {
      weights.round_from(scores);
      sums[0] *= factors[0];
      sums[1] *= factors[1];
      weights.add_rows_to(sums);
    };

    // S0 = Q K0^T, P0 = exp2(scale (S0 - m))
    gpu::Counted counted = qk<0>(0, scores, [] {});
    softmax.update(scores, args_.scale.magnitude, factors, counted);
    round_weights();
#pragma unroll 1
    for (int stage = 1; stage < stages_; ++stage) {
      // Sj = Q Kj^T, and behind it O += P(j-1) V(j-1)
      counted = qk<1>(stage, scores, start_pv);
      // m = max(m, max Sj), Pj = exp2(scale (Sj - m)), O *= exp2(scale (m before - m))
      softmax.update(scores, args_.scale.magnitude, factors, counted);
      wgmma::pin(scores);
      finish_pv();
      round_weights();
      if (gpu::any_lane(factors[0] != 1 || factors[1] != 1)) out.scale_rows(factors);
      if (Carry<Config>::ends_segment(stage)) [[unlikely]] {
        Carry<Config>(args_).pass_on(stage, out, softmax.reference(), args_.scale.magnitude);
        scores.clear();  // so their registers were free
      }
    }
    if (Carry<Config>::is_needed(stages_)) [[unlikely]] {
      Carry<Config>(args_).add_to(out, softmax.reference(), args_.scale.magnitude);
    }
    // O += P V for the last stage
    start_pv();
    finish_pv();
  }

  // As Consumer::qk. Gives whether the scores enter the exact sum: all for lse, or a video's pooled ones for their
  // share.
  template <int kLater, typename Start>
  BLOCKSIEVE_DEVICE gpu::Counted qk(int stage, Scores& scores, const Start& start_later) {
    const int keys = state_.wait_slot();
    const Matrix tile = state_.tiles().rows();
    ping_pong_.wait_turn();
    start_gemm_nt<Element, Config::kDim>(scores, {tile.at(0, state_.consumer() * kConsumerRows), tile.panel_distance},
                                         state_.tiles().slot(keys));
    start_later();
    ping_pong_.pass_turn();
    const auto& mask = state_.mask(keys);
    const uint32_t flags = gpu::uniform(mask.flags);
    wait_gemm<kLater>(scores);
    if (stage == stages_ - 1 && !tilts()) state_.release_task();
    if (args_.scale.sign <= 0) [[unlikely]] {
      scores.scale_rows({static_cast<float>(args_.scale.sign), static_cast<float>(args_.scale.sign)});
    }
    if ((flags & 1) != 0) mask.chunk_masks[0].apply(scores, args_.scale.inverse);
    if (!Config::kIsVideo && (flags & mask.kOnEdge) != 0) state_.mask_edges(scores, mask);
    state_.release_slot(keys);
    const bool counts = Config::kIsVideo ? (flags & mask.kFirstPooled) != 0 : is_given(args_.lse);
    return counts ? gpu::Counted::kAll : gpu::Counted::kNone;
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE bool tilts() const { return Config::kIsVideo && args_.slope.exists() && stages_ > 0; }

  // Only once the output is rounded are there registers for U.
  BLOCKSIEVE_DEVICE void tilt(gpu::Operand<Element, Config::kDim>& rows, float2 shares) {
    wgmma::pin(rows);
    Output products;
    products.clear();
#pragma unroll 1
    for (int panel = 0; panel < Config::kPanels; ++panel) {
      // U += a panel of Q times its rows of the slope
      gpu::Operand<Element, kPanelChannels> queries;
      Matrix{state_.tiles().rows().at(panel, 0), 0}.read(state_.warp_in_tile() * gpu::kWarpRows, queries);
      const int slot = state_.wait_slot();
      start_gemm_nn(products, queries, state_.tiles().slot(slot));
      wait_gemm<0>(products);
      wgmma::pin(queries);
      state_.release_slot(slot);
    }
    state_.release_task();
    Tilt<Element, Config::kDim> term(args_, state_.task(), args_.scale.sign);
    term.aim(products, shares);
    term.add_within_range(rows, products);
    wgmma::pin(rows);
  }

  // A task of 64 rows or fewer has none for the second consumer, which only keeps the ring and the turns going.
  BLOCKSIEVE_DEVICE void skip_task() {
    state_.release_task();
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) {
      state_.release_slot(state_.wait_slot());
      ping_pong_.wait_turn();
      ping_pong_.pass_turn();
      state_.release_slot(state_.wait_slot());
    }
    for (int panel = 0; tilts() && panel < Config::kPanels; ++panel) state_.release_slot(state_.wait_slot());
  }

  const Arguments& args_;
  ConsumerState<Config> state_;
  PingPong ping_pong_;
  int stages_ = 0;  // of the current task
};

template <typename Config>
  requires(!Config::kHasCarefulPass)
BLOCKSIEVE_DEVICE void consume(const Arguments& arguments, ForwardMemory<Config>& shared, int warp) {
  WideConsumer<Config>(arguments, shared, warp).run();
}

}  // namespace blocksieve::sm90
