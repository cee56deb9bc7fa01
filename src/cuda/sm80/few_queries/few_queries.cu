// A few queries over many keys, on mma.sync: see few_queries.hpp.
//
// Each warp takes its own 16 keys of every chunk, with buffers of its own, so that none waits for another. It refills a
// buffer as soon as it has read it:
//
//   loading     K0 V0    K1    V1    K2 ...
//   computing         S0    O0    S1    ...
#include "cuda/runtime/kernel.cuh"
#include "cuda/sm80/common/products.cuh"
#include "cuda/sm80/few_queries/join.cuh"

namespace blocksieve::sm80 {

template <typename ElementType, int kHeadDim>
struct FewQueriesConfig {
  using Element = ElementType;
  static constexpr int kDim = kHeadDim;
  static constexpr int kThreads = kFewQueryWarps * gpu::kWarp;
  static constexpr int kStepKeys = kChunk / kFewQueryWarps;

  struct Partial {
    PartialRow row;
    float sums[kDim];
  };

  struct SharedMemory {
    Tile<gpu::kWarpRows, kDim> queries;
    union {
      Tile<kStepKeys, kDim> buffers[kFewQueryWarps][2];
      Partial partials[gpu::kWarpRows][kFewQueryWarps];  // at the end
    };
    uint16_t seen[gpu::kWarpRows][kFewQueryWarps]
                 [kListedChunks + 2];  // a bit for each key. The padding spreads the rows over the banks.
    // There are too few registers for these.
    Tokens keys_and_values[2];
    Sequence sequence;
  };
};

namespace {

// A thread's share of 16 rows and one part of the keys.
template <typename Config>
class BandOfRows {
  using Element = Config::Element;
  static constexpr int kStepKeys = Config::kStepKeys;

 public:
  BLOCKSIEVE_DEVICE BandOfRows(const FewQueries& job, Config::SharedMemory& shared)
      : job_(job),
        shared_(shared),
        part_(find_part()),
        sequence_(shared.sequence),
        first_row_(static_cast<int>(blockIdx.x % job.bands) * gpu::kWarpRows),
        warp_(gpu::warp_index()) {}

  BLOCKSIEVE_DEVICE void run() {
    if (threadIdx.x == 0) {
      shared_.sequence = Sequence(job_.rules, part_.batch);
      const gpu::Run keys{static_cast<int>(sequence_.slab), part_.head, sequence_.keys.start, sequence_.length};
      shared_.keys_and_values[0] = Tokens::of(job_.k, keys);
      shared_.keys_and_values[1] = Tokens::of(job_.v, keys);
    }
    __syncthreads();
    rows_ = std::min(sequence_.queries.count * job_.group - first_row_, int{gpu::kWarpRows});
    const int end = std::min(part_.first + part_.rows, sequence_.length);
    if (rows_ <= 0 || (job_.partials != nullptr && end <= part_.first)) return;
    shared_.queries.template start_gathering<Config::kThreads>(rows_, static_cast<int>(job_.q.shape[3]), [&](int row) {
      return query_row(row).template in<uint16_t>(job_.q, sequence_);
    });
    out_.clear();
#pragma unroll 1
    for (int first = part_.first; first < end; first += kListedChunks * kChunk) {
      const int chunks = std::min(ceil_div(end - first, int{kChunk}), int{kListedChunks});
#pragma unroll 1
      for (auto index = static_cast<int>(threadIdx.x / gpu::kWarpRows); index < chunks;
           index += Config::kThreads / gpu::kWarpRows) {
        list_seen_keys(first / kChunk + index, index);
      }
      wait_tiles();
      attend(first + warp_ * kStepKeys, chunks);
      __syncthreads();
    }
    wait_tiles();  // for the queries, if there was no key
    epilogue();
  }

 private:
  [[nodiscard]] BLOCKSIEVE_DEVICE int part_number() const { return static_cast<int>(blockIdx.x / job_.bands); }

