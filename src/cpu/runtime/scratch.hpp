// Working memory that stays with a thread, since a short call would spend much of its time faulting in fresh pages.
#pragma once

#include <cstddef>
#include <new>

namespace blocksieve::cpu {

inline constexpr int kCacheLine = 64;

// Aligned to a cache line, of any content, and valid until this thread asks again.
void* thread_scratch(size_t bytes);

template <typename Memory>
Memory& scratch_for() {
  static_assert(alignof(Memory) <= kCacheLine);
  return *new (thread_scratch(sizeof(Memory))) Memory;
}

}  // namespace blocksieve::cpu
