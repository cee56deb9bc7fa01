// Orders a video's tokens by select/ordering.hpp. A launch does one level of halvings for all planes, and a CTA one
// split. It finds the highest rank that goes left one bit at a time, which needs no sort.
#include "cuda/common/launch.cuh"
#include "cuda/select/features.hpp"
#include "cuda/select/order.hpp"

namespace blocksieve::gpu {
namespace {

constexpr int kMostThreads = kWarp * kWarp;
constexpr int kPlacesPerThread = 16;

struct Scratch {
  FeatureTable table;
  // [planes, places], while their run is halved.
  int* ranks;
  int* tokens;

  Scratch(const Ordering& ordering, Workspace& workspace)
      : table(ordering, workspace),
        ranks(workspace.take<int>(ordering.planes() * ordering.visibility.q_tokens)),
        tokens(workspace.take<int>(ordering.planes() * ordering.visibility.q_tokens)) {}
};

BLOCKSIEVE_DEVICE int sum_over_warp(int value) { return static_cast<int>(__reduce_add_sync(kAllLanes, value)); }

BLOCKSIEVE_DEVICE int product(const Features& first, const Features& second) {
  int sum = 0;
#pragma unroll
  for (int word = 0; word < Features::kWords; ++word) sum = __dp4a(first.words[word], second.words[word], sum);
  return sum;
}

class Halving {
 public:
  struct SharedMemory {
    Features sample[kSamples];
    Features direction;
    int products[kSamples];
    int counts[2][kWarp];  // by warp
  };

  BLOCKSIEVE_DEVICE Halving(const Split& split, int32_t* order, const Scratch& scratch, int64_t first_of_plane,
                            SharedMemory& shared)
      : split_(split),
        order_(order),
        features_(scratch.table.features + first_of_plane),
        ranks_(scratch.ranks + first_of_plane),
        tokens_(scratch.tokens + first_of_plane),
        shared_(shared),
        warp_(warp_index()) {
    const int share = ceil_div(split.places.size(), static_cast<int>(blockDim.x)) * kWarp;
    own_ = split.places.within({split.places.begin + warp_ * share, split.places.begin + (warp_ + 1) * share});
  }

  BLOCKSIEVE_DEVICE void run() {
#pragma unroll 4
    for (auto index = static_cast<int>(threadIdx.x); index < split_.samples(); index += static_cast<int>(blockDim.x)) {
      shared_.sample[index] = features_[order_[split_.sampled_place(index)]];
    }
    __syncthreads();
    if (warp_ == 0) find_direction();
    __syncthreads();
    rank_own_tokens();
    partition(find_cut());
  }

 private:
  struct Count {
    int before_warp;
    int in_all;
  };

  // By one warp.
  BLOCKSIEVE_DEVICE void find_direction() {
    const int samples = split_.samples();
    const int word = lane_index() % Features::kWords;
    for (int step = 0; step < kPowerSteps; ++step) {
      int total = 0;
      for (int index = lane_index(); index < samples; index += kWarp) {
        total += shared_.products[index] = step == 0 ? index : product(shared_.sample[index], shared_.direction);
      }
      total = sum_over_warp(total);
      __syncwarp();
      // A lane sums one word's features over a quarter of the samples.
      int64_t sums[4] = {};
#pragma unroll 4
      for (int index = lane_index() / Features::kWords; index < samples; index += kWarp / Features::kWords) {
        const int weight = centred_weight(shared_.products[index], total, samples);
        const int features = shared_.sample[index].words[word];
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[i] += int64_t{weight} * static_cast<int8_t>(features >> 8 * i);
      }
      float whole[4];
      float largest = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        for (int distance = Features::kWords; distance < kWarp; distance *= 2)
          sums[i] += __shfl_xor_sync(kAllLanes, sums[i], distance);
        whole[i] = static_cast<float>(sums[i]);
        largest = fmaxf(largest, fabsf(whole[i]));
      }
      largest = max_over(Features::kWords, largest);
      uint32_t packed = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) packed |= uint32_t{static_cast<uint8_t>(as_direction(whole[i], largest))} << 8 * i;
      if (lane_index() < Features::kWords) shared_.direction.words[word] = static_cast<int>(packed);
      __syncwarp();
    }
  }

