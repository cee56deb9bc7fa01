#include "cuda/common/eight_bit/packer.cuh"
#include "cuda/common/eight_bit/quantize.hpp"
#include "cuda/runtime/launch.cuh"

namespace blocksieve::gpu {
namespace {

constexpr int kChannels = Piece::kChannels;
constexpr int kMeasuringWarps = 8;
// Terms of a sum are multiplied by this, which is exact and keeps the sum finite.
constexpr float kTermFactor = 1.0F / kMaxTokens;
constexpr ChannelSums kNoSums{0, 0, 0, 0, FLT_MAX, -FLT_MAX};

struct Job {
  Tensor k;
  Tensor v;
  Visibility rules;
  ChunkRules chunks;
  int group;  // query heads to a key head
  int kv_heads;
  Quantized to;
  bool samples_keys = false;  // their mean comes from the first chunk of each part

  static Job of(const Problem& problem, const Quantized& to) {
    return {problem.k,
            problem.v,
            problem.visibility,
            problem.chunks,
            static_cast<int>(problem.heads / problem.kv_heads),
            static_cast<int>(problem.kv_heads),
            to};
  }
};

// One head of one sequence, for a warp.
template <typename Format>
class Head {
 public:
  BLOCKSIEVE_DEVICE Head(const Job& job, int batch, int head)
      : job_(job),
        batch_(batch),
        head_(head),
        sequence_(job.rules, batch),
        keys_(job.k, sequence_.slab, head),
        values_(job.v, sequence_.slab, head) {}

