// Working memory that stays with a thread, since a short call would spend much of its time faulting in fresh pages.
#pragma once

#include <cstddef>

namespace blocksieve::cpu {

inline constexpr int kCacheLine = 64;

// Aligned to a cache line, of any content, and valid until this thread asks again.
void* thread_scratch(size_t bytes);

}  // namespace blocksieve::cpu
