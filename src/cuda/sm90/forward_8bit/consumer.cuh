// The warpgroup that attends 64 queries of each task, in 8 bits.
//
// It runs one product at a time. The kernel is bound by power, and starting the next scores early makes it slower.
#pragma once

#include "cuda/common/eight_bit/output.cuh"
#include "cuda/common/eight_bit/queries.cuh"
#include "cuda/sm90/forward/epilogue.cuh"
#include "cuda/sm90/forward/tilt.cuh"
#include "cuda/sm90/forward_8bit/config.cuh"
#include "cuda/sm90/forward_8bit/products.cuh"

namespace blocksieve::sm90::eight_bit {

template <typename Config>
class Consumer {
  using Products = gpu::Products<Config::kStageKeys, false>;
  using Scores = gpu::Accumulator<Config::kStageKeys>;
  using Weights = gpu::ByteWeights<Config::kStageKeys, gpu::LinearPowers>;
  using Output = gpu::ByteOutput<Config::kDim>;
  static constexpr int kChunks = Config::kStageChunks;

 public:
  // `warp` counts over both consumers.
  BLOCKSIEVE_DEVICE Consumer(const Arguments& arguments, Config::SharedMemory& shared, int warp)
      : args_(arguments), state_(shared, warp) {}

  BLOCKSIEVE_DEVICE void run() {
    gpu::Operand<typename Config::Element, Config::kDim> rows;
    gpu::RowTotals totals{};
    while (true) {
      // A task's rows go out through the buffer that the next one's queries have come in by, or in a video
      // through its own.
      receive_task();
      if (state_.has_previous_task())
        store_rows<Config>(args_, state_.previous_task().queries, state_.warp_in_tile(), rows, totals,
                           state_.tiles().rows(state_.task_place() ^ 1));
      if (stages_ == Task::kEnd) break;
      Output out;
      if (stages_ > 0) {
        mainloop(out);
      } else {
        release_task();
      }
      // out = O / l
      totals = out.finish(mean_scores_, channels(), rows);
      if constexpr (Config::kIsVideo) {
        if (args_.slope.exists() && stages_ > 0) tilt(rows, totals);
      }
    }
    wait_stored_rows();
  }

 private:
  using StageReaches = gpu::StageReaches<kChunks>;

  BLOCKSIEVE_DEVICE StageReaches read_reaches(int slot) const {
    Reaches groups[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) groups[i] = state_.tiles().group_reaches[slot][i][gpu::lane_index() % kKeyGroups];
    return StageReaches(groups);
  }

  // A stage's small work is spread under its two products, and moving any of it costs 1 to 5%. It must lie behind a
  // branch, or ptxas puts it between a product's instructions and holds them up: the two `if`s here also serve for
  // that.
  BLOCKSIEVE_DEVICE void mainloop(Output& out) {
    int next_slot = state_.wait_slot();
    StageReaches reaches = read_reaches(next_slot);
#pragma unroll 1
    for (int index = 0; index < stages_; ++index) {
      const int slot = next_slot;
      // S = Q K^T
      Products products;
      start_gemm_nt(products, queries_, state_.tiles().slots[slot].keys[0]);
      if (index + 1 < stages_) next_slot = state_.wait_slot();
      Weights weights;
      softmax(slot, reaches, products, weights);
      // part = P V
      gpu::IntegerAccumulator<Config::kDim> part;
      start_gemm_nn(part, weights.bytes, state_.tiles().slots[slot].values);
      if (index == 0) release_task();
      reaches = read_reaches(next_slot);
      out.update(weights);
      wait_product(part);
      state_.release_slot(slot);
      // O += exp2(max S - m) part
      out.add(part);
    }
  }