  // How many of a chunk's keys any query may see.
  [[nodiscard]] BLOCKSIEVE_DEVICE int keys_in(int chunk) const {
    if (!is_kept(chunk)) return 0;
    return std::min(sequence_.readable(chunk * kChunk, kChunk),
                    __popcll(job_.chunks.present(job_.chunks.head(batch_, head_), nullptr, chunk)));
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE KeyAndValue read(int key, int channel, bool with_key = true) const {
    const int token = sequence_.keys.start + key;
    return {with_key ? keys_.read(token, channel) : Piece{},
            job_.to.has_values ? values_.read(token, channel) : Piece{}};
  }

 private:
  [[nodiscard]] BLOCKSIEVE_DEVICE bool is_kept(int chunk) const {
    const Mask& mask = job_.rules.mask;
    if (mask.bits == nullptr) return true;
    const bool is_shared = mask.shape[1] == 1;
    const int64_t plane = (mask.shape[0] == 1 ? 0 : batch_) * mask.shape[1] + (is_shared ? 0 : head_ * job_.group);
    const int64_t rows = mask.shape[2] * (is_shared ? 1 : job_.group);
    const int block = chunk * kChunk / static_cast<int>(mask.block[1]);
    const uint32_t* const words = mask.bits + plane * mask.shape[2] * mask_words(mask) + block / kWordBits;
    // From the last row, which under causality sees the most.
    for (int64_t last = rows - 1; last >= 0; last -= kWarp) {
      const int64_t row = last - lane_index();
      const bool has_queries = row >= 0 && row % mask.shape[2] * mask.block[0] < sequence_.queries.count;
      if (any_lane(has_queries && (words[row * mask_words(mask)] >> block % kWordBits & 1) != 0)) return true;
    }
    return false;
  }

  const Job& job_;
  int batch_;
  int head_;
  Sequence sequence_;
  Format::Rows keys_;
  Format::Rows values_;
};

BLOCKSIEVE_DEVICE ChannelSums join(const ChannelSums& a, const ChannelSums& b) {
  return {a.count + b.count,   a.key_count + b.key_count,           a.keys + b.keys,
          a.values + b.values, fminf(a.least_value, b.least_value), fmaxf(a.most_value, b.most_value)};
}

// A block that one query keeps must not reach the others through the statistics, even if it holds NaN.
BLOCKSIEVE_DEVICE float finite_or_zero(float value) { return fabsf(value) <= FLT_MAX ? value : 0; }

template <typename Element>
BLOCKSIEVE_DEVICE void add_key(ChannelSums (&sums)[kChannels], const Piece& piece, float factor) {
  float key[kChannels];
  piece.widen_to<Element>(key);
#pragma unroll
  for (int c = 0; c < kChannels; ++c) sums[c].keys = fmaf(finite_or_zero(key[c]), factor, sums[c].keys);
}

// A CTA takes one part of a head.
template <typename Format, int kWidth>
__global__ void __launch_bounds__(kMeasuringWarps* kWarp)
    quantize_sum_channels(const __grid_constant__ Job job, const __grid_constant__ Tiling parts) {
  constexpr int kLanes = kWidth / kChannels;
  constexpr int kTeams = kWarp / kLanes;
  constexpr int kAhead = 4;
  __shared__ ChannelSums of_teams[kMeasuringWarps * kTeams][kWidth];
  const Tiling::Tile part = parts.tile(static_cast<int>(blockIdx.x));
  const Head<Format> head(job, part.batch, part.head);
  const int channel = lane_index() % kLanes * kChannels;
  ChannelSums sums[kChannels];
#pragma unroll
  for (ChannelSums& of_channel : sums) of_channel = {kNoSums};
  float tokens_seen = 0;
  float keys_seen = 0;
  for (int chunk = part.first / kChunk + warp_index(); chunk * kChunk < part.first + part.rows;
       chunk += kMeasuringWarps) {
    const int count = head.keys_in(chunk);
    const bool with_keys = !job.samples_keys || chunk % kPartChunks == 0;
    for (int first = lane_index() / kLanes; first < count; first += kAhead * kTeams) {
      const auto factor_of = [&](int i) { return first + i * kTeams < count ? kTermFactor : 0; };
      KeyAndValue tokens[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        tokens[i] = head.read(chunk * kChunk + std::min(first + i * kTeams, count - 1), channel, with_keys);
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        float value[kChannels];
        tokens[i].value.template widen_to<typename Format::Element>(value);
        const float factor = factor_of(i);
        tokens_seen += factor;
#pragma unroll
        for (int c = 0; c < kChannels; ++c) {
          const float finite = finite_or_zero(value[c]);
          sums[c].values = fmaf(finite, factor, sums[c].values);
          sums[c].least_value = fminf(sums[c].least_value, finite);
          sums[c].most_value = fmaxf(sums[c].most_value, finite);
        }
      }
      if (!with_keys) continue;
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        keys_seen += factor_of(i);
        add_key<typename Format::Element>(sums, tokens[i].key, factor_of(i));
      }
    }
  }
#pragma unroll
  for (int c = 0; c < kChannels; ++c) {
    sums[c].count = tokens_seen;
    sums[c].key_count = keys_seen;
    of_teams[threadIdx.x / kLanes][channel + c] = sums[c];
  }
  __syncthreads();
  if (threadIdx.x >= kWidth) return;
  ChannelSums all{kNoSums};
  for (const auto& team : of_teams) all = join(all, team[threadIdx.x]);
  job.to.sums[int64_t{blockIdx.x} * kWidth + threadIdx.x] = all;
}

__global__ void quantize_finish_channels(const __grid_constant__ Job job, const __grid_constant__ Tiling parts,
                                         int64_t channels) {
  const Quantized& to = job.to;
  for_each_thread(channels, [&](int64_t flat) {
    const RowIndex at = RowIndex::of(flat, job.kv_heads, to.width);
    const Sequence sequence(job.rules, at.batch);
    const int64_t first = parts.first_tile(static_cast<int>(at.batch), static_cast<int>(at.head), sequence.keys.start);
    ChannelSums all{kNoSums};
#pragma unroll 8
    for (int part = 0; part < ceil_div(sequence.length, parts.rows()); ++part) {
      all = join(all, to.sums[(first + part) * to.width + at.row]);
    }
    const float count = fmaxf(all.count, kTermFactor);
    const float mean = all.values / count;
    const float reach = fmaxf(all.most_value - mean, mean - all.least_value);
    to.facts[flat] = {all.keys / fmaxf(all.key_count, kTermFactor), mean, 1 / gain_for(reach, kLargestE4m3)};
  });
}

template <typename Format, int kWidth>
__global__ void __launch_bounds__(Grid::kCoveringThreads)
    quantize_chunks(const __grid_constant__ Job job, const __grid_constant__ Tiling chunks) {
  using Packer = Packer<typename Format::Element, kWidth>;
  __shared__ typename Packer::Room rooms[Grid::kCoveringThreads / kWarp];
  for_each_warp(chunks.count(), [&](int64_t number) {
    const Tiling::Tile tile = chunks.tile(static_cast<int>(number));
    const Head<Format> head(job, tile.batch, tile.head);
    const int count = tile.rows > 0 ? head.keys_in(tile.first / kChunk) : 0;
    // A chunk with no keys is written too: a walk may visit it with all its keys hidden, or by wrong starts.
    Packer(job.to, int64_t{tile.batch} * job.kv_heads + tile.head, rooms[warp_index()])
        .write(number, count, [&](int key) { return head.read(tile.first + key, Packer::channel()); });
  });
}

void measure_channels(const Problem& problem, const Job& job, const Context& context) {
  const Quantized& quantized = job.to;
  const auto kernel = with_width(quantized, {problem.k, problem.v}, []<typename Format>(Format /*unused*/, auto width) {
    return quantize_sum_channels<Format, width()>;
  });
  const Tiling parts(problem, Side::kKeys, kPartChunks * kChunk, problem.kv_heads);
  const int64_t channels = problem.batch * problem.kv_heads * quantized.width;
  if (parts.count() > 0)
    launch(kernel, {.ctas = parts.count(), .threads = kMeasuringWarps * kWarp}, context, job, parts);
  launch(quantize_finish_channels, Grid::covering(channels), context, job, parts, channels);
}

}  // namespace

void measure_video(const Problem& problem, const Quantized& quantized, const Context& context) {
  const DeviceScope scope(problem.k.device);
  Job job = Job::of(problem, quantized);
  job.samples_keys = true;
  measure_channels(problem, job, context);
}

void quantize(const Problem& problem, const Context& context) {
  measure_channels(problem, Job::of(problem, problem.quantized), context);
  const auto kernel =
      with_width(problem.quantized, {problem.k, problem.v},
                 []<typename Format>(Format /*unused*/, auto width) { return quantize_chunks<Format, width()>; });
  const Tiling chunks = key_chunks(problem);
  launch(kernel, Grid::covering(int64_t{chunks.count()} * kWarp), context, Job::of(problem, problem.quantized), chunks);
}

}  // namespace blocksieve::gpu