  // Even a sequence with no key has a part, if there is no second kernel to give it zeros.
  [[nodiscard]] BLOCKSIEVE_DEVICE gpu::Tiling::Tile find_part() const {
    if (job_.partials != nullptr) return job_.parts.tile(part_number());
    return {part_number() / job_.kv_heads, part_number() % job_.kv_heads, 0, job_.rules.kv_tokens};
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE QueryRow query_row(int row) const { return {job_, part_.head, first_row_ + row}; }

  // Each row may have a mask and ranges of its own.
  BLOCKSIEVE_DEVICE void list_seen_keys(int chunk, int index) {
    const auto row = static_cast<int>(threadIdx.x % gpu::kWarpRows);
    uint64_t seen = 0;
    if (row < rows_) {
      const QueryRow at = query_row(row);
      const KeyRange range(job_.rules, sequence_, at.head, at.query);
      Cover cover = range.cover(at.query, 1);
      cover.reached = cover.reached.within({chunk, chunk + 1});
      if (cover.reached.size() > 0 && Walk(cover, job_.rules.mask, part_.batch, at.head, at.query).next() == chunk) {
        seen = range.meets(at.query, chunk * kChunk);
      }
    }
#pragma unroll
    for (int warp = 0; warp < kFewQueryWarps; ++warp) shared_.seen[row][warp][index] = seen >> warp * kStepKeys;
  }

  // The warp's keys of the listed chunks, of which `first_key` is the first.
  BLOCKSIEVE_DEVICE void attend(int first_key, int chunks) {
    static_assert(kListedChunks == gpu::kWarp);
    uint32_t of_any_row = 0;
#pragma unroll 1
    for (int row = 0; row < rows_ && gpu::lane_index() < chunks; ++row)
      of_any_row |= shared_.seen[row][warp_][gpu::lane_index()];
    uint32_t steps = gpu::lanes_where(of_any_row != 0);
    auto& buffers = shared_.buffers[warp_];
    const auto load_next = [&](int which) {
      __syncwarp();
      if (steps != 0) {
        buffers[which].template start_loading<gpu::kWarp>(
            starting_at(shared_.keys_and_values[which], first_key + lowest_bit(steps) * kChunk), fresh_lane_index());
      }
      gpu::commit_copies();
    };
    load_next(0);
    load_next(1);
#pragma unroll 1
    while (steps != 0) {
      const int index = lowest_bit(steps);
      steps &= steps - 1;
      const uint32_t seen[2] = {shared_.seen[gpu::row_in_warp(0)][warp_][index],
                                shared_.seen[gpu::row_in_warp(1)][warp_][index]};
      // S = Q K^T
      gpu::Accumulator<kStepKeys> scores[1];
      gpu::wait_earlier_copies();
      gemm_nt<Element>(scores, shared_.queries, 0, buffers[0]);
      load_next(0);
      // P = exp2(scale (S - m))
      adjust(scores[0], seen, first_key + index * kChunk);
      float factors[2];
      softmax_.update(scores[0], job_.scale, factors, gpu::Counted::kAll);
      gpu::Operand<Element, kStepKeys> weights;
      weights.round_from(scores[0]);
      sums_[0] *= factors[0];
      sums_[1] *= factors[1];
      weights.add_rows_to(sums_);
      // O = factor O + P V
      gpu::wait_earlier_copies();
      add_values(weights, buffers[1], factors, seen);
      load_next(1);
    }
  }

  // For the sign of the scale, ALiBi, and hidden keys.
  BLOCKSIEVE_DEVICE void adjust(gpu::Accumulator<kStepKeys>& scores, const uint32_t (&seen)[2], int first_key) const {
    scores.scale_rows({job_.score_factor, job_.score_factor});
    if (is_given(job_.modifiers.slopes)) {
#pragma unroll
      for (int i = 0; i < scores.kSize; ++i) {
        const QueryRow at = query_row(std::min(gpu::row_in_warp(scores.side(i)), rows_ - 1));
        const int distance = abs(at.query + sequence_.shift() - first_key - scores.column(i));
        scores.at[i] -= job_.modifiers.slope(part_.batch, at.head) * std::numbers::log2e_v<float> * distance;
      }
    }
#pragma unroll
    for (int i = 0; i < scores.kSize; ++i) {
      scores.at[i] = (seen[scores.side(i)] >> scores.column(i) & 1) != 0 ? scores.at[i] : -INFINITY;
    }
  }

  // A row that sees none of these keys stays as it is: they may be another head's, and their values NaN.
  BLOCKSIEVE_DEVICE void add_values(const gpu::Operand<Element, kStepKeys>& weights,
                                    const Tile<kStepKeys, Config::kDim>& values, const float (&factors)[2],
                                    const uint32_t (&seen)[2]) {
    const auto squares = values.by_columns(fresh_lane_index());
#pragma unroll
    for (int channel = 0; channel < Config::kDim; channel += 16) {
      if (is_padding(channel, static_cast<int>(job_.v.shape[3]))) break;
      uint32_t columns[4];
      squares.template read<true>(0, channel, columns);
      gpu::Accumulator<16> part;
      part.clear();
      multiply_add_twice<Element>(part, 0, weights.at, columns);
#pragma unroll
      for (int i = 0; i < gpu::Accumulator<16>::kSize; ++i) {
        float& sum = out_.at[channel / 2 + i];
        const int side = gpu::Accumulator<16>::side(i);
        sum = seen[side] != 0 ? fmaf(sum, factors[side], part.at[i]) : sum;
      }
    }
  }

  BLOCKSIEVE_DEVICE void epilogue() {
    const gpu::RowTotals totals =
        softmax_.finish(float2{gpu::sum_over(gpu::kQuad, sums_[0]), gpu::sum_over(gpu::kQuad, sums_[1])}, job_.scale);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      if (gpu::row_in_warp(side) >= rows_) continue;
      auto& [row, sums] = shared_.partials[gpu::row_in_warp(side)][warp_];
      if (gpu::lane_index() % gpu::kQuad == 0) {
        row = {side == 0 ? softmax_.reference().x : softmax_.reference().y, totals.sum[side], totals.exact_sum[side]};
      }
#pragma unroll
      for (int i = 2 * side; i < out_.kSize; i += 4) {
        reinterpret_cast<float2&>(sums[out_.column(i)]) = {out_.at[i], out_.at[i + 1]};
      }
    }
    __syncthreads();
    constexpr int kRuns = Config::kDim / kJoinedChannels;
#pragma unroll 1
    for (int item = warp_; item < rows_ * kRuns; item += kFewQueryWarps) {
      const int row = item / kRuns;
      const JoinedRow joined(reinterpret_cast<const std::byte*>(shared_.partials[row]),
                             sizeof(typename Config::Partial), {0, kFewQueryWarps}, kPartsOfAWarp,
                             item % kRuns * kJoinedChannels, job_.scale);
      if (job_.partials == nullptr) {
        joined.store_result<Element>(job_, sequence_, query_row(row));
      } else {
        joined.store_partial(
            job_.partials + (int64_t{part_number()} * job_.rows + first_row_ + row) * job_.partial_bytes(),
            item % kRuns == 0);
      }
    }
  }

