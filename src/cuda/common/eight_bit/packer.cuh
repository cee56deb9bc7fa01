// A warp writes one chunk of Quantized. Neighbouring lanes, a team, share each token.
#pragma once

#include "cuda/common/eight_bit/bytes.cuh"

namespace blocksieve::gpu {

template <typename Element, int kWidth>
class Packer {
  static constexpr int kChannels = Piece::kChannels;
  static constexpr int kLanes = kWidth / kChannels;
  // Of a group of keys, each team takes this many. Four of them make a word of each channel's values.
  static constexpr int kTokens = kChunk / kKeyGroups * kLanes / kWarp;
  static constexpr int kAtomVectors = kAtomBytes / kVectorBytes;

 public:
  // The warp's own shared memory, where the values are transposed. The spare vector spreads the atoms over the banks.
  struct Room {
    uint4 atoms[kWidth / kAtomRows][kAtomVectors + 1];
  };

  static BLOCKSIEVE_DEVICE int channel() { return lane_index() % kLanes * kChannels; }

  // `head` counts over all sequences. A group is uneven where its tokens differ in size by more than `most_ratio`.
  BLOCKSIEVE_DEVICE Packer(const Quantized& to, int64_t head, Room& room, float most_ratio = kMostRatio)
      : to_(to), facts_(to.facts[head]), room_(room), most_ratio_(most_ratio) {}

  // The lane's channels of its team's keys, or values, in one group.
  using Tokens = float[kTokens][kChannels];

  // Of such a token, counted from the team's first.
  static BLOCKSIEVE_DEVICE constexpr int key_of(int i) { return i / 2 * 8 + i % 2; }

