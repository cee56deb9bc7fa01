// Finds the tokens that must stay out of a mean, which then stands for the others.
//
// One query that is not finite, or far larger than the rest, would otherwise decide what its whole block attends to.
// Tokens are judged in groups of kChunk, by counting, so that no stray can hide another however large it is.
#pragma once

#include <bit>
#include <cstdint>

#include "core/mask.hpp"

namespace blocksieve {

// A token's size is the largest `size_of` its channels. Sizes have the order of magnitudes, and NaN is the largest.
BLOCKSIEVE_HOST_DEVICE uint32_t size_of(float channel) { return std::bit_cast<uint32_t>(channel) & 0x7FFFFFFF; }

BLOCKSIEVE_HOST_DEVICE bool is_finite_size(uint32_t size) { return size < 0x7F800000; }

// Whether a token of size `other` is a peer of one of `size`: finite, not zero, and at least a quarter as large.
BLOCKSIEVE_HOST_DEVICE bool is_peer(uint32_t other, uint32_t size) {
  constexpr uint32_t kTwoOctaves = 2 << 23;
  return other != 0 && is_finite_size(other) && other + kTwoOctaves >= size;
}

// `peers` counts the token itself. `all` is the number of peers that a token of size 0 has.
BLOCKSIEVE_HOST_DEVICE bool is_stray(uint32_t size, int peers, int all) {
  return !is_finite_size(size) || (size != 0 && 8 * peers <= all);
}

}  // namespace blocksieve
