// Matrix products of a warpgroup: 64 rows in registers times a matrix in shared memory. They run in the background.
#pragma once

#include "cuda/sm90/panels.cuh"

namespace blocksieve::sm90 {
namespace wgmma {

// Inline PTX takes each register by name, and only literal text.
#define BLOCKSIEVE_SUMS_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define BLOCKSIEVE_SUMS_16(i) \
  BLOCKSIEVE_SUMS_4(i), BLOCKSIEVE_SUMS_4((i) + 4), BLOCKSIEVE_SUMS_4((i) + 8), BLOCKSIEVE_SUMS_4((i) + 12)
#define BLOCKSIEVE_SUMS_32(i) BLOCKSIEVE_SUMS_16(i), BLOCKSIEVE_SUMS_16((i) + 16)
#define BLOCKSIEVE_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}), "n"(int{kTransposed})
#define BLOCKSIEVE_FIRST_32                                                \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define BLOCKSIEVE_WGMMA_64(type)                                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" BLOCKSIEVE_FIRST_32 \
               "}, {%32, %33, %34, %35}, %36, %37, 1, 1, %38;"                                      \
               : BLOCKSIEVE_SUMS_32(0)                                                              \
               : BLOCKSIEVE_INPUTS)
#define BLOCKSIEVE_WGMMA_128(type)                                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n128k16.f32." type "." type " {" BLOCKSIEVE_FIRST_32 \
               ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"    \
               ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"    \
               "}, {%64, %65, %66, %67}, %68, %69, 1, 1, %70;"                                       \
               : BLOCKSIEVE_SUMS_32(0), BLOCKSIEVE_SUMS_32(32)                                       \
               : BLOCKSIEVE_INPUTS)

// One instruction: 16 columns of the left operand.
template <typename Element, bool kAdd, bool kTransposed, int kColumns>
BLOCKSIEVE_DEVICE void step(gpu::Sums<kColumns>& sums, const uint32_t* a, uint64_t b) {
  static_assert(kColumns == 64 || kColumns == 128);
  float* const d = sums.at;
  if constexpr (kColumns == 64 && gpu::kIsHalf<Element>) BLOCKSIEVE_WGMMA_64("f16");
  if constexpr (kColumns == 64 && !gpu::kIsHalf<Element>) BLOCKSIEVE_WGMMA_64("bf16");
  if constexpr (kColumns == 128 && gpu::kIsHalf<Element>) BLOCKSIEVE_WGMMA_128("f16");
  if constexpr (kColumns == 128 && !gpu::kIsHalf<Element>) BLOCKSIEVE_WGMMA_128("bf16");
}

#undef BLOCKSIEVE_SUMS_4
#undef BLOCKSIEVE_SUMS_16
#undef BLOCKSIEVE_SUMS_32
#undef BLOCKSIEVE_INPUTS
#undef BLOCKSIEVE_FIRST_32
#undef BLOCKSIEVE_WGMMA_64
#undef BLOCKSIEVE_WGMMA_128

// The descriptor of the matrix that starts `offset` bytes into the panels. Its fields count 16 bytes.
template <int kRows, int kChannels>
BLOCKSIEVE_DEVICE uint64_t describe(const Panels<kRows, kChannels>& matrix, int offset) {
  constexpr uint32_t kPanelToPanel = Panels<kRows, kChannels>::kPanelBytes / 16;
  constexpr uint64_t kEightRows = 8 * kPanelRowBytes / 16;
  constexpr uint64_t kSwizzle128 = 1;
  const uint32_t low = shared_address(&matrix) / 16 + (offset / 16 + (kPanelToPanel << 16));
  return low | kEightRows << 32 | kSwizzle128 << 62;
}

// Keeps the compiler from moving the use of these registers across a fence or a wait.
template <int kColumns>
BLOCKSIEVE_DEVICE void pin(gpu::Sums<kColumns>& sums) {
#pragma unroll
  for (int i = 0; i < sums.kSize; ++i) asm volatile("" : "+f"(sums.at[i]) : : "memory");
}

template <typename Element, int kColumns>
BLOCKSIEVE_DEVICE void pin(gpu::Operand<Element, kColumns>& operand) {
#pragma unroll
  for (int i = 0; i < operand.kSize; ++i) asm volatile("" : "+r"(operand.at[i]) : : "memory");
}

BLOCKSIEVE_DEVICE void fence() { asm volatile("wgmma.fence.sync.aligned;" : : : "memory"); }
BLOCKSIEVE_DEVICE void commit() { asm volatile("wgmma.commit_group.sync.aligned;" : : : "memory"); }

}  // namespace wgmma

// Starts scores = queries times the transpose of keys.
template <typename Element, int kKeys, int kDim>
BLOCKSIEVE_DEVICE void start_scores(gpu::Sums<kKeys>& scores, const gpu::Operand<Element, kDim>& queries,
                                    const Panels<kKeys, kDim>& keys) {
  wgmma::pin(scores);
  wgmma::fence();
  wgmma::step<Element, false, false>(scores, queries.at, wgmma::describe(keys, 0));
#pragma unroll
  for (int step = 1; step < kDim / 16; ++step) {
    const int offset = step / 4 * Panels<kKeys, kDim>::kPanelBytes + step % 4 * 32;
    wgmma::step<Element, true, false>(scores, &queries.at[4 * step], wgmma::describe(keys, offset));
  }
  wgmma::commit();
}

// Starts out += weights times values.
template <typename Element, int kKeys, int kDim>
BLOCKSIEVE_DEVICE void start_weighing(gpu::Sums<kDim>& out, gpu::Operand<Element, kKeys>& weights,
                                      const Panels<kKeys, kDim>& values) {
  wgmma::pin(out);
  wgmma::pin(weights);
  wgmma::fence();
#pragma unroll
  for (int step = 0; step < kKeys / 16; ++step) {
    wgmma::step<Element, true, true>(out, &weights.at[4 * step], wgmma::describe(values, step * 16 * kPanelRowBytes));
  }
  wgmma::commit();
}

// Waits for the product into `sums`. `kLater` products were started after it.
template <int kLater, int kColumns>
BLOCKSIEVE_DEVICE void await_product(gpu::Sums<kColumns>& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kLater) : "memory");
  wgmma::pin(sums);
}

}  // namespace blocksieve::sm90
