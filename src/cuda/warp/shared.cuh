// Moving tiles and fragments from and to shared memory.
#pragma once

#include "cuda/warp/warp.cuh"

namespace blocksieve::gpu {

BLOCKSIEVE_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Of 16 bytes, or of zeros in their place.
BLOCKSIEVE_DEVICE void start_copy(uint32_t to, const void* from, bool exists) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(to), "l"(from), "r"(exists ? 16 : 0) : "memory");
}

BLOCKSIEVE_DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" : : : "memory"); }

// By a warp: waits for its lanes' copies, but for those that they committed last.
BLOCKSIEVE_DEVICE void wait_earlier_copies() {
  asm volatile("cp.async.wait_group 1;" : : : "memory");
  __syncwarp();
}

// Waits until every thread's copies have landed, and every warp is done with what it read before. Unlike
// __syncthreads, warps may come to it from different places.
BLOCKSIEVE_DEVICE void wait_tiles() { asm volatile("cp.async.wait_all; barrier.sync 0;" : : : "memory"); }

// Four 8 x 8 matrices of 16-bit elements, a word of each to a lane. Lanes 8i to 8i + 7 point at the rows of matrix i.
template <bool kTransposed = false>
// NOLINTNEXTLINE(readability-non-const-parameter): the instruction writes `words`
BLOCKSIEVE_DEVICE void read_matrices(uint32_t* words, uint32_t address) {
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(address)
                 : "memory");
  }
}

// The reverse, from compute capability 9.0 on.
BLOCKSIEVE_DEVICE void write_matrices(const uint32_t* words, uint32_t address) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
               :
               : "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "r"(address)
               : "memory");
}

}  // namespace blocksieve::gpu
