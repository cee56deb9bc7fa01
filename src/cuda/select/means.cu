// A warp takes a block, a group of tokens at a time. It reads a group again only if that has strays to leave out.
#include "cuda/common/tokens/teams.cuh"
#include "cuda/runtime/kernel.cuh"
#include "cuda/select/means.hpp"
#include "cuda/select/strays.cuh"

namespace blocksieve::gpu {
namespace {

constexpr int kChannels = Piece::kChannels;

// A lane's channels of a token. Unlike a Piece, it may be float32.
template <typename Element>
struct alignas(kVectorBytes) Slice {
  Element at[kChannels];
};

template <typename Element, bool kIsVector>
BLOCKSIEVE_DEVICE Slice<Element> read_slice(const Tensor& tokens, const RowIndex& at, int channel) {
  const Element* const first = element_at<Element>(tokens, at.batch, at.head, at.row, channel);
  if constexpr (kIsVector) return *reinterpret_cast<const Slice<Element>*>(first);
  Slice<Element> slice{};
#pragma unroll
  for (int i = 0; i < kChannels; ++i) {
    if (channel + i < tokens.shape[3]) slice.at[i] = first[i * tokens.strides[3]];
  }
  return slice;
}

// Gives in `sum` the lane's part of the sum, times `share`, of those tokens from `first` on that `wanted` has a bit
// for. Writes the size of every token of the group, unless `sizes` is null.
template <typename Element, bool kIsVector>
BLOCKSIEVE_DEVICE void sum_group(float (&sum)[kChannels], uint32_t* sizes, const Tensor& tokens, const Teams& teams,
                                 const RowIndex& first, uint64_t wanted, float share) {
  constexpr int kAhead = 8;
  const int team_count = kWarp / teams.lanes;
  static_assert(kChunk % (kAhead * kWarp / Teams::kAhead) == 0);
#pragma unroll
  for (float& channel : sum) channel = 0;
  for (int token = lane_index() / teams.lanes; token < kChunk; token += kAhead * team_count) {
    Slice<Element> slices[kAhead] = {};
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      if (const int own = token + i * team_count; (wanted >> own & 1) != 0 && teams.channel() < tokens.shape[3]) {
        slices[i] = read_slice<Element, kIsVector>(tokens, {first.batch, first.head, first.row + own}, teams.channel());
      }
    }
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      uint32_t size = 0;
#pragma unroll
      for (int channel = 0; channel < kChannels; ++channel) {
        const auto value = static_cast<float>(slices[i].at[channel]);
        sum[channel] = fmaf(value, share, sum[channel]);
        size = max(size, size_of(value));
      }
      if (sizes == nullptr) continue;
      size = teams.largest(size);
      if (teams.channel() == 0) sizes[token + i * team_count] = size;
    }
  }
}

template <typename Element, bool kIsVector>
BLOCKSIEVE_DEVICE void find_block_means(const Tensor& tokens, const Visibility& rules, const Means& means,
                                        const Teams& teams) {
  __shared__ uint32_t all_sizes[kCoveringThreads / kWarp][kChunk];
  uint32_t* const sizes = means.without_strays ? all_sizes[warp_index()] : nullptr;
  const int64_t dim = tokens.shape[3];
  for_each_warp(tokens.shape[0] * tokens.shape[1] * means.blocks, [&](int64_t flat) {
    const auto [batch, head, block] = RowIndex::of(flat, tokens.shape[1], means.blocks);
    const int readable = Sequence(rules, batch).readable(block * means.block_tokens, means.block_tokens);
    const float share = 1.0F / static_cast<float>(std::max(readable, 1));
    float mean[kChannels] = {};
    int count = 0;
    for (int done = 0; done < readable; done += kChunk) {
      uint64_t wanted = Interval{0, readable}.bits_from(done);
      float sum[kChannels];
      for (uint32_t* unjudged = sizes;; unjudged = nullptr) {
        __syncwarp();
        sum_group<Element, kIsVector>(sum, unjudged, tokens, teams, {batch, head, block * means.block_tokens + done},
                                      wanted, share);
        __syncwarp();
        const uint64_t strays = unjudged != nullptr ? find_strays(unjudged) : 0;
        if (strays == 0) break;
        wanted &= ~strays;
      }
      count += __popcll(wanted);
#pragma unroll
      for (int i = 0; i < kChannels; ++i) mean[i] += sum[i];
    }
    teams.add(mean);
    const float gain = static_cast<float>(readable) / static_cast<float>(std::max(count, 1));
    float* const to = means.data + ((batch * tokens.shape[1] + head) * dim + teams.channel()) * means.blocks + block;
#pragma unroll
    for (int i = 0; i < kChannels; ++i) {
      if (lane_index() < teams.lanes && teams.channel() + i < dim) to[i * means.blocks] = mean[i] * gain;
    }
  });
}

}  // namespace

#define SELECT_BLOCK_MEANS(name, dtype, is_vector)                                                             \
  extern "C" __global__ void __launch_bounds__(kCoveringThreads)                                               \
      name(const __grid_constant__ Tensor tokens, const __grid_constant__ Visibility rules, const Means means, \
           const TeamSize teams) {                                                                             \
    find_block_means<ElementOf<dtype>, is_vector>(tokens, rules, means, Teams(teams));                         \
  }
BLOCKSIEVE_DEFINE_KERNELS(kBlockMeans, BLOCKSIEVE_SELECT_BLOCK_MEANS, SELECT_BLOCK_MEANS);

}  // namespace blocksieve::gpu
