// Finds the tail's terms of second order by video/stages/moments.hpp. One kernel sums over parts of each head's sample,
// and a second joins the parts, in a fixed order.
#include "cuda/common/tokens/teams.cuh"
#include "cuda/runtime/kernel.cuh"
#include "cuda/video/tail/moments.hpp"
#include "cuda/warp/mma.cuh"
#include "cuda/warp/shared.cuh"

namespace blocksieve::gpu {
namespace {

// Of a step's keys or values, in bfloat16 for its range. The padding spreads a column over the banks.
struct Deviations {
  Piece rows[kChunk][kSquare / Piece::kChannels + 1];

  BLOCKSIEVE_DEVICE void write(int key, int channel, const float (&values)[Piece::kChannels]) {
    if (Interval{0, kSquare}.has(channel)) rows[key][channel / Piece::kChannels] = Piece::of<__nv_bfloat16>(values);
  }

  // Four transposed matrices of 8 x 8, of which the lane points at this row.
  BLOCKSIEVE_DEVICE void read(int key, int channel, uint32_t (&words)[4]) const {
    read_matrices<true>(words, shared_address(&rows[key][channel / Piece::kChannels]));
  }
};

// The part of the covariance that a CTA sums: its first key channel and value channel, and a step's terms.
struct Square {
  Deviations& keys;
  Deviations& values;
  int row;
  int column;
};

// A warp's 32 key channels by 32 value channels of a square.
class Covariance {
 public:
  BLOCKSIEVE_DEVICE explicit Covariance(int warp)
      : first_row_(warp / 4 * 2 * kWarpRows), first_column_(warp % 4 * kColumns) {
#pragma unroll
    for (Accumulator<kColumns>& of_band : sums_) of_band.clear();
  }

  BLOCKSIEVE_DEVICE void add(const Deviations& keys, const Deviations& values) {
    const int lane = lane_index();
#pragma unroll
    for (int key = 0; key < kChunk; key += 16) {
      uint32_t left[2][4];
#pragma unroll
      for (int band = 0; band < 2; ++band) {
        keys.read(key + lane % 8 + lane / 16 * 8, first_row_ + band * kWarpRows + lane / 8 % 2 * 8, left[band]);
      }
#pragma unroll
      for (int column = 0; column < kColumns; column += 16) {
        uint32_t right[4];
        values.read(key + lane % 16, first_column_ + column + lane / 16 * 8, right);
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          multiply_add<__nv_bfloat16>(&sums_[i / 2].at[column / 2 + i % 2 * 4], left[i / 2], &right[i % 2 * 2]);
        }
      }
    }
  }

  BLOCKSIEVE_DEVICE void store(float* matrix, int side, int square_row, int square_column) const {
#pragma unroll
    for (int band = 0; band < 2; ++band) {
#pragma unroll
      for (int i = 0; i < Accumulator<kColumns>::kSize; i += 2) {
        const int row = square_row + first_row_ + band * kWarpRows + row_in_warp(Accumulator<kColumns>::side(i));
        const int column = square_column + first_column_ + Accumulator<kColumns>::column(i);
        if (row >= side || column >= side) continue;
        *reinterpret_cast<float2*>(matrix + row * side + column) = {sums_[band].at[i], sums_[band].at[i + 1]};
      }
    }
  }

 private:
  static constexpr int kColumns = kSquare / 4;
  static_assert(kSamplingWarps * 2 * kWarpRows * kColumns == kSquare * kSquare);

  int first_row_;
  int first_column_;
  Accumulator<kColumns> sums_[2];
};

template <typename Element>
BLOCKSIEVE_DEVICE void subtract(float (&deviations)[Piece::kChannels], const Piece& token, const Piece& pooled) {
  float centre[Piece::kChannels];
  token.widen_to<Element>(deviations);
  pooled.widen_to<Element>(centre);
#pragma unroll
  for (int i = 0; i < Piece::kChannels; ++i) deviations[i] -= centre[i];
}

// A warp's keys of each step: a quarter of the sampled ones of a block. A team has a few of them.
template <typename Format, int kWidth>
class Sampler {
  using Rows = Format::Rows;
  static constexpr int kLanes = Teams(kWidth).lanes;
  static constexpr int kWarpKeys = kChunk / kSamplingWarps;
  static constexpr int kTeams = kWarp / kLanes;
  static constexpr int kTeamKeys = kWarpKeys / kTeams;

