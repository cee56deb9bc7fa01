// A warpgroup's products in 8 bits, on matrices that lie in shared memory as `byte_at` says.
#pragma once

#include "cuda/common/eight_bit/bytes.cuh"
#include "cuda/sm90/common/wgmma.cuh"

namespace blocksieve::sm90::eight_bit {

using gpu::kByteTerms;

// The descriptor of a step's columns. Its fields count 16 bytes.
template <int kColumns>
BLOCKSIEVE_DEVICE uint64_t describe(const std::byte* matrix, int step) {
  constexpr uint64_t kEightRows = kAtomRows * kColumns / 16;
  constexpr uint64_t kSwizzle64 = 2;
  return (shared_address(matrix) / 16 + byte_at(0, step * kByteTerms, kColumns) / 16) | kEightRows << 32 |
         kSwizzle64 << 62;
}

#define BLOCKSIEVE_WGMMA(n, type, sums, inputs, ...)                                                      \
  if constexpr (kColumns == (n))                                                                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k32.s32." type "." type " {" sums "}, " inputs ";" \
               : __VA_ARGS__                                                                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}))

#define BLOCKSIEVE_STEP(type)                                                                                    \
  BLOCKSIEVE_WGMMA(64, type, BLOCKSIEVE_FIRST_32, "{%32, %33, %34, %35}, %36, %37", BLOCKSIEVE_ACC_32("+r", 0)); \
  BLOCKSIEVE_WGMMA(128, type, BLOCKSIEVE_FIRST_64, "{%64, %65, %66, %67}, %68, %69", BLOCKSIEVE_ACC_32("+r", 0), \
                   BLOCKSIEVE_ACC_32("+r", 32))

template <bool kIsSigned, bool kAdd, int kColumns>
BLOCKSIEVE_DEVICE void step(gpu::IntegerAccumulator<kColumns>& sums, const uint32_t* a, uint64_t b) {
  static_assert(kColumns == 64 || kColumns == 128);
  int* const d = sums.at;
  if constexpr (kIsSigned) {
    BLOCKSIEVE_STEP("s8");
  } else {
    BLOCKSIEVE_STEP("u8");
  }
}

#undef BLOCKSIEVE_STEP
#undef BLOCKSIEVE_WGMMA

// As wgmma::pin, for IntegerAccumulator and Bytes.
template <typename Words>
BLOCKSIEVE_DEVICE void pin(Words& words) {
#pragma unroll
  for (int i = 0; i < Words::kSize; ++i) asm volatile("" : "+r"(words.at[i]) : : "memory");
}

// Starts S = Q K^T.
template <int kWidth, int kKeys>
BLOCKSIEVE_DEVICE void start_gemm_nt(gpu::IntegerAccumulator<kKeys>& products, const gpu::Bytes<kWidth>& queries,
                                     const std::byte* keys) {
  pin(products);
  wgmma::fence();
  step<true, false>(products, queries.at, describe<kWidth>(keys, 0));
#pragma unroll
  for (int i = 1; i < kWidth / kByteTerms; ++i)
    step<true, true>(products, &queries.at[4 * i], describe<kWidth>(keys, i));
  wgmma::commit();
}

// Starts part = P V, over each chunk's values.
template <int kColumns, int kKeys, int kChunks, int kBytes>
BLOCKSIEVE_DEVICE void start_gemm_nn(gpu::IntegerAccumulator<kColumns>& part, gpu::Bytes<kKeys>& weights,
                                     const std::byte (&values)[kChunks][kBytes]) {
  constexpr int kOfChunk = kChunk / kByteTerms;
  pin(part);
  pin(weights);
  wgmma::fence();
  step<false, false>(part, weights.at, describe<kChunk>(values[0], 0));
#pragma unroll
  for (int i = 1; i < kChunks * kOfChunk; ++i) {
    step<false, true>(part, &weights.at[4 * i], describe<kChunk>(values[i / kOfChunk], i % kOfChunk));
  }
  wgmma::commit();
}

template <int kColumns>
BLOCKSIEVE_DEVICE void wait_product(gpu::IntegerAccumulator<kColumns>& products) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" : : : "memory");
  pin(products);
}

}  // namespace blocksieve::sm90::eight_bit
