// Keys and values in 8 bits, chunk by chunk, in the form in which a GPU's tensor cores read them.
//
// A key is its distance from the head's mean key, which no softmax notices, in int8. A value is its distance from the
// mean value, in E4M3, with a step for each channel.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/mask.hpp"
#include "core/workspace.hpp"

namespace blocksieve {

enum class Quantizes : uint8_t { kNothing, kKeys, kKeysAndValues };

inline constexpr int kWidestQuantized = 128;
// The keys of a chunk whose scores one lane gets share a step: key j is in group j / 2 % kKeyGroups.
inline constexpr int kKeyGroups = 4;

// Of one channel of one head of one sequence.
struct ChannelFacts {
  float key_mean;
  float value_mean;
  float value_step;
};

inline constexpr int kPartChunks = 16;

// What ChannelFacts are made from, for a part of a head: kPartChunks of its chunks.
struct ChannelSums {
  float count;
  float key_count;
  float keys;
  float values;
  float least_value;
  float most_value;
};

struct Quantized {
  int width = 0;  // channels, with zeros behind the last: 64 or 128. 0: nothing is quantized.

  std::byte* keys = nullptr;      // [chunks], each a matrix of kChunk keys by `width` channels
  float* key_steps = nullptr;     // [chunks, kKeyGroups]
  std::byte* values = nullptr;    // [chunks], each a matrix of `width` channels by kChunk keys: see `place_of_key`
  ChannelFacts* facts = nullptr;  // [sequences, kv_heads, width]
  ChannelSums* sums = nullptr;    // [parts, width]
  bool has_values = false;        // else they stay in 16 bits

  Quantized() = default;
  // `heads` and `chunks` count over all sequences.
  Quantized(Quantizes what, int dim, int64_t heads, int64_t chunks, Workspace& workspace)
      : width(dim <= kChunk ? kChunk : kWidestQuantized),
        keys(workspace.take<std::byte>(chunks * chunk_bytes())),
        key_steps(workspace.take<float>(chunks * kKeyGroups)),
        values(workspace.take<std::byte>(what == Quantizes::kKeysAndValues ? chunks * chunk_bytes() : 0)),
        facts(workspace.take<ChannelFacts>(heads * width)),
        sums(workspace.take<ChannelSums>((chunks / kPartChunks + heads) * width)),
        has_values(what == Quantizes::kKeysAndValues) {}

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE bool exists() const { return width > 0; }
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int64_t chunk_bytes() const { return int64_t{kChunk} * width; }
};

// A matrix of bytes lies in atoms of 8 rows by 64 columns, first along the rows and then down. Within an atom the
// pieces of 16 bytes are swizzled, so that the same piece of eight rows covers all banks of shared memory.
inline constexpr int kAtomRows = 8;
inline constexpr int kAtomColumns = 64;
inline constexpr int kAtomBytes = kAtomRows * kAtomColumns;

BLOCKSIEVE_HOST_DEVICE constexpr uint32_t byte_at(uint32_t row, uint32_t column, uint32_t columns) {
  return row / kAtomRows * kAtomRows * columns + column / kAtomColumns * kAtomBytes + row % kAtomRows * kAtomColumns +
         (column % kAtomColumns ^ row / 2 % 4 * 16);
}

// A key's column among the values. Of each 16 keys a lane scores 2t, 2t + 1, 2t + 8 and 2t + 9, but its word of an
// 8-bit operand is four neighbours.
BLOCKSIEVE_HOST_DEVICE constexpr int place_of_key(int key) {
  return key / 16 * 16 + key / 2 % kKeyGroups * 4 + key / 8 % 2 * 2 + key % 2;
}

}  // namespace blocksieve
