// The forward pass in 16 bits on mma.sync, ldmatrix and cp.async, which every GPU from compute capability 8.0 on has.
//
// A CTA takes one tile of queries. Its four warps all load and all compute, each for its own rows. They list the tile's
// chunks together (chunk_list.cuh), and then for each chunk j:
//
//   Sj = Q Kj^T      m = max(m, max Sj)      Pj = exp2(scale (Sj - m))      [O | l] = rescaled [O | l] + Pj [Vj | 1]
//
// Two buffers alternate. At each | the threads wait for their copies and for each other (`wait_tiles`):
//
//   loading     Q K0 | V0    | K1 | V1    | K2 | ...
//   computing        | S0 P0 | O0 | S1 P1 | O1 | ...
#include "cuda/common/modifiers.cuh"
#include "cuda/runtime/kernel.cuh"
#include "cuda/sm80/forward/config.cuh"

namespace blocksieve::sm80 {

// A chunk's keys, and then its values, pass through the buffers in panels of kPanelDim channels.
template <typename Element, int kDim, int kRows, int kPanelDim>
struct ForwardConfig : ForwardShape<Element, kDim, kRows> {
  static constexpr int kPanel = kPanelDim;
  static constexpr int kPanels = kDim / kPanel;
  static constexpr bool kModifies = kRows == kChunk;

  struct SharedMemory {
    Tile<kRows, kDim> queries;  // and at the end the output
    Tile<kChunk, kPanel> buffers[2];
    Tokens keys_and_values[2];
    ChunkList<ForwardConfig::kThreads> chunk_list;
  };
  static_assert(sizeof(SharedMemory) <= kLeastSharedBytes);
};

namespace {

// A thread's part of a tile.
template <typename Config>
class Attention {
  using Element = Config::Element;
  static constexpr int kBands = Config::kBands;
  static constexpr int kPanels = Config::kPanels;

 public:
  BLOCKSIEVE_DEVICE Attention(const ForwardArguments& args, Config::SharedMemory& shared)
      : args_(args), shared_(shared) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) out_[band].clear();
  }

  // Steps count a chunk's panels, and the one after its last is the next chunk's first.
  BLOCKSIEVE_DEVICE void start_loading(int index, int step) {
    const ChunkRef ref = shared_.chunk_list[index + step / (2 * kPanels)];
    if (step % (2 * kPanels) == 0 && !ref.exists()) return;
    shared_.buffers[step % 2].template start_loading<Config::kThreads>(
        starting_at(shared_.keys_and_values[step / kPanels % 2], ref.first_key(), step % kPanels * Config::kPanel),
        fresh_thread_index());
  }

  BLOCKSIEVE_DEVICE void attend_chunk(int index) {
    shared_.chunk_list.prepare_mask(index, args_.chunks);
    // S = Q K^T
    gpu::Accumulator<kChunk> scores[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) scores[band].clear();
#pragma unroll
    for (int step = 0; step < kPanels; ++step) {
      wait_tiles();
      start_loading(index, step + 1);
      const int lane = fresh_lane_index();
      add_gemm_nt<Element, Config::kPanel>(scores, shared_.queries.by_columns(lane).from(Config::first_row(0)), 0,
                                           step * Config::kPanel, shared_.buffers[step % 2].by_rows(lane));
    }

    // P = exp2(scale (S - m)), l = factor l + sum P
    gpu::Operand<Element, kChunk> weights[kBands];
    float factors[kBands][2];
    online_softmax(index, scores, weights, factors);

    // O = factor O + P V
#pragma unroll
    for (int step = kPanels; step < 2 * kPanels; ++step) {
      wait_tiles();
      start_loading(index, step + 1);
      add_pv(out_, factors, weights, shared_.buffers[step % 2], step % kPanels * Config::kPanel,
             static_cast<int>(args_.v.shape[3]));
    }
  }

