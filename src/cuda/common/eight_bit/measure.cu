// Finds ChannelFacts from a sample of each head's queries, keys and values. Any facts give the right result but for
// rounding, since each group of keys finds its own reach.
#include "cuda/common/eight_bit/kept.cuh"
#include "cuda/common/eight_bit/packer.cuh"
#include "cuda/common/eight_bit/quantize.hpp"
#include "cuda/runtime/kernel.cuh"

namespace blocksieve::gpu {
namespace {

constexpr int kChannels = Piece::kChannels;
constexpr int kLanes = kWidestQuantized / kChannels;
constexpr int kWarps = kMeasuringWarps;
constexpr int kTeams = kWarps * kWarp / kLanes;
constexpr int kTeamTokens = 8;
constexpr int kWarpTokens = kTeamTokens * kWarp / kLanes;
constexpr int kSampled = kTeams * kTeamTokens;

// A token that is this many times the typical one stays out of the sample.
constexpr float kStrayRatio = 16;
// A channel of q or k is shrunk, at the other's expense, until it is this many times the typical one. The rotation
// copes with the rest, and a sample may miss a sink key, whose score needs the queries' large channels as they are.
constexpr float kLargeRatio = 4;
// About the largest of a group's channels, in mean deviations.
constexpr float kDeviations = 4;
// Drawn at random, so that the rotation does not gather an offset that all channels share.
constexpr uint64_t kFirstSigns = 0x9E6C63D0676A9A99;
constexpr uint64_t kLastSigns = 0x2F8B5D1CE4A7316B;

// A lane's pieces of its team's tokens.
struct Sample {
  Piece pieces[kTeamTokens];
  uint32_t counted;  // a bit for each
};

// Sums over a CTA. All its threads call each function together.
class Totals {
 public:
  // The geometric mean of the terms that are positive and finite, or 0.
  template <int kCount>
  BLOCKSIEVE_DEVICE float typical(const float (&terms)[kCount]) {
    float logs = 0;
    float count = 0;
#pragma unroll
    for (const float term : terms) {
      if (term > 0 && term <= FLT_MAX) {
        logs += log2f(term);
        ++count;
      }
    }
    const float2 all = sum(logs, count);
    return all.y > 0 ? exp2f(all.x / all.y) : 0;
  }

  BLOCKSIEVE_DEVICE float2 sum(float first, float second) {
    const float2 own = {sum_over(kWarp, first), sum_over(kWarp, second)};
    __syncthreads();
    if (lane_index() == 0) of_warps_[threadIdx.x / kWarp] = own;
    __syncthreads();
    const float2 other = of_warps_[lane_index() % kWarps];
    return {sum_over(kWarps, other.x), sum_over(kWarps, other.y)};
  }

  // For each of the lane's channels, over the teams.
  BLOCKSIEVE_DEVICE Channels sum(const Channels& own) {
    __syncthreads();
    of_teams_[threadIdx.x / kLanes][threadIdx.x % kLanes] = own;
    __syncthreads();
    if (threadIdx.x < kWidestQuantized) {
      float all = 0;
#pragma unroll 8
      for (const auto& team : of_teams_) all += team[threadIdx.x / kChannels].at[threadIdx.x % kChannels];
      of_teams_[0][threadIdx.x / kChannels].at[threadIdx.x % kChannels] = all;
    }
    __syncthreads();
    return of_teams_[0][threadIdx.x % kLanes];
  }