  // The chunk has `count` keys, at the rows `token_of(key)`. The others repeat the last, or with none are zeros. For
  // each group, all lanes call `use_keys(the team's first key, tokens)` together, and then `use_values(tokens)`.
  template <typename Rows, typename TokenOf, typename UseKeys, typename UseValues>
  BLOCKSIEVE_DEVICE void write(int64_t chunk, int count, const Rows& keys, const Rows& values, const TokenOf& token_of,
                               const UseKeys& use_keys, const UseValues& use_values) const {
    float longest = 0;
#pragma unroll 1
    for (int group = 0; group < kKeyGroups; ++group) {
      const int first = lane_index() / kLanes * kTokens * 4 + 2 * group;
      KeyAndValue pieces[kTokens] = {};
      if (count > 0 && keys.has(channel())) {
#pragma unroll
        for (int i = 0; i < kTokens; ++i) {
          const int token = token_of(std::min(first + key_of(i), count - 1));
          pieces[i] = {keys.read_present(token, channel()), values.read_present(token, channel())};
        }
      }
      // A warp has registers for one group, so the next waits in the cache.
      if (count > 0 && group + 1 < kKeyGroups) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int token = token_of(std::min(lane_index() / kQuad * 8 + 2 * (group + 1) + i, count - 1));
          keys.prefetch(token);
          values.prefetch(token);
        }
      }
      Tokens tokens;
#pragma unroll
      for (int i = 0; i < kTokens; ++i) pieces[i].key.template widen_to<Element>(tokens[i]);
      use_keys(first, tokens);
      const GroupReaches of_keys = write_keys(chunk, first, tokens, longest);
#pragma unroll
      for (int i = 0; i < kTokens; ++i) pieces[i].value.template widen_to<Element>(tokens[i]);
      use_values(tokens);
      write_reaches(chunk, group, first, of_keys, transpose_values(first, tokens));
    }
    // The bits of positive floats have their order.
    const uint32_t of_chunk = __reduce_max_sync(kAllLanes, __float_as_uint(longest));
    if (lane_index() == 0 && count > 0) atomicMax(reinterpret_cast<uint32_t*>(&facts_.longest_key), of_chunk);
    __syncwarp();
    auto* const to = reinterpret_cast<uint4*>(to_.values + chunk * kChunk * kWidth);
#pragma unroll 4
    for (int atom = 0; atom < kWidth / kAtomRows; ++atom) {
      to[atom * kAtomVectors + lane_index()] = room_.atoms[atom][lane_index()];
    }
    __syncwarp();
  }

  template <typename Rows, typename TokenOf>
  BLOCKSIEVE_DEVICE void write(int64_t chunk, int count, const Rows& keys, const Rows& values,
                               const TokenOf& token_of) const {
    write(
        chunk, count, keys, values, token_of, [](int /*first*/, const Tokens& /*keys*/) {},
        [](const Tokens& /*values*/) {});
  }

 private:
  // Of a team's keys, or values. Each is a bfloat16, and NaN if the token is not finite.
  struct GroupReaches {
    __nv_bfloat162 pairs[kTokens / 2];
    bool is_even;  // then the whole group has the same

    [[nodiscard]] BLOCKSIEVE_DEVICE float of(int i) const {
      return i % 2 == 0 ? __low2float(pairs[i / 2]) : __high2float(pairs[i / 2]);
    }
    [[nodiscard]] BLOCKSIEVE_DEVICE float gain(int i) const {
      return kLargestInt8 * fast_inverse(fmaxf(of(i), kLeastReach));
    }
  };

  // A reach is zero or at least `least`, and what is over `most` counts as infinite. Rounding it to a bfloat16 moves
  // the largest channel by less than half a step.
  [[nodiscard]] BLOCKSIEVE_DEVICE GroupReaches find_reaches(const Tokens& tokens, float least, float most) const {
    GroupReaches reaches;
#pragma unroll
    for (int i = 0; i < kTokens; i += 2) {
      reaches.pairs[i / 2] = max_or_nan_over(
          kLanes, __floats2bfloat162_rn(largest_magnitude(tokens[i]), largest_magnitude(tokens[i + 1])));
    }
    __nv_bfloat162 larger = reaches.pairs[0];
    __nv_bfloat162 smaller = larger;
#pragma unroll
    for (int i = 1; i < kTokens / 2; ++i) {
      larger = __hmax2_nan(larger, reaches.pairs[i]);
      smaller = __hmin2(smaller, reaches.pairs[i]);
    }
    // Magnitudes have the order of their bits, with NaN last.
    const float largest = __uint_as_float(
        __reduce_max_sync(kAllLanes, __float_as_uint(max_or_nan(__low2float(larger), __high2float(larger)))));
    const float smallest = fminf(__low2float(smaller), __high2float(smaller));
    const auto bounded = [&](float reach) {
      if (reach == 0) return reach;
      return reach <= most ? fmaxf(reach, least) : NAN;
    };
    reaches.is_even = all_lanes(largest <= most && largest <= smallest * most_ratio_);
    if (reaches.is_even) [[likely]] {
#pragma unroll
      for (int i = 0; i < kTokens; i += 2) reaches.pairs[i / 2] = __float2bfloat162_rn(bounded(largest));
    } else {
#pragma unroll
      for (int i = 0; i < kTokens; i += 2) {
        reaches.pairs[i / 2] = __floats2bfloat162_rn(bounded(reaches.of(i)), bounded(reaches.of(i + 1)));
      }
    }
    return reaches;
  }

  // Raises `longest` as in ChannelFacts.
  BLOCKSIEVE_DEVICE GroupReaches write_keys(int64_t chunk, int first, Tokens& keys, float& longest) const {
    const Channels means = facts_from(facts_.key_means, channel());
    const Channels gains = facts_from(facts_.key_gains, channel());
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
#pragma unroll
      for (int c = 0; c < kChannels; ++c) keys[i][c] = (keys[i][c] - means.at[c]) * gains.at[c];
      rotate_key(keys[i]);
    }
    const GroupReaches reaches = find_reaches(keys, kLeastReach, kLargestReach);
    // Neighbouring lanes trade a word, so that each writes eight neighbouring columns.
    const int lane = lane_index() % kLanes;
    const bool is_odd = lane % 2 != 0;
    const int column = lane / kQuad * kByteTerms + lane % 2 * 16 + lane % kQuad / 2 * 8;
    std::byte* const to = to_.keys + chunk * kChunk * kWidth + byte_at(first, column, kWidth);
    int most_square = 0;
