#include "cpu/scratch.hpp"

#include <memory>
#include <vector>

namespace blocksieve::cpu {

void* thread_scratch(size_t bytes) {
  thread_local std::vector<std::byte> memory;
  size_t space = bytes + kCacheLine;
  if (memory.size() < space) memory.resize(space);
  void* start = memory.data();
  return std::align(kCacheLine, bytes, start, space);
}

}  // namespace blocksieve::cpu