  // A thread reads only those ranks and tokens that it wrote.
  BLOCKSIEVE_DEVICE void rank_own_tokens() const {
    constexpr int kAhead = 4;
    const Features direction = shared_.direction;
    for (int first = own_.begin + lane_index(); first < own_.end; first += kAhead * kWarp) {
      int tokens[kAhead];
      int ranks[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) tokens[i] = order_[std::min(first + i * kWarp, own_.end - 1)];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const Features features = features_[tokens[i]];
        ranks[i] = product(features, direction) + kRankOffset;
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        if (const int place = first + i * kWarp; place < own_.end) {
          tokens_[place] = tokens[i];
          ranks_[place] = ranks[i];
        }
      }
    }
  }

  BLOCKSIEVE_DEVICE Count count_below(int rank) {
    int count = 0;
#pragma unroll 8
    for (int place = own_.begin + lane_index(); place < own_.end; place += kWarp)
      count += static_cast<int>(ranks_[place] < rank);
    count = sum_over_warp(count);
    if (blockDim.x == kWarp) return {0, count};
    // Two buffers take turns, so that one barrier is enough.
    int* const counts = shared_.counts[turn_ ^= 1];
    if (lane_index() == 0) counts[warp_] = count;
    __syncthreads();
    const int of_warp = lane_index() < static_cast<int>(blockDim.x / kWarp) ? counts[lane_index()] : 0;
    return {sum_over_warp(lane_index() < warp_ ? of_warp : 0), sum_over_warp(of_warp)};
  }

  [[nodiscard]] BLOCKSIEVE_DEVICE int places_left() const { return split_.middle - split_.places.begin; }

  // Ranks below the cut go left, and then as many at it as there is room for.
  BLOCKSIEVE_DEVICE int find_cut() {
    int cut = 0;
    for (int bit = 1 << (kRankBits - 1); bit != 0; bit >>= 1) {
      const int below = count_below(cut | bit).in_all;
      if (below <= places_left()) cut |= bit;
      if (below == places_left()) break;
    }
    return cut;
  }

  BLOCKSIEVE_DEVICE void partition(int cut) {
    const Count below = count_below(cut);
    const int room_for_ties = places_left() - below.in_all;
    int lower = below.before_warp;
    int tied = count_below(cut + 1).before_warp - lower;
    const uint32_t earlier_lanes = (1U << lane_index()) - 1;
#pragma unroll 2
    for (int first = own_.begin; first < own_.end; first += kWarp) {
      const int place = first + lane_index();
      const int rank = place < own_.end ? ranks_[place] : cut + 1;
      const uint32_t lower_lanes = lanes_where(rank < cut);
      const uint32_t tied_lanes = lanes_where(rank == cut);
      const int tied_before = tied + count_bits(tied_lanes & earlier_lanes);
      const int left_before = lower + count_bits(lower_lanes & earlier_lanes) + std::min(tied_before, room_for_ties);
      const bool goes_left = rank < cut || (rank == cut && tied_before < room_for_ties);
      if (place < own_.end) {
        order_[goes_left ? split_.places.begin + left_before : place + places_left() - left_before] = tokens_[place];
      }
      lower += count_bits(lower_lanes);
      tied += count_bits(tied_lanes);
    }
  }

  Split split_;
  int32_t* order_;
  const Features* features_;
  int* ranks_;
  int* tokens_;
  SharedMemory& shared_;
  int warp_;
  Interval own_{};  // the warp's places
  int turn_ = 0;
};

__global__ void __launch_bounds__(kMostThreads)
    halve_runs(const __grid_constant__ Ordering ordering, const Scratch scratch, int level) {
  __shared__ Halving::SharedMemory shared;
  const int64_t index = blockIdx.x >> level;
  const Plane plane = ordering.plane(index);
  const Split split = ordering.split(plane, level, static_cast<int>(blockIdx.x - (index << level)));
  if (split.exists())
    Halving(split, ordering.order(plane), scratch, index * ordering.visibility.q_tokens, shared).run();
}

}  // namespace

size_t order_workspace_bytes(const Ordering& ordering) {
  Workspace workspace;
  const Scratch scratch(ordering, workspace);
  return workspace.bytes();
}

void order(const Ordering& ordering, const Context& context) {
  const DeviceScope scope(ordering.q.device);
  Workspace workspace(context.workspace);
  const Scratch scratch(ordering, workspace);
  find_features(ordering, scratch.table, context);
  for (int level = 0; level < ordering.levels(); ++level) {
    const int warps = (ordering.grid.size() >> level) / (kPlacesPerThread * kWarp);
    const int threads = std::clamp(warps * kWarp, kWarp, kMostThreads);
    launch(halve_runs, {static_cast<int>(ordering.planes() << level), threads}, context, ordering, scratch, level);
  }
}

}  // namespace blocksieve::gpu
