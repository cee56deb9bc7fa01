// The warpgroup that gives one gradient of 64 rows of each task, for heads of over 128.
//
// That gradient alone takes 128 registers, so the task's rows stay in shared memory. On a tile of queries each consumer
// has its own rows. On a tile of keys both have the same: the first gives dv and the second dk, and each finds the
// scores for itself, so that neither waits for the other.
#pragma once

#include "cuda/common/backward/gradient.cuh"
#include "cuda/sm90/backward/pipeline.cuh"
#include "cuda/sm90/common/wgmma.cuh"

namespace blocksieve::sm90 {

template <typename Config>
class WideBackwardConsumer {
  using Element = Config::Element;
  static constexpr Side kSide = Config::kSide;
  using Scores = gpu::Accumulator<kChunk>;
  using Result = gpu::Accumulator<Config::kDim>;
  using PerQuery = gpu::PerQuery<kSide>;

 public:
  // `warp` counts over both consumers.
  BLOCKSIEVE_DEVICE WideBackwardConsumer(const BackwardArguments& arguments, BackwardMemory<Config>& shared,
                                         uint32_t warp)
      : args_(arguments),
        matrices_(shared.matrices[0]),
        control_(shared.control[0]),
        rings_(control_),
        gives_dv_(Config::kOfKeys && warp < kConsumerWarps),
        row_(static_cast<int>(warp % (Config::kRows / gpu::kWarpRows)) * gpu::kWarpRows) {}

  BLOCKSIEVE_DEVICE void run() {
    for (;;) {
      const int slot = rings_.wait_first();
      const int steps = gpu::uniform(control_.infos[slot].steps);
      const int tile = gpu::uniform(control_.infos[slot].tile);
      const int rows = gpu::uniform(control_.infos[slot].rows);
      if (steps == ChunkInfo<kSide>::kEnd) return;
      control_.first[slot].release();
      Result result;
      result.clear();
      if (steps > 0) {
        rings_.wait_own();
        if (gives_dv_) {
          mainloop_dv(steps, result);
        } else {
          mainloop(steps, rows, result);
        }
        control_.own.release();
      }
      epilogue(tile, result);
    }
  }

 private:
  static constexpr int kOwnChunks = Config::kRows / kChunk;

  BLOCKSIEVE_DEVICE void mainloop_dv(int steps, Result& dv) {
    Scores scores;
    gpu::Operand<Element, kChunk> weights;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      // S^T = K Q^T, P^T = exp2(scale S^T - lse)
      const int first = start_scores(scores);
      wait_gemm<0>(scores);
      recompute_weights(first, scores, per_query(&gpu::Statistics::lse, first, 0));
      weights.round_from(scores);
      // dV += P^T dO
      const int second = rings_.wait_second();
      start_gemm_nn(dv, weights, matrices_.second[second]);
      control_.first[first].release();
      wait_gemm<0>(dv);
      wgmma::pin(weights);
      control_.second[second].release();
    }
  }

  // For dq, or transposed for dk.
  BLOCKSIEVE_DEVICE void mainloop(int steps, int rows, Result& result) {
    Scores scores;
    Scores d_weights;
    gpu::Operand<Element, kChunk> d_scores;
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      // S = Q K^T, dP = dO V^T
      const int first = start_scores(scores);
      const int second = rings_.wait_second();
      start_gemm_nt<Element, Config::kDim>(d_weights, matrices_.own[row_ / kChunk], matrices_.second[second]);
      // P = exp2(scale S - lse)
      wait_gemm<1>(scores);
      recompute_weights(first, scores, per_query(&gpu::Statistics::lse, first, rows));
      wgmma::pin(scores);
      wait_gemm<0>(d_weights);
      control_.second[second].release();
      // dS = P (dP - delta), dQ += dS K
      gpu::softmax_backward(scores, d_weights, per_query(&gpu::Statistics::delta, first, rows));
      d_scores.round_from(scores);
      start_gemm_nn(result, d_scores, matrices_.first[first]);
      wait_gemm<0>(result);
      wgmma::pin(d_scores);
      control_.first[first].release();
    }
  }

  // Gives the slot of the step.
  BLOCKSIEVE_DEVICE int start_scores(Scores& scores) {
    const int slot = rings_.wait_first();
    start_gemm_nt<Element, Config::kDim>(scores, matrices_.own[kOwnChunks + row_ / kChunk], matrices_.first[slot]);
    return slot;
  }

  // `field` is lse or delta, and `rows` are the tile's.
  template <typename Field>
  [[nodiscard]] BLOCKSIEVE_DEVICE PerQuery per_query(Field field, int slot, int rows) const {
    if constexpr (Config::kOfKeys) return {control_.statistics[slot].*field, 0};
    // A short chunk's are padded in front.
    const int chunk = row_ / kChunk;
    return {control_.statistics[chunk].*field, std::max((chunk + 1) * kChunk - rows, 0) + row_};
  }

  BLOCKSIEVE_DEVICE void recompute_weights(int slot, Scores& scores, const PerQuery& lse) const {
    const bool on_edge = control_.infos[slot].on_edge;
    gpu::recompute_weights(scores, args_.scale_in_base_two, lse);
    if (gpu::any_lane(on_edge)) [[unlikely]] {
      control_.infos[slot].mask_edge(scores, row_);
    }
  }

  BLOCKSIEVE_DEVICE void epilogue(int number, Result& result) const {
    const Tiling::Tile tile = args_.plan.sweep.tiling.tile(number);
    const Sequence sequence(args_.plan.sweep.rules, tile.batch);
    // As in BackwardConsumer.
    if constexpr (Config::kOfKeys) result.keep_rows(sequence.length - tile.first - row_);
    gpu::store_gradient<Element, kSide>(args_.results[gives_dv_ ? 1 : 0], tile, sequence, row_, result);
    __syncwarp();
  }

  const BackwardArguments& args_;
  BackwardMemory<Config>::Matrices& matrices_;
  BackwardControl<Config>& control_;
  RingReader<Config> rings_;
  bool gives_dv_;
  int row_;  // the warp's first, in the tile
};

}  // namespace blocksieve::sm90
