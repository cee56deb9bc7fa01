// How a warp moves tokens: a few neighbouring lanes, a team, share each one, so that several are on their way at once.
#pragma once

#include "core/sequence.hpp"
#include "cuda/common/tokens/token_rows.cuh"

namespace blocksieve::gpu {

struct Teams : TeamSize {
  using TeamSize::TeamSize;
  BLOCKSIEVE_DEVICE explicit Teams(TeamSize size) : TeamSize(size) {}

  // The lane's first.
  [[nodiscard]] BLOCKSIEVE_DEVICE int channel() const { return (lane_index() & (lanes - 1)) * Piece::kChannels; }

  // By a warp, for the `count` slots from `first` on, at most kWarp. All lanes call `use(slot, token, load)` together,
  // with what `read(slot, token)` gave, or with zeros if the slot is empty. Past the count the slot is kNoToken too.
  template <typename Job, typename Read, typename Use>
  BLOCKSIEVE_DEVICE void visit(const Job& job, const RowIndex& head, int first, int count, const Read& read,
                               const Use& use) const {
    const int own_token = lane_index() < count ? job.token_in(head.batch, head.head, first + lane_index()) : kNoToken;
    using Load = decltype(read(0, 0));
    const int teams = kWarp / lanes;
    const int own_team = lane_index() / lanes;
    for (int done = 0; done < count; done += kAhead * teams) {
      int tokens[kAhead];
      Load loads[kAhead];
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int place = done + i * teams + own_team;
        tokens[i] = __shfl_sync(kAllLanes, own_token, place);
        loads[i] = tokens[i] != kNoToken ? read(first + place, tokens[i]) : Load{};
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int place = done + i * teams + own_team;
        use(place < count ? first + place : kNoToken, tokens[i], loads[i]);
      }
    }
  }

  // Of two tokens that the lane's team holds.
  [[nodiscard]] BLOCKSIEVE_DEVICE float dot(const float (&first)[Piece::kChannels],
                                            const float (&second)[Piece::kChannels]) const {
    float own = 0;
#pragma unroll
    for (int i = 0; i < Piece::kChannels; ++i) own = fmaf(first[i], second[i], own);
    return sum(own);
  }

  // These two reduce within the lane's team.
  [[nodiscard]] BLOCKSIEVE_DEVICE float sum(float value) const {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance < lanes) value += __shfl_xor_sync(kAllLanes, value, distance);
    }
    return value;
  }
  [[nodiscard]] BLOCKSIEVE_DEVICE uint32_t largest(uint32_t value) const {
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance < lanes) value = max(value, __shfl_xor_sync(kAllLanes, value, distance));
    }
    return value;
  }

  // These two reduce over the lanes that have the same place in their teams.
  template <int kSize, typename Join>
  BLOCKSIEVE_DEVICE void join(float (&values)[kSize], const Join& join) const {
    for (int distance = lanes; distance < kWarp; distance *= 2) {
#pragma unroll
      for (int i = 0; i < kSize; ++i) values[i] = join(values[i], __shfl_xor_sync(kAllLanes, values[i], distance));
    }
  }
  template <int kSize>
  BLOCKSIEVE_DEVICE void add(float (&values)[kSize]) const {
    join(values, [](float a, float b) { return a + b; });
  }
};

}  // namespace blocksieve::gpu
