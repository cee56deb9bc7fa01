// Keys and values in 8 bits, chunk by chunk, in the form in which a GPU's tensor cores read them.
//
// A key is its distance from the head's mean key, which no softmax notices. Its channels are then balanced against the
// queries' and rotated, which no score notices, and rounded to int8. A value is counted in a unit for each channel, and
// rounded to a byte that is kValueZero for zero. Each has a reach: the magnitude that 127 steps stand for.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/mask.hpp"
#include "core/workspace.hpp"

namespace blocksieve {

inline constexpr int kWidestQuantized = 128;
// The keys of a chunk whose scores one lane gets share their reaches: key j is in group j / 2 % kKeyGroups.
inline constexpr int kKeyGroups = 4;
inline constexpr int kValueZero = 128;

// Of one head of keys in one sequence.
struct alignas(16) ChannelFacts {
  float key_means[kWidestQuantized];
  float key_gains[kWidestQuantized];
  float query_gains[kWidestQuantized];  // they undo those, and the rotation's growth
  float value_units[kWidestQuantized];
  float longest_key;  // of those in even groups: the length of its int8, times its reach
};

// Two bfloat16: of a key in the lower half, and of its value in the upper.
//
// A group is uneven if its keys or its values differ too much in size to share a reach, or if one is not finite. Then
// its own reaches are NaN, and only those of its keys count. A key's pair has NaN for the key if either is not finite.
using Reaches = uint32_t;

struct Quantized {
  int width = 0;  // channels, with zeros behind the last: 64 or 128. 0: nothing is quantized.

  std::byte* keys = nullptr;         // [chunks], each a matrix of kChunk keys by `width` channels
  std::byte* values = nullptr;       // [chunks], each a matrix of `width` channels by kChunk keys: see `place_of_key`
  Reaches* group_reaches = nullptr;  // [chunks, kKeyGroups]
  Reaches* key_reaches = nullptr;    // [chunks, kChunk]
  ChannelFacts* facts = nullptr;     // [sequences, kv_heads]

  Quantized() = default;
  // `heads` and `chunks` count over all sequences.
  Quantized(int dim, int64_t heads, int64_t chunks, Workspace& workspace)
      : width(dim <= kChunk ? kChunk : kWidestQuantized),
        keys(workspace.take<std::byte>(chunks * chunk_bytes())),
        values(workspace.take<std::byte>(chunks * chunk_bytes())),
        group_reaches(workspace.take<Reaches>(chunks * kKeyGroups)),
        key_reaches(workspace.take<Reaches>(chunks * kChunk)),
        facts(workspace.take<ChannelFacts>(heads)) {}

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