  const FewQueries& job_;
  Config::SharedMemory& shared_;
  gpu::Tiling::Tile part_;
  const Sequence& sequence_;
  int first_row_;
  int rows_ = 0;
  int warp_;
  gpu::OnlineSoftmax<Element> softmax_;
  float sums_[2] = {};  // of the lane's rounded weights
  gpu::Accumulator<Config::kDim> out_;
};

// A CTA takes kJoinedChannels of a row.
template <typename Element>
BLOCKSIEVE_DEVICE void join_parts(const FewQueries& job) {
  __shared__ struct {
    PartialRow row;
    float sums[kJoinedChannels];
  } of_warps[kMostJoiningWarps];
  const uint32_t runs = job.width / kJoinedChannels;
  const uint32_t head = blockIdx.x / runs / job.rows;
  const auto batch = static_cast<int>(head / job.kv_heads);
  const auto kv_head = static_cast<int>(head % job.kv_heads);
  const auto row = static_cast<int>(blockIdx.x / runs % job.rows);
  const auto channel = static_cast<int>(blockIdx.x % runs * kJoinedChannels);
  const Sequence sequence(job.rules, batch);
  const QueryRow at(job, kv_head, row);
  gpu::wait_for_earlier_kernels();
  if (at.query >= sequence.queries.count) return;

  const int warp = gpu::warp_index();
  const auto warps = static_cast<int>(blockDim.x / gpu::kWarp);
  const int64_t first = job.parts.first_tile(batch, kv_head, sequence.keys.start);
  const Interval parts{warp * kPartsOfAWarp, ceil_div(sequence.length, job.parts.rows())};
  JoinedRow joined(job.partials + (first * job.rows + row) * job.partial_bytes(),
                   int64_t{job.rows} * job.partial_bytes(), parts, warps * kPartsOfAWarp, channel, job.scale);
  joined.move_to(0);
  joined.store_partial(reinterpret_cast<std::byte*>(&of_warps[warp]), true);
  __syncthreads();
  if (warp > 0) return;
  JoinedRow all(reinterpret_cast<const std::byte*>(of_warps), sizeof(of_warps[0]), {0, warps}, kPartsOfAWarp, 0,
                job.scale);
  all.move_to(channel);
  all.store_result<Element>(job, sequence, at);
}

}  // namespace

#define SM80_FEW_QUERIES(name, dtype, dim, threads, shared_bytes)                                  \
  using name##_config = FewQueriesConfig<gpu::ElementOf<dtype>, dim>;                              \
  static_assert(gpu::needs_are<name##_config, threads, shared_bytes>());                           \
  extern "C" __global__ void __launch_bounds__(threads, few_query_ctas(dim))                       \
      name(const __grid_constant__ FewQueries job) {                                               \
    extern __shared__ __align__(128) std::byte memory[];                                           \
    gpu::let_next_kernel_start();                                                                  \
    BandOfRows<name##_config>(job, *reinterpret_cast<name##_config::SharedMemory*>(memory)).run(); \
  }
BLOCKSIEVE_DEFINE_KERNELS(kFewQueries, BLOCKSIEVE_SM80_FEW_QUERIES, SM80_FEW_QUERIES);

#define SM80_JOIN_PARTS(name, dtype)                                          \
  extern "C" __global__ void __launch_bounds__(kMostJoiningWarps* gpu::kWarp) \
      name(const __grid_constant__ FewQueries job) {                          \
    join_parts<gpu::ElementOf<dtype>>(job);                                   \
  }
BLOCKSIEVE_DEFINE_KERNELS(kJoinParts, BLOCKSIEVE_SM80_JOIN_PARTS, SM80_JOIN_PARTS);

}  // namespace blocksieve::sm80