 private:
  float2 of_warps_[kWarps];
  Channels of_teams_[kTeams][kLanes];
};

// Of the lane's channels.
struct Spread {
  Channels mean;
  Channels deviation;  // the mean distance from that
  float typical;       // of the deviations, over all channels
};

template <typename Element>
BLOCKSIEVE_DEVICE void leave_out_strays(Sample& sample, Totals& totals) {
  float sizes[kTeamTokens];
#pragma unroll
  for (int i = 0; i < kTeamTokens; ++i) {
    float values[kChannels];
    sample.pieces[i].widen_to<Element>(values);
    sizes[i] = max_over(kLanes, fminf(largest_magnitude(values), INFINITY));
  }
  const float most = fminf(totals.typical(sizes) * kStrayRatio, FLT_MAX);
#pragma unroll
  for (int i = 0; i < kTeamTokens; ++i) sample.counted &= sizes[i] <= most ? ~0U : ~(1U << i);
}

template <typename Element>
BLOCKSIEVE_DEVICE Spread spread_of(Sample& sample, bool is_centred, Totals& totals) {
  leave_out_strays<Element>(sample, totals);
  const float count = fmaxf(totals.sum(static_cast<float>(count_bits(sample.counted)), 0).x / kLanes, 1);
  const auto mean_of = [&](const auto& term) {
    Channels sums{};
#pragma unroll
    for (int i = 0; i < kTeamTokens; ++i) {
      if ((sample.counted >> i & 1) == 0) continue;
      float values[kChannels];
      sample.pieces[i].widen_to<Element>(values);
      // This factor is exact, and keeps the sum finite.
#pragma unroll
      for (int c = 0; c < kChannels; ++c) sums.at[c] = fmaf(term(values[c], c), 1.0F / kSampled, sums.at[c]);
    }
    sums = totals.sum(sums);
#pragma unroll
    for (float& sum : sums.at) sum /= count / kSampled;
    return sums;
  };
  Spread spread{};
  if (is_centred) spread.mean = mean_of([](float value, int /*channel*/) { return value; });
  spread.deviation = mean_of([&](float value, int c) { return fabsf(value - spread.mean.at[c]); });
  spread.typical = totals.typical(spread.deviation.at);
  return spread;
}

// What a channel of the keys is divided by, and that of the queries multiplied by.
BLOCKSIEVE_DEVICE float balance(float of_queries, float of_keys) {
  constexpr float kMost = 0x1p40F;
  const auto excess = [](float size) { return fminf(fmaxf(size / kLargeRatio, 1), kMost); };
  return fminf(fmaxf(sqrtf(of_keys / of_queries), 1 / excess(of_queries)), excess(of_keys));
}

// A CTA takes one head of keys in one sequence. Thread t < kWidestQuantized ends with the facts of a channel of its
// piece.
template <typename Format>
BLOCKSIEVE_DEVICE void measure_head(const Problem& problem, const Quantized& to) {
  using Element = Format::Element;
  using Rows = Format::Rows;
  __shared__ Totals totals;
  const auto kv_heads = static_cast<int>(problem.kv_heads);
  const int head = static_cast<int>(blockIdx.x) % kv_heads;
  const KeptKeys kept(problem, static_cast<int>(blockIdx.x) / kv_heads, head);
  const Sequence& sequence = kept.sequence();
  const int channel = lane_index() % kLanes * kChannels;
  const int team = static_cast<int>(threadIdx.x) / kLanes;

  const int chunks = ceil_div(sequence.length, int{kChunk});
  const int warp = warp_index();
  const int chunk = kept.find({warp * chunks / kWarps, ceil_div((warp + 1) * chunks, kWarps)});
  const int keys = chunk < 0 ? 0 : kept.count_in(chunk);
  // Where queries and keys are the same tokens, those past the length are padding.
  const int queries = sequence.queries.count == sequence.keys.count ? sequence.length : sequence.queries.count;
  const int group = static_cast<int>(problem.heads) / kv_heads;
  constexpr uint32_t kAll = (1U << kTeamTokens) - 1;
  Sample samples[3] = {{{}, queries > 0 ? kAll : 0}, {{}, keys > 0 ? kAll : 0}, {{}, keys > 0 ? kAll : 0}};
#pragma unroll
  for (int i = 0; i < kTeamTokens; ++i) {
    const int place = team * kTeamTokens + i;
    if (queries > 0) {
      const auto query = static_cast<int>(int64_t{place} * queries / kSampled);
      samples[0].pieces[i] =
          Rows(problem.q, sequence.slab, head * group + place % group).read(sequence.queries.start + query, channel);
    }
    if (keys > 0) {
      constexpr int kStride = kChunk / kWarpTokens;
      const int key =
          sequence.keys.start + chunk * kChunk + (place * kStride + warp % kStride) % kChunk * keys / kChunk;
      samples[1].pieces[i] = Rows(problem.k, sequence.slab, head).read(key, channel);
      samples[2].pieces[i] = Rows(problem.v, sequence.slab, head).read(key, channel);
    }
  }

  struct Channel {
    float mean;
    float deviation;
    float typical;

    [[nodiscard]] BLOCKSIEVE_DEVICE float size() const { return typical > 0 ? deviation / typical : 1; }
  };
  const auto own = [&](Sample& sample, bool is_centred) {
    const Spread spread = spread_of<Element>(sample, is_centred, totals);
    Channel result{0, 0, spread.typical};
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      if (c == team) result = {spread.mean.at[c], spread.deviation.at[c], spread.typical};
    }
    return result;
  };
  const Channel q = own(samples[0], false);
  const Channel k = own(samples[1], true);
  const Channel v = own(samples[2], true);
  if (team >= kChannels) return;
  const int at = channel + team;
  const float sign = ((at < kChunk ? kFirstSigns : kLastSigns) >> at % kChunk & 1) != 0 ? -1 : 1;
  const float factor = sign * balance(q.size(), k.size());
  const float unit = fabsf(v.mean) + kDeviations * fmaxf(v.deviation, v.typical);
  ChannelFacts& facts = to.facts[blockIdx.x];
  if (at == 0) facts.longest_key = 0;
  facts.key_means[at] = k.mean;
  facts.key_gains[at] = 1 / factor;
  facts.query_gains[at] = factor * kQuad / static_cast<float>(to.width);
  facts.value_units[at] = unit > 0 ? fminf(fmaxf(unit, 0x1p-120F), 0x1p120F) : 1;
}

}  // namespace

#define QUANTIZE_MEASURE(name, dtype, is_vector)                                            \
  extern "C" __global__ void __launch_bounds__(kWarps* kWarp)                               \
      name(const __grid_constant__ Problem problem, const __grid_constant__ Quantized to) { \
    measure_head<Format<dtype, is_vector>>(problem, to);                                    \
  }
BLOCKSIEVE_DEFINE_KERNELS(kMeasure, BLOCKSIEVE_QUANTIZE_MEASURE, QUANTIZE_MEASURE);

}  // namespace blocksieve::gpu