 public:
  BLOCKSIEVE_DEVICE Sampler(const Moments& job, int64_t batch, int64_t head)
      : job_(job),
        batch_(batch),
        head_(head),
        blocks_(job.rivals(batch)),
        length_(job.layout.length(batch)),
        warp_(warp_index()) {}

  [[nodiscard]] BLOCKSIEVE_DEVICE int blocks() const { return blocks_.count(); }

  // Of the step that starts at this sampled block: the token of the warp's key `lane % kWarpKeys`. It is
  // checked only when it is used, so that nothing waits for it here.
  [[nodiscard]] BLOCKSIEVE_DEVICE int own_token(int first) const {
    const int slot = Moments::sampled_slot(block_of(first).row, sampled(lane_index() % kWarpKeys));
    return first < blocks() ? *element_at<int32_t>(job_.keys.order, batch_, head_, slot) : 0;
  }

  BLOCKSIEVE_DEVICE void prefetch(int own_token) const {
    const int token = token_of(own_token, lane_index() / kQuad);
    Rows(job_.keys.tokens, batch_, head_).prefetch(token);
    Rows(job_.values.tokens, batch_, head_).prefetch(token);
  }

  // Calls `wait()` before it writes the deviations. The values' are weighted.
  template <typename Wait>
  BLOCKSIEVE_DEVICE void sample(int first, int own_token, const Square& square, const Wait& wait) {
    const RowIndex block = block_of(first);
    const int channel = lane_index() % kLanes * Piece::kChannels;
    KeyAndValue tokens[kTeamKeys];
#pragma unroll
    for (int i = 0; i < kTeamKeys; ++i) {
      const int token = token_of(own_token, key_of(i));
      tokens[i] = {Rows(job_.keys.tokens, batch_, head_).read(token, channel),
                   Rows(job_.values.tokens, batch_, head_).read(token, channel)};
    }
    const KeyAndValue pooled{Rows(job_.pooled_keys, batch_, head_).read(block.row, channel),
                             Rows(job_.pooled_values, batch_, head_).read(block.row, channel)};
    const float entropy = *element_at<float>(job_.entropies, batch_, head_, block.row);
    const float spread = *element_at<float>(job_.spreads, batch_, head_, block.row);
    float probe[Piece::kChannels];
#pragma unroll
    for (int c = 0; c < Piece::kChannels; ++c)
      probe[c] = channel + c < job_.dim ? element_at<float>(job_.probe, batch_, head_)[channel + c] : 0;
    wait();

    // Each lane ends with the three products of one of its team's keys, and weighs that alone.
    const int own_key = lane_index() % kTeamKeys;
    float own[3] = {};
#pragma unroll
    for (int i = 0; i < kTeamKeys; ++i) {
      // Past the head size a key has zeros, and any offsets will do.
      const auto offset = *reinterpret_cast<const Channels*>(
          job_.offset_for(block, index_of(first), sampled(key_of(i))) + (channel < job_.dim ? channel : 0));
      float key[Piece::kChannels];
      float value[Piece::kChannels];
      subtract<typename Format::Element>(key, tokens[i].key, pooled.key);
      subtract<typename Format::Element>(value, tokens[i].value, pooled.value);
      square.keys.write(warp_ * kWarpKeys + key_of(i), channel - square.row, key);
      const float products[3] = {dot(probe, key), dot(offset.at, key), dot(value, value)};
#pragma unroll
      for (int j = 0; j < 3; ++j) own[j] = own_key == i ? products[j] : own[j];
    }
    const float own_factor = index_of(first) < blocks() ? sums_.add(own[0], entropy, spread, own[1], own[2]) : 0;
#pragma unroll
    for (int i = 0; i < kTeamKeys; ++i) {
      const float factor = __shfl_sync(kAllLanes, own_factor, i, kLanes);
      float value[Piece::kChannels];
      subtract<typename Format::Element>(value, tokens[i].value, pooled.value);
#pragma unroll
      for (float& deviation : value) deviation *= factor;
      square.values.write(warp_ * kWarpKeys + key_of(i), channel - square.column, value);
    }
  }

  // Over the warp's keys. Several lanes have added each, and the first counts.
  [[nodiscard]] BLOCKSIEVE_DEVICE MomentSums sums() const {
    const auto total = [](float own) { return sum_over(kWarp, lane_index() % kLanes < kTeamKeys ? own : 0); };
    return {total(sums_.weights), total(sums_.value_squares), total(sums_.score_squares), total(sums_.spreads)};
  }

