// Moves tokens into slots and back, and summarises blocks of slots on the way in.
#include "cuda/common/tokens/teams.cuh"
#include "cuda/runtime/kernel.cuh"
#include "cuda/video/gather/regroup.hpp"

namespace blocksieve::gpu {
namespace {

// A lane's channels of a block's summaries. Without kWhole it has only the mean.
template <typename Element, bool kWhole>
class Summary {
 public:
  BLOCKSIEVE_DEVICE Summary(const Teams& teams, float factor) : teams_(teams), factor_(factor) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      maximum_.words[i] = narrow<Element>(-INFINITY, -INFINITY);
      minimum_.words[i] = narrow<Element>(INFINITY, INFINITY);
    }
  }

  // An empty slot's piece is zeros.
  BLOCKSIEVE_DEVICE void add(const Piece& piece, bool exists) {
    float values[Piece::kChannels];
    piece.widen_to<Element>(values);
    totals_[kCount] += exists ? 1 : 0;
#pragma unroll
    for (int i = 0; i < Piece::kChannels; ++i) sum_[i] = fmaf(values[i], factor_, sum_[i]);
    if constexpr (kWhole) {
#pragma unroll
      for (int i = 0; exists && i < kWords; ++i) {
        as_pair(maximum_.words[i]) = __hmax2(as_pair(maximum_.words[i]), reinterpret_cast<const Pair&>(piece.words[i]));
        as_pair(minimum_.words[i]) = __hmin2(as_pair(minimum_.words[i]), reinterpret_cast<const Pair&>(piece.words[i]));
      }
      const float square = squared_norm(values);
      const float inverse_norm = rsqrtf(square + kLeastSquaredNorm);
      totals_[kOwnCosines] += square * inverse_norm * inverse_norm;
#pragma unroll
      for (int i = 0; i < Piece::kChannels; ++i) directions_[i] = fmaf(values[i], inverse_norm, directions_[i]);
    }
  }

  BLOCKSIEVE_DEVICE void write(const Gathering& job, const RowIndex& at) {
    teams_.add(totals_);
    teams_.add(sum_);
#pragma unroll
    for (float& sum : sum_) sum /= fmaxf(totals_[kCount], 1) * factor_;
    write_channels(job.mean, at, sum_);
    if constexpr (kWhole) {
      write_extreme(job.maximum, at, maximum_, [](float a, float b) { return fmaxf(a, b); });
      write_extreme(job.minimum, at, minimum_, [](float a, float b) { return fminf(a, b); });
      teams_.add(directions_);
      const float cosines = squared_norm(directions_) - totals_[kOwnCosines];
      if (is_given(job.cosines) && lane_index() == 0) {
        *element_at<float>(job.cosines, at.batch, at.head, at.row) = totals_[kCount] > 1 ? cosines : 0;
      }
    }
  }

 private:
  enum Total : uint8_t { kCount, kOwnCosines };
  using Pair = Operand<Element, Piece::kChannels>::Pair;
  static constexpr int kWords = Piece::kChannels / 2;

  static BLOCKSIEVE_DEVICE Pair& as_pair(uint32_t& word) { return reinterpret_cast<Pair&>(word); }

  // With no branch, so that the shuffles of several tokens overlap.
  [[nodiscard]] BLOCKSIEVE_DEVICE float squared_norm(const float (&values)[Piece::kChannels]) const {
    float sum = 0;
#pragma unroll
    for (const float value : values) sum = fmaf(value, value, sum);
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      const float other = __shfl_xor_sync(kAllLanes, sum, distance);
      if (distance < teams_.lanes) sum += other;
    }
    return sum;
  }

  template <typename Join>
  BLOCKSIEVE_DEVICE void write_extreme(const Tensor& tensor, const RowIndex& at, const Piece& own,
                                       const Join& join) const {
    float values[Piece::kChannels];
    own.widen_to<Element>(values);
    teams_.join(values, join);
    write_channels(tensor, at, values);
  }

  BLOCKSIEVE_DEVICE void write_channels(const Tensor& tensor, const RowIndex& at,
                                        const float (&values)[Piece::kChannels]) const {
    if (!is_given(tensor) || lane_index() >= teams_.lanes) return;
    TokenRows<false>(tensor, at.batch, at.head)
        .write(at.row, teams_.channel(), totals_[kCount] > 0 ? Piece::of<Element>(values) : Piece{});
  }

  const Teams& teams_;
  float factor_;
  float totals_[2] = {};
  float sum_[Piece::kChannels] = {};
  float directions_[Piece::kChannels] = {};
  Piece maximum_;
  Piece minimum_;
};

// A warp takes a block.
template <typename Format, bool kWhole>
BLOCKSIEVE_DEVICE void gather_blocks(const Gathering& job, const Teams& teams, float factor) {
  for_each_warp(job.all_blocks(), [&](int64_t flat) {
    const RowIndex at = RowIndex::of(flat, job.tokens.shape[1], job.blocks);
    const typename Format::Rows tokens(job.tokens, at.batch, at.head);
    const typename Format::Rows slots(job.slots, at.batch, at.head);
    Summary<typename Format::Element, kWhole> summary(teams, factor);
    for (int done = 0; done < job.block; done += kWarp) {
      teams.visit(
          job, at, at.row * job.block + done, std::min(job.block - done, int{kWarp}),
          [&](int /*slot*/, int token) { return tokens.read(token, teams.channel()); },
          [&](int slot, int token, const Piece& piece) {
            if (slot != kNoToken && job.has_slot(slot)) slots.write(slot, teams.channel(), piece);
            summary.add(piece, token != kNoToken);
          });
    }
    summary.write(job, at);
  });
}

// A warp takes a run of as many slots as it has lanes.
template <typename Rows>
BLOCKSIEVE_DEVICE void scatter_runs(const Regrouping& job, const Teams& teams) {
  for_each_warp(all_runs(job.slots), [&](int64_t flat) {
    const RowIndex at = RowIndex::of(flat, job.slots.shape[1], runs_per_head(job.slots));
    const Rows tokens(job.tokens, at.batch, at.head);
    const Rows slots(job.slots, at.batch, at.head);
    teams.visit(
        job, at, at.row * kWarp, kWarp, [&](int slot, int /*token*/) { return slots.read(slot, teams.channel()); },
        [&](int /*slot*/, int token, const Piece& piece) {
          if (token != kNoToken) tokens.write(token, teams.channel(), piece);
        });
  });
}

}  // namespace

#define VIDEO_GATHER(name, dtype, is_vector, is_whole)                                                           \
  extern "C" __global__ void name(const __grid_constant__ Gathering job, const __grid_constant__ TeamSize teams, \
                                  float factor) {                                                                \
    gather_blocks<Format<dtype, is_vector>, is_whole>(job, Teams(teams), factor);                                \
  }
BLOCKSIEVE_DEFINE_KERNELS(kGather, BLOCKSIEVE_VIDEO_GATHER, VIDEO_GATHER);

#define VIDEO_SCATTER(name, is_vector)                                                                              \
  extern "C" __global__ void name(const __grid_constant__ Regrouping job, const __grid_constant__ TeamSize teams) { \
    scatter_runs<TokenRows<is_vector>>(job, Teams(teams));                                                          \
  }
BLOCKSIEVE_DEFINE_KERNELS(kScatter, BLOCKSIEVE_VIDEO_SCATTER, VIDEO_SCATTER);

}  // namespace blocksieve::gpu