  // P = exp2(S - max S). The products are still running.
  BLOCKSIEVE_DEVICE void softmax(int slot, const StageReaches& reaches, Products& products, Weights& weights) {
    const StageMask<kChunks>& mask = state_.mask(slot);
    const bool is_even = reaches.are_even(fmaxf(steps_[0], steps_[1]));
    const bool on_edge = gpu::any_lane(mask.flags != 0);
    gpu::PowerTerms<Config::kStageKeys> terms(steps_, reaches);
    const auto shrink = [&](int chunk) { return gpu::fast_log2(reaches.ratios[chunk]); };
    int of_chunks[2] = {gpu::WidePowers::start(-shrink(0)), gpu::WidePowers::start(-shrink(kChunks - 1))};
    // Behind the branch ptxas would put these after the wait, which it moves up as far as it can.
    asm volatile("" : "+r"(of_chunks[0]), "+r"(of_chunks[1]));
    if (is_even && !on_edge && is_bounded_) [[likely]] {
#pragma unroll
      for (int i = 0; i < terms.starts.kSize; ++i) terms.starts.at[i] = of_chunks[i / (kChunk / 2)];
      wait_product(products);
      weights.from_bounded_products(products, terms, steps_, reaches, {});
      return;
    }
    if (is_even && !on_edge) {
      wait_product(products);
      weights.from_products(products, steps_, reaches);
      return;
    }
    bool is_pooled[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i)
      is_pooled[i] = Config::kIsVideo && on_edge && mask.chunk_masks[i].biases != nullptr;
    // The same, with a pooled key's bias, and -inf where a key is hidden. Those are fetched while the product runs.
    if (Config::kIsVideo && is_even && is_bounded_) {
      const auto held = [&](int chunk, float term) {
        return __int_as_float(gpu::WidePowers::start_or_hide(term - shrink(chunk)));
      };
      const auto take = [&](int i, float bits) { terms.starts.at[i] = __float_as_int(bits); };
      const float2 own[2] = {mask.chunk_masks[0].own_terms(), mask.chunk_masks[kChunks - 1].own_terms()};
      gpu::for_each_column<0>({held(0, own[0].x), held(0, own[0].y)}, take);
      if constexpr (kChunks > 1) gpu::for_each_column<kChunk>({held(1, own[1].x), held(1, own[1].y)}, take);
      wait_product(products);
      weights.from_bounded_products(products, terms, steps_, reaches, is_pooled);
      return;
    }
    Scores scores;
    if (is_even) {
      const auto start_with = [&](int i, float term) { scores.at[i] = term; };
      mask.chunk_masks[0].template for_each_term<0>(start_with);
      if constexpr (kChunks > 1) mask.chunk_masks[1].template for_each_term<kChunk>(start_with);
      wait_product(products);
#pragma unroll
      for (int i = 0; i < Scores::kSize; ++i) {
        const float step = steps_[Scores::side(i)] * reaches.keys[i / (kChunk / 2)];
        scores.at[i] = Products::score(products.at[i], step, scores.at[i]);
      }
      mask_edges(scores, mask);
      weights.from_scores(scores, reaches, is_pooled);
      return;
    }
    const Reaches* of_keys[kChunks];
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      of_keys[i] = args_.quantized.key_reaches + uint64_t{state_.tiles().chunks[slot][i]} * kChunk;
    }
    wait_product(products);
    const auto score = [&](int i, float reach) {
      scores.at[i] = Products::score(products.at[i], gpu::uneven_step(steps_[Scores::side(i)], reach));
    };
    gpu::for_each_key<0>(of_keys[0], gpu::key_reach, score);
    if constexpr (kChunks > 1) gpu::for_each_key<kChunk>(of_keys[1], gpu::key_reach, score);
    if (on_edge) {
      mask.chunk_masks[0].apply(scores, 1);
      if constexpr (kChunks > 1) mask.chunk_masks[1].template apply<kChunk>(scores, 1);
      mask_edges(scores, mask);
    }
    weights.from_uneven_scores(scores, of_keys, is_pooled);
  }

  // The slope and the queries are in 16 bits.
  BLOCKSIEVE_DEVICE void tilt(gpu::Operand<typename Config::Element, Config::kDim>& rows,
                              const gpu::RowTotals& totals) {
    gpu::Operand<typename Config::Element, Config::kDim> queries;
    state_.tiles().rows(state_.task_place()).read(state_.warp_in_tile() * gpu::kWarpRows, queries);
    // U = Q slope
    gpu::Accumulator<Config::kDim> products;
    products.clear();
    const int slot = state_.wait_slot();
    sm90::start_gemm_nn<false>(products, queries, state_.tiles().slot(slot));
    Tilt<typename Config::Element, Config::kDim> tilt(args_, state_.task(), args_.scale.sign);
    wait_gemm<0>(products);
    state_.release_slot(slot);
    tilt.aim(products, {totals.pooled_share(0), totals.pooled_share(1)});
    tilt.add_within_range(rows, products);
  }

  BLOCKSIEVE_DEVICE void mask_edges(Scores& scores, const StageMask<kChunks>& mask) const {
    if (!Config::kIsVideo && gpu::any_lane((mask.flags & mask.kOnEdge) != 0)) state_.mask_edges(scores, mask);
  }

  BLOCKSIEVE_DEVICE void receive_task() {
    state_.wait_task();
    stages_ = gpu::uniform(state_.task().stages);
    if (stages_ <= 0) return;
    const int first_row = state_.warp_in_tile() * gpu::kWarpRows + gpu::row_in_warp(0);
    const int rows = state_.task().queries.count;
    // Rows past the tile may be another sequence's.
    const auto read = [&](int side, int channel) {
      const int row = first_row + side * 8;
      const int byte = channel % kPanelChannels * 2 ^ (first_row & 7) * gpu::kVectorBytes;
      return row < rows ? *reinterpret_cast<const gpu::Piece*>(
                              state_.tiles().rows(state_.task_place()).at(channel / kPanelChannels, row) + byte)
                        : gpu::Piece{};
    };
    const gpu::QueryRows<typename Config::Element, Config::kDim, decltype(read)> own(read, args_.scale, channels(),
                                                                                     gpu::lane_index());
    own.quantize(queries_, steps_);
    is_bounded_ = gpu::all_lanes(gpu::bound_of_scores(queries_, steps_, channels()) <= gpu::WidePowers::kMostOctaves);
    if (!Config::kIsVideo && is_given(args_.lse)) {
#pragma unroll
      for (int side = 0; side < 2; ++side) mean_scores_[side] = own.mean_score(side);
    }
    __syncwarp();
  }

  BLOCKSIEVE_DEVICE void release_task() {
    wait_stored_rows();
    state_.release_task();
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE const ChannelFacts& channels() const {
    return args_.quantized.facts[state_.tiles().heads[state_.task_place()]];
  }

  const Arguments& args_;
  ConsumerState<Config> state_;

  // Of the current task.
  int stages_ = 0;
  gpu::Bytes<Config::kDim> queries_;
  float steps_[2] = {};
  bool is_bounded_ = false;  // whether its scores suit WidePowers
  float mean_scores_[2] = {};
};

}  // namespace blocksieve::sm90::eight_bit
