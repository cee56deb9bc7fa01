// The warpgroup that attends 64 queries of each task, in 8 bits.
//
// It runs one product at a time, and takes no turns with the other warpgroup. The kernel is bound by power, so starting
// the next scores early gains nothing, and would push the queries out of the registers.
#pragma once

#include "cuda/sm90/forward/epilogue.cuh"
#include "cuda/sm90/forward_8bit/pipeline.cuh"
#include "cuda/sm90/forward_8bit/products.cuh"

namespace blocksieve::sm90::eight_bit {

template <typename Config>
class Consumer {
  using Pipeline = eight_bit::Pipeline<Config>;
  using Weights = gpu::ByteWeights<Config::kStageKeys>;
  using Output = gpu::Sums<Config::kDim + gpu::kSumColumns>;
  static constexpr int kChunks = Config::kStageChunks;

 public:
  // `warp` counts over both consumers.
  BLOCKSIEVE_DEVICE Consumer(const Arguments& arguments, Config::SharedMemory& shared, int warp)
      : args_(arguments),
        pipeline_(shared.pipelines[Config::kPipelines == 1 ? 0 : warp / kConsumerWarps]),
        warp_(warp % (Config::kSharers * kConsumerWarps)) {}

  BLOCKSIEVE_DEVICE void run() {
    gpu::Operand<typename Config::Element, Config::kDim> rows;
    gpu::RowTotals totals{};
    while (true) {
      // A task's rows go out through the buffer that the next one's queries have come in by.
      receive_task();
      if (tasks_ > 1) store_rows(args_, task_before().queries, warp_in_tile(), rows, totals, pipeline_.rows());
      if (stages_ == Task::kEnd) break;
      Output out;
      out.clear();
      gpu::StageFactors factors;
      if (stages_ > 0) {
        attend(out, factors);
      } else {
        release_task();
      }
      totals = factors.finish(out, facts_.mean_score);
      gpu::restore_values(out, totals, channels(), rows);
    }
    await_stored_rows();
  }

 private:
  BLOCKSIEVE_DEVICE void attend(Output& out, gpu::StageFactors& factors) {
    int slot = await_slot();
#pragma unroll 1
    for (int stage = 0; stage < stages_; ++stage) {
      Weights weights;
      weigh_keys(slot, weights);
      Output part;
      start_weighing(part, weights.bytes, pipeline_.slots[slot].values);
      if (stage == 0) release_task();
      const int next = stage + 1 < stages_ ? await_slot() : 0;
      float factor[2];
      factors.take(weights.top, out, factor);
      await_product<0>(part);
      pipeline_.handovers[slot].release();
#pragma unroll
      for (int i = 0; i < out.kSize; ++i) out.at[i] = fmaf(part.at[i], factor[out.side(i)], out.at[i]);
      slot = next;
    }
  }

  BLOCKSIEVE_DEVICE void weigh_keys(int slot, Weights& weights) {
    gpu::IntegerSums<Config::kStageKeys> products;
    start_scores(products, queries_, pipeline_.slots[slot].keys[0]);
    const Edge<kChunks>& edge = pipeline_.edges[slot];
    const bool on_edge = gpu::any_lane(edge.kinds != 0);
    float key_steps[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) key_steps[i] = pipeline_.key_steps[slot][i][gpu::lane_index() % kKeyGroups];
    // The wait comes behind the branch, or ptxas would hoist it above these loads.
    if (!on_edge) [[likely]] {
      await_scores(products);
      weights.take(products, facts_.step, key_steps);
      return;
    }
    await_scores(products);
    gpu::Sums<Config::kStageKeys> scores;
    gpu::to_scores(scores, products, facts_.step, key_steps);
    edge.notes[0].apply(scores, 1);
    if constexpr (kChunks > 1) edge.notes[1].template apply<kChunk>(scores, 1);
    if (gpu::any_lane((edge.kinds & edge.kOfRange) != 0)) {
      const int first_query = task().first_query + warp_in_tile() * gpu::kWarpRows;
      const KeyRange range = pipeline_.ranges[(tasks_ - 1) % 2];
      gpu::hide<kChunk>(scores, range, first_query, edge.chunks[0], -INFINITY);
      if constexpr (kChunks > 1) gpu::hide<kChunk, kChunk>(scores, range, first_query, edge.chunks[1], -INFINITY);
    }
    weights.take(scores);
  }

  BLOCKSIEVE_DEVICE void receive_task() {
    pipeline_.task.await_fill(tasks_++ % 2);
    stages_ = gpu::uniform(task().stages);
    if (stages_ <= 0) return;
    const int first_row = warp_in_tile() * gpu::kWarpRows + gpu::row_in_warp(0);
    const int rows = task().queries.count;
    // Rows past the tile may be another sequence's.
    const auto read = [&](int side, int channel) {
      const int row = first_row + side * 8;
      const int byte = channel % kPanelChannels * 2 ^ (first_row & 7) * gpu::kVectorBytes;
      return row < rows ? *reinterpret_cast<const uint2*>(pipeline_.rows().at(channel / kPanelChannels, row) + byte)
                        : uint2{};
    };
    facts_ =
        gpu::quantize_queries<typename Config::Element>(queries_, read, args_.scale, channels(), is_given(args_.lse));
    __syncwarp();
  }

  BLOCKSIEVE_DEVICE void release_task() {
    await_stored_rows();
    pipeline_.task.release();
  }

  BLOCKSIEVE_DEVICE int await_slot() {
    const auto [slot, parity] = ring_.take();
    pipeline_.handovers[slot].await_fill(parity);
    return slot;
  }

  // The shuffle keeps ptxas from holding the addresses that follow from this in registers, across the main loop.
  [[nodiscard]] BLOCKSIEVE_DEVICE int warp_in_tile() const { return gpu::uniform(warp_); }
  [[nodiscard]] BLOCKSIEVE_DEVICE const Task& task() const { return pipeline_.tasks[(tasks_ - 1) % 2]; }
  [[nodiscard]] BLOCKSIEVE_DEVICE const Task& task_before() const { return pipeline_.tasks[tasks_ % 2]; }
  [[nodiscard]] BLOCKSIEVE_DEVICE const ChannelFacts* channels() const {
    return args_.quantized.facts + pipeline_.heads[(tasks_ - 1) % 2] * Config::kDim;
  }

  const Arguments& args_;
  Pipeline& pipeline_;
  int warp_;
  Cursor<Pipeline::kSlots> ring_;
  uint32_t tasks_ = 0;  // received so far

  // Of the current task.
  int stages_ = 0;
  gpu::Bytes<Config::kDim> queries_;
  gpu::QueryFacts facts_{};
};

}  // namespace blocksieve::sm90::eight_bit
