#include "cpu/runtime/scratch.hpp"

#include <memory>

namespace blocksieve::cpu {

void* thread_scratch(size_t bytes) {
  thread_local std::unique_ptr<std::byte[]> memory;
  thread_local size_t capacity = 0;
  size_t space = bytes + kCacheLine;
  if (capacity < space) {
    // Left unwritten, so that the pages that a small problem never touches cost nothing.
    memory = std::make_unique_for_overwrite<std::byte[]>(space);
    capacity = space;
  }
  void* start = memory.get();
  return std::align(kCacheLine, bytes, start, space);
}

}  // namespace blocksieve::cpu