 private:
  static BLOCKSIEVE_DEVICE int key_of(int i) { return i * kTeams + lane_index() / kLanes; }

  // A caller's order may be wrong, and any token but a hidden one will do then.
  [[nodiscard]] BLOCKSIEVE_DEVICE int token_of(int own_token, int lane) const {
    const int token = __shfl_sync(kAllLanes, own_token, lane);
    return Interval{0, length_}.has(token) ? token : 0;
  }

  static BLOCKSIEVE_DEVICE float dot(const float (&first)[Piece::kChannels], const float (&second)[Piece::kChannels]) {
    return Teams(kWidth).dot(first, second);
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE int sampled(int key) const { return warp_ * kWarpKeys % kSampledKeys + key; }
  [[nodiscard]] BLOCKSIEVE_DEVICE int index_of(int first) const { return first + warp_ * kWarpKeys / kSampledKeys; }
  // A short step repeats its last block, which then adds nothing.
  [[nodiscard]] BLOCKSIEVE_DEVICE RowIndex block_of(int first) const {
    return {batch_, head_, blocks_[std::min(index_of(first), blocks() - 1)]};
  }

  const Moments& job_;
  int64_t batch_;
  int64_t head_;
  SampledBlocks blocks_;
  int length_;
  int warp_;
  MomentSums sums_{};
};

// A CTA takes a square of a part. Its steps are a chain of latencies, so each fetches for the next two.
template <typename Format, int kWidth>
BLOCKSIEVE_DEVICE void sum_moments(const Moments& job, const Parts& parts) {
  __shared__ Deviations of_keys;
  __shared__ Deviations of_values;
  __shared__ MomentSums of_warps[kSamplingWarps];

  const auto [flat_head, part, index] = RowIndex::of(blockIdx.x, parts.count, parts.squares * parts.squares);
  const Square square{of_keys, of_values, index / parts.squares * kSquare, index % parts.squares * kSquare};
  Sampler<Format, kWidth> sampler(job, flat_head / job.kv_heads, flat_head % job.kv_heads);
  const int warp = warp_index();
  Covariance covariance(warp);
  const int step = parts.count * kStepBlocks;
  auto first = static_cast<int>(part * kStepBlocks);
  wait_for_earlier_kernels();
  int token = sampler.own_token(first);
  int next_token = sampler.own_token(first + step);
  for (; first < sampler.blocks(); first += step) {
    const int later_token = sampler.own_token(first + 2 * step);
    sampler.sample(first, token, square, [&] {
      sampler.prefetch(next_token);
      __syncthreads();
    });
    __syncthreads();
    covariance.add(of_keys, of_values);
    token = next_token;
    next_token = later_token;
  }

  const int64_t flat_part = flat_head * parts.count + part;
  covariance.store(parts.covariances + flat_part * parts.side * parts.side, parts.side, square.row, square.column);
  const MomentSums of_warp = sampler.sums();
  if (lane_index() == 0) of_warps[warp] = of_warp;
  __syncthreads();
  if (threadIdx.x != 0 || index != 0) return;
  MomentSums all{};
  for (const MomentSums& own : of_warps) all.add(own);
  parts.sums[flat_part] = all;
}

// By a joining CTA, of which a few threads share each column.
template <typename Element>
BLOCKSIEVE_DEVICE void write_slope(const Moments& job, int64_t batch, int64_t head, const float* covariance, int side,
                                   float factor) {
  constexpr int kThreads = kJoiningWarps * kWarp;
  constexpr int kAhead = 8;
  __shared__ float parts[kThreads];
  const int width = job.dim > kSquare ? kMaxDim : kSquare;
  const int step = kThreads / width;
  const auto thread = static_cast<int>(threadIdx.x);
  const int column = thread % width;
  const float* const probes = element_at<float>(job.probe, batch, head);
  auto* const slope = element_at<Element>(job.slope.matrix, batch, head, 0, column);
  float of_probe = 0;
  for (int first = thread / width; first < job.dim && column < job.dim; first += kAhead * step) {
    float entries[kAhead];
    float probe[kAhead];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const int row = std::min(first + i * step, job.dim - 1);
      entries[i] = covariance[row * side + column];
      probe[i] = probes[row];
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (first + i * step >= job.dim) break;
      const auto entry = static_cast<Element>(as_slope(factor * entries[i]));
      slope[(first + i * step) * job.slope.matrix.strides[2]] = entry;
      of_probe = fmaf(probe[i], static_cast<float>(entry), of_probe);
    }
  }
  parts[thread] = of_probe;
  __syncthreads();
  if (thread >= kMaxDim) return;
  float sum = 0;
  for (int part = thread; thread < width && part < kThreads; part += width) sum += parts[part];
  element_at<float>(job.slope.of_probe, batch, head)[thread] = sum;
}

// A CTA takes a head.
template <typename Element>
BLOCKSIEVE_DEVICE void join_moments(const Moments& job, const Parts& parts) {
  __shared__ float2 of_warps[kJoiningWarps];
  const int64_t flat_head = blockIdx.x;
  const int64_t batch = flat_head / job.kv_heads;
  const int64_t head = flat_head % job.kv_heads;
  const auto thread = static_cast<int>(threadIdx.x);
  wait_for_earlier_kernels();
  MomentSums sums{};
#pragma unroll 2
  for (int part = 0; part < parts.count; ++part) sums.add(parts.sums[flat_head * parts.count + part]);
  for (int block = thread; block < job.biases.shape[2]; block += kJoiningWarps * kWarp)
    job.write_bias({batch, head, block}, sums.gain());
  if (thread == 0) *element_at<float>(job.slope.reach, batch, head) = sums.reach();

  const float unit = 1 / (static_cast<float>(SampledBlocks(job.rivals(batch)).count()) * sums.reach());
  const int size = parts.side * parts.side;
  float* const covariances = parts.covariances + flat_head * parts.count * size;
  float products = 0;
  float squares = 0;
  constexpr int kStep = kJoiningWarps * kWarp * 4;
  constexpr int kAhead = 2;
  for (int first = thread * 4; first < size; first += kAhead * kStep) {
    float halves[kAhead][2][4] = {};  // of the even parts, and of the odd
#pragma unroll 2
    for (int pair = 0; pair < parts.count; pair += 2) {
#pragma unroll
      for (int j = 0; j < 2 * kAhead; ++j) {
        const int index = first + j / 2 * kStep;
        const float4 four =
            index < size ? *reinterpret_cast<const float4*>(covariances + (pair + j % 2) * size + index) : float4{};
        const float terms[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int i = 0; i < 4; ++i) halves[j / 2][j % 2][i] = fmaf(terms[i], unit, halves[j / 2][j % 2][i]);
      }
    }
#pragma unroll
    for (int j = 0; j < kAhead && first + j * kStep < size; ++j) {
      const auto& [even, odd] = halves[j];
      float both[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        both[i] = even[i] + odd[i];
        products += even[i] * odd[i];
        squares += both[i] * both[i];
      }
      *reinterpret_cast<float4*>(covariances + first + j * kStep) = {both[0], both[1], both[2], both[3]};
    }
  }
  const float2 of_warp{sum_over(kWarp, products), sum_over(kWarp, squares)};
  if (lane_index() == 0) of_warps[thread / kWarp] = of_warp;
  __syncthreads();
  static_assert(kJoiningWarps == kWarp);
  const float factor = credence(sum_over(kWarp, of_warps[lane_index()].x), sum_over(kWarp, of_warps[lane_index()].y));
  write_slope<Element>(job, batch, head, covariances, parts.side, factor);
}

}  // namespace

#define VIDEO_MOMENTS_SUM(name, dtype, is_vector, width)                 \
  extern "C" __global__ void __launch_bounds__(kSamplingWarps* kWarp, 1) \
      name(const __grid_constant__ Moments job, const Parts parts) {     \
    sum_moments<Format<dtype, is_vector>, width>(job, parts);            \
  }
BLOCKSIEVE_DEFINE_KERNELS(kSumMoments, BLOCKSIEVE_VIDEO_MOMENTS_SUM, VIDEO_MOMENTS_SUM);

#define VIDEO_MOMENTS_JOIN(name, dtype)                              \
  extern "C" __global__ void __launch_bounds__(kJoiningWarps* kWarp) \
      name(const __grid_constant__ Moments job, const Parts parts) { \
    join_moments<ElementOf<dtype>>(job, parts);                      \
  }
BLOCKSIEVE_DEFINE_KERNELS(kJoinMoments, BLOCKSIEVE_VIDEO_MOMENTS_JOIN, VIDEO_MOMENTS_JOIN);

}  // namespace blocksieve::gpu