#pragma unroll
    for (int i = 0; i < kTokens; ++i) {
      const float gain = reaches.gain(i);
      const uint32_t low = to_int8(&keys[i][0], gain);
      const uint32_t high = to_int8(&keys[i][4], gain);
      most_square = max(most_square, sum_over(kLanes, add_squares(add_squares(0, low), high)));
      const uint32_t traded = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
      *reinterpret_cast<uint2*>(to + byte_at(key_of(i), 0, kWidth)) = is_odd ? uint2{traded, high} : uint2{low, traded};
    }
    if (reaches.is_even) longest = fmaxf(longest, fast_root(static_cast<float>(most_square)) * reaches.of(0));
    return reaches;
  }

  // As `rotate` does to a query's quarter, whose other pieces lie a quad apart.
  static BLOCKSIEVE_DEVICE void rotate_key(float (&piece)[kChannels]) {
    rotate(piece);
#pragma unroll
    for (int distance = kQuad; distance < kLanes; distance *= 2) {
      const float sign = (lane_index() & distance) != 0 ? -1 : 1;
#pragma unroll
      for (float& value : piece) value = fmaf(value, sign, __shfl_xor_sync(kAllLanes, value, distance));
    }
  }

  BLOCKSIEVE_DEVICE GroupReaches transpose_values(int first, Tokens& values) const {
    const Channels units = facts_from(facts_.value_units, channel());
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      const float gain = fast_inverse(units.at[c]);
#pragma unroll
      for (int i = 0; i < kTokens; ++i) values[i][c] *= gain;
    }
    const GroupReaches reaches = find_reaches(values, 0x1p-24F, 0x1p60F);  // what ByteOutput can sum
    auto* const atom = reinterpret_cast<std::byte*>(room_.atoms[channel() / kAtomRows]);
#pragma unroll
    for (int i = 0; i < kTokens; i += 4) {
      const float gains[4] = {reaches.gain(i), reaches.gain(i + 1), reaches.gain(i + 2), reaches.gain(i + 3)};
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        const auto rounded = [&](int token) { return fmaf(values[token][c], gains[token - i], kRounder + kValueZero); };
        *reinterpret_cast<uint32_t*>(atom + byte_at(c, place_of_key(first + key_of(i)), kChunk)) =
            join_bytes(rounded(i), rounded(i + 1), rounded(i + 2), rounded(i + 3));
      }
    }
    return reaches;
  }

  BLOCKSIEVE_DEVICE void write_reaches(int64_t chunk, int group, int first, const GroupReaches& of_keys,
                                       const GroupReaches& of_values) const {
    if (channel() != 0) return;
    const auto pair = [&](int i) {
      return narrow<__nv_bfloat16>(fmaf(of_values.of(i), 0, of_keys.of(i)), fmaxf(of_values.of(i), 0));
    };
#pragma unroll
    for (int i = 0; i < kTokens; i += 2) {
      *reinterpret_cast<uint2*>(to_.key_reaches + chunk * kChunk + first + key_of(i)) = {pair(i), pair(i + 1)};
    }
    if (lane_index() != 0) return;
    to_.group_reaches[chunk * kKeyGroups + group] =
        of_keys.is_even && of_values.is_even ? pair(0) : narrow<__nv_bfloat16>(NAN, NAN);
  }

  const Quantized& to_;
  ChannelFacts& facts_;
  Room& room_;
  float most_ratio_;
};

}  // namespace blocksieve::gpu