  // out = O / l
  BLOCKSIEVE_DEVICE void epilogue() {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const int row = Config::first_row(band);
      gpu::RowTotals totals = softmax_[band].finish(out_[band], scale().magnitude);
      totals.read_pooled_sums(out_[band]);
      gpu::Operand<Element, Config::kDim> rows;
      if (Config::kModifies) out_[band].scale_rows({args_.modifiers.kept_factor, args_.modifiers.kept_factor});
      totals.normalise(out_[band], rows);
      shared_.queries.store(row, rows, QueryTokens(args_.out, shared_.chunk_list.queries(), args_.chunks));
      totals.store(args_.lse, args_.chunks.shares, shared_.chunk_list.queries().from(row));
    }
  }

 private:
  [[nodiscard]] BLOCKSIEVE_DEVICE bool has_bias() const {
    return Config::kModifies && is_given(args_.modifiers.slopes);
  }

  // A bias is added to scores that are already scaled.
  [[nodiscard]] BLOCKSIEVE_DEVICE gpu::Scale scale() const { return has_bias() ? gpu::Scale{1, 1} : args_.scale; }

  BLOCKSIEVE_DEVICE void online_softmax(int index, gpu::Accumulator<kChunk> (&scores)[kBands],
                                        gpu::Operand<Element, kChunk> (&weights)[kBands], float (&factors)[kBands][2]) {
    const auto& chunk_list = shared_.chunk_list;
    const auto place = [&] {
      const auto& route = chunk_list.route();
      return gpu::Place<Side::kQueries>{route.tile().batch, route.query_head(),
                                        route.tile().first + Config::first_row(0), chunk_list[index].first_key()};
    };
    if (has_bias()) {
      place().add_bias(scores[0], args_.scale.magnitude * args_.scale.sign, args_.modifiers,
                       chunk_list.route().sequence().shift());
    }
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      // This branch also keeps ptxas from starting on both bands at once, and spilling.
      if (scale().sign <= 0 || chunk_list[index].on_edge()) [[unlikely]] {
        scores[band].scale_rows({static_cast<float>(scale().sign), static_cast<float>(scale().sign)});
        chunk_list.mask(scores[band], index, Config::first_row(band), args_.chunks, args_.scale.inverse);
      }
      softmax_[band].update(scores[band], scale().magnitude, factors[band],
                            is_given(args_.lse) ? gpu::Counted::kAll : gpu::Counted::kNone);
      weights[band].round_from(scores[band]);
    }
    sum_weights(out_, factors, weights, args_.chunks.is_pooled(chunk_list[index].chunk()));
    if (Config::kModifies && args_.modifiers.drops()) {
      place().drop(scores[0], 1, args_.modifiers);
      weights[0].round_from(scores[0]);
    }
  }

  const ForwardArguments& args_;
  Config::SharedMemory& shared_;
  gpu::OnlineSoftmax<Element> softmax_[kBands];
  gpu::Accumulator<Config::kDim + gpu::kSumColumns> out_[kBands];
};

template <typename Config>
BLOCKSIEVE_DEVICE void attend_tile(const ForwardArguments& args) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Config::SharedMemory*>(memory);
  auto& chunk_list = shared.chunk_list;

  const gpu::Tiling::Tile tile = args.order.tile(static_cast<int>(blockIdx.x));
  if (tile.rows == 0) return;
  if (threadIdx.x == 0) {
    chunk_list.start(args.order.sweep, tile);
    shared.keys_and_values[0] = Tokens::of(args.k, chunk_list.keys());
    shared.keys_and_values[1] = Tokens::of(args.v, chunk_list.keys());
  }
  __syncthreads();
  shared.queries.template start_gathering<Config::kThreads>(QueryTokens(args.q, chunk_list.queries(), args.chunks));

  Attention<Config> attention(args, shared);
  while (chunk_list.fill(args.chunks)) {
    attention.start_loading(0, 0);
    for (int index = 0; chunk_list[index].exists(); ++index) attention.attend_chunk(index);
  }
  wait_tiles();  // for the queries, if there was no chunk
  attention.epilogue();
}

}  // namespace

#define SM80_FORWARD(name, dtype, dim, rows, panel, threads, shared_bytes)      \
  using name##_config = ForwardConfig<gpu::ElementOf<dtype>, dim, rows, panel>; \
  static_assert(gpu::needs_are<name##_config, threads, shared_bytes>());        \
  extern "C" __global__ void __launch_bounds__(threads, name##_config::kCtas)   \
      name(const __grid_constant__ ForwardArguments args) {                     \
    attend_tile<name##_config>(args);                                           \
  }
BLOCKSIEVE_DEFINE_KERNELS(kForward, BLOCKSIEVE_SM80_FORWARD, SM80_FORWARD);

}  // namespace blocksieve::sm80
