// Attention in 16 bits on mma.sync, ldmatrix and cp.async, which every GPU from compute capability 8.0 on has.
#include "cuda/sm80/common/modifiers.cuh"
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
    Itinerary<ForwardConfig::kThreads> itinerary;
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

  // Steps count a visit's panels, and the one after its last is the next visit's first.
  BLOCKSIEVE_DEVICE void start_loading(int turn, int step) {
    const Visit visit = shared_.itinerary[turn + step / (2 * kPanels)];
    if (step % (2 * kPanels) == 0 && !visit.exists()) return;
    shared_.buffers[step % 2].template start_loading<Config::kThreads>(
        starting_at(shared_.keys_and_values[step / kPanels % 2], visit.first_key(), step % kPanels * Config::kPanel),
        fresh_thread_index());
  }

  BLOCKSIEVE_DEVICE void visit(int turn) {
    shared_.itinerary.prepare_mask(turn, args_.chunks);
    gpu::Sums<kChunk> scores[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) scores[band].clear();
#pragma unroll
    for (int step = 0; step < kPanels; ++step) {
      await_tiles();
      start_loading(turn, step + 1);
      const int lane = fresh_lane_index();
      add_scores<Element, Config::kPanel>(scores, shared_.queries.by_columns(lane).from(Config::first_row(0)), 0,
                                          step * Config::kPanel, shared_.buffers[step % 2].by_rows(lane));
    }

    gpu::Operand<Element, kChunk> weights[kBands];
    float factors[kBands][2];
    take_softmax(turn, scores, weights, factors);

#pragma unroll
    for (int step = kPanels; step < 2 * kPanels; ++step) {
      await_tiles();
      start_loading(turn, step + 1);
      weigh(out_, factors, weights, shared_.buffers[step % 2], step % kPanels * Config::kPanel,
            static_cast<int>(args_.v.shape[3]));
    }
  }

  BLOCKSIEVE_DEVICE void store() {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const int row = Config::first_row(band);
      gpu::RowTotals totals = softmax_[band].finish(out_[band], scale().magnitude);
      totals.read_pooled_sums(out_[band]);
      gpu::Operand<Element, Config::kDim> rows;
      if (Config::kModifies) out_[band].scale_rows({args_.modifiers.kept_factor, args_.modifiers.kept_factor});
      totals.normalise(out_[band], rows);
      shared_.queries.store(row, rows, Tokens::of(args_.out, shared_.itinerary.queries()));
      totals.store(args_.lse, args_.chunks.shares, shared_.itinerary.queries().from(row));
    }
  }

 private:
  [[nodiscard]] BLOCKSIEVE_DEVICE bool has_bias() const {
    return Config::kModifies && is_given(args_.modifiers.slopes);
  }

  // A bias is added to scores that are already scaled.
  [[nodiscard]] BLOCKSIEVE_DEVICE gpu::Scale scale() const { return has_bias() ? gpu::Scale{1, 1} : args_.scale; }

  BLOCKSIEVE_DEVICE void take_softmax(int turn, gpu::Sums<kChunk> (&scores)[kBands],
                                      gpu::Operand<Element, kChunk> (&weights)[kBands], float (&factors)[kBands][2]) {
    const auto& itinerary = shared_.itinerary;
    const auto place = [&] {
      const auto& route = itinerary.route();
      return Place<Side::kQueries>{route, route.query_head(), Config::first_row(0), itinerary[turn].first_key()};
    };
    if (has_bias()) place().add_bias(scores[0], args_.scale.magnitude * args_.scale.sign, args_.modifiers);
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      // This branch also keeps ptxas from starting on both bands at once, and spilling.
      if (scale().sign <= 0 || itinerary[turn].on_edge()) [[unlikely]] {
        scores[band].scale_rows({static_cast<float>(scale().sign), static_cast<float>(scale().sign)});
        itinerary.mask(scores[band], turn, Config::first_row(band), args_.chunks, args_.scale.inverse);
      }
      softmax_[band].take(scores[band], scale().magnitude, weights[band], factors[band],
                          is_given(args_.lse) ? gpu::Counted::kAll : gpu::Counted::kNone);
    }
    sum_weights(out_, factors, weights, args_.chunks.is_pooled(itinerary[turn].chunk()));
    if (Config::kModifies && args_.modifiers.drops()) {
      place().drop(scores[0], 1, args_.modifiers);
      weights[0].round_from(scores[0]);
    }
  }

  const ForwardArguments& args_;
  Config::SharedMemory& shared_;
  gpu::RunningMaximum<Element> softmax_[kBands];
  gpu::Sums<Config::kDim + gpu::kSumColumns> out_[kBands];
};

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, Config::kCtas)
    attend(const __grid_constant__ ForwardArguments args) {
  extern __shared__ __align__(128) std::byte memory[];
  auto& shared = *reinterpret_cast<Config::SharedMemory*>(memory);
  auto& itinerary = shared.itinerary;

  const gpu::Tiling::Tile tile = args.order.tile(static_cast<int>(blockIdx.x));
  if (tile.rows == 0) return;
  if (threadIdx.x == 0) {
    itinerary.start(args.order.sweep, tile);
    shared.keys_and_values[0] = Tokens::of(args.k, itinerary.keys());
    shared.keys_and_values[1] = Tokens::of(args.v, itinerary.keys());
  }
  __syncthreads();
  shared.queries.template start_loading<Config::kThreads>(Tokens::of(args.q, itinerary.queries()));

  Attention<Config> attention(args, shared);
  while (itinerary.fill(args.chunks)) {
    attention.start_loading(0, 0);
    for (int turn = 0; itinerary[turn].exists(); ++turn) attention.visit(turn);
  }
  await_tiles();  // for the queries, if there was no visit
  attention.store();
}

template <typename Element, int kDim, int kRows, int kPanel = kDim>
ForwardKernel kernel_of() {
  using Config = ForwardConfig<Element, kDim, kRows, kPanel>;
  return ForwardKernel::of<Config>(attend<Config>);
}

template <typename Element>
ForwardKernel choose_shape(int dim, int rows, int shared_bytes) {
  if (dim > 128) return kernel_of<Element, 256, 64>();
  if (dim <= 64) return rows == 64 ? kernel_of<Element, 64, 64>() : kernel_of<Element, 64, 128>();
  if (rows == 64) return kernel_of<Element, 128, 64>();
  // Four warps keep a multiprocessor busy only if it holds two such CTAs.
  const ForwardKernel whole = kernel_of<Element, 128, 128>();
  return 2 * whole.needs.shared_bytes < shared_bytes ? whole : kernel_of<Element, 128, 128, 64>();
}

ForwardKernel choose_kernel(int32_t dtype, int dim, int rows, int shared_bytes) {
  return (dtype == BLOCKSIEVE_FLOAT16 ? choose_shape<__half> : choose_shape<__nv_bfloat16>)(dim, rows, shared_bytes);
}

}  // namespace

void launch_forward(const Problem& problem, const TileOrder& order, int shared_bytes, const Context& context) {
  launch(choose_kernel(problem.q.dtype, problem.dim, order.sweep.tiling.rows(), shared_bytes), problem, order, context);
}

void list_forward(std::vector<KernelNeeds>& kernels, int shared_bytes) {
  gpu::list_choices(kernels, kMaxDim,
                    [&](int32_t dtype, int dim, int rows) { return choose_kernel(dtype, dim, rows, shared_bytes); });
}

}  // namespace blocksieve::sm80
