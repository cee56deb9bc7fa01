// Matrix products of a warpgroup: 64 rows times a matrix in shared memory. They run in the background.
#pragma once

#include "cuda/sm90/common/matrix.cuh"

// The sums of a wgmma instruction, for inline PTX, which takes each register by name and only literal text.
// These are of the array `d` from element `i` on, each with the constraint `c`.
#define BLOCKSIEVE_ACC_4(c, i) c(d[i]), c(d[(i) + 1]), c(d[(i) + 2]), c(d[(i) + 3])
#define BLOCKSIEVE_ACC_16(c, i) \
  BLOCKSIEVE_ACC_4(c, i), BLOCKSIEVE_ACC_4(c, (i) + 4), BLOCKSIEVE_ACC_4(c, (i) + 8), BLOCKSIEVE_ACC_4(c, (i) + 12)
#define BLOCKSIEVE_ACC_32(c, i) BLOCKSIEVE_ACC_16(c, i), BLOCKSIEVE_ACC_16(c, (i) + 16)

#define BLOCKSIEVE_FIRST_32                                                \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, " \
  "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define BLOCKSIEVE_FIRST_64                                                          \
  BLOCKSIEVE_FIRST_32                                                                \
  ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47" \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define BLOCKSIEVE_FIRST_128                                                                     \
  BLOCKSIEVE_FIRST_64                                                                            \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"             \
  ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"             \
  ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

namespace blocksieve::sm90 {
namespace wgmma {

#define BLOCKSIEVE_WGMMA_AS(type, n, sums, inputs, ...)                                                   \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type " {" sums "}, " inputs ";" \
               : __VA_ARGS__                                                                              \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdd}), "n"(int{kTransposed}))
#define BLOCKSIEVE_WGMMA(n, ...)                                                                      \
  if constexpr (kColumns == (n) && gpu::kIsHalf<Element>) BLOCKSIEVE_WGMMA_AS("f16", n, __VA_ARGS__); \
  if constexpr (kColumns == (n) && !gpu::kIsHalf<Element>) BLOCKSIEVE_WGMMA_AS("bf16", n, __VA_ARGS__)

// One instruction: 16 columns of the left operand.
template <typename Element, bool kAdd, bool kTransposed, int kColumns>
BLOCKSIEVE_DEVICE void step(gpu::Accumulator<kColumns>& sums, const uint32_t* a, uint64_t b) {
  static_assert(kColumns == 64 || kColumns == 72 || kColumns == 128 || kColumns == 136 || kColumns == 256);
  float* const d = sums.at;
  BLOCKSIEVE_WGMMA(64, BLOCKSIEVE_FIRST_32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", BLOCKSIEVE_ACC_32("+f", 0));
  BLOCKSIEVE_WGMMA(72, BLOCKSIEVE_FIRST_32 ", %32, %33, %34, %35", "{%36, %37, %38, %39}, %40, %41, 1, 1, %42",
                   BLOCKSIEVE_ACC_32("+f", 0), BLOCKSIEVE_ACC_4("+f", 32));
  BLOCKSIEVE_WGMMA(128, BLOCKSIEVE_FIRST_64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", BLOCKSIEVE_ACC_32("+f", 0),
                   BLOCKSIEVE_ACC_32("+f", 32));
  BLOCKSIEVE_WGMMA(136, BLOCKSIEVE_FIRST_64 ", %64, %65, %66, %67", "{%68, %69, %70, %71}, %72, %73, 1, 1, %74",
                   BLOCKSIEVE_ACC_32("+f", 0), BLOCKSIEVE_ACC_32("+f", 32), BLOCKSIEVE_ACC_4("+f", 64));
  BLOCKSIEVE_WGMMA(256, BLOCKSIEVE_FIRST_128, "{%128, %129, %130, %131}, %132, %133, 1, 1, %134",
                   BLOCKSIEVE_ACC_32("+f", 0), BLOCKSIEVE_ACC_32("+f", 32), BLOCKSIEVE_ACC_32("+f", 64),
                   BLOCKSIEVE_ACC_32("+f", 96));
}

// The same with the left operand in shared memory, and the right one not transposed.
template <typename Element, bool kAdd>
BLOCKSIEVE_DEVICE void step(gpu::Accumulator<64>& sums, uint64_t a, uint64_t b) {
  float* const d = sums.at;
#define BLOCKSIEVE_WGMMA_SHARED(type)                                                               \
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k16.f32." type "." type " {" BLOCKSIEVE_FIRST_32 \
               "}, %32, %33, %34, 1, 1, 0, 0;"                                                      \
               : BLOCKSIEVE_ACC_32("+f", 0)                                                         \
               : "l"(a), "l"(b), "n"(int{kAdd}))
  if constexpr (gpu::kIsHalf<Element>) BLOCKSIEVE_WGMMA_SHARED("f16");
  if constexpr (!gpu::kIsHalf<Element>) BLOCKSIEVE_WGMMA_SHARED("bf16");
}

#undef BLOCKSIEVE_WGMMA_SHARED
#undef BLOCKSIEVE_WGMMA_AS
#undef BLOCKSIEVE_WGMMA

// The descriptor of what starts `offset` bytes into a matrix. Its fields count 16 bytes.
BLOCKSIEVE_DEVICE uint64_t describe(const Matrix& matrix, uint32_t offset) {
  constexpr uint64_t kEightRows = 8 * kPanelRowBytes / 16;
  constexpr uint64_t kSwizzle128 = 1;
  const uint32_t start =
      shared_address(matrix.first_panel) / 16 + (static_cast<uint32_t>(matrix.panel_distance) / 16 << 16);
  return (start + offset / 16) | kEightRows << 32 | kSwizzle128 << 62;
}

// Of the 16 channels of a step.
BLOCKSIEVE_DEVICE uint64_t describe_channels(const Matrix& matrix, int step) {
  return describe(matrix, step / 4 * matrix.panel_distance + step % 4 * 32);
}

// Keeps the compiler from moving the use of these registers across a fence or a wait.
template <int kColumns>
BLOCKSIEVE_DEVICE void pin(gpu::Accumulator<kColumns>& sums) {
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

// Starts C = A B^T, such as S = Q K^T.
template <typename Element, int kKeys, int kDim>
BLOCKSIEVE_DEVICE void start_gemm_nt(gpu::Accumulator<kKeys>& scores, const gpu::Operand<Element, kDim>& queries,
                                     const Matrix& keys) {
  wgmma::pin(scores);
  wgmma::fence();
  wgmma::step<Element, false, false>(scores, queries.at, wgmma::describe(keys, 0));
#pragma unroll
  for (int step = 1; step < kDim / 16; ++step) {
    wgmma::step<Element, true, false>(scores, &queries.at[4 * step], wgmma::describe_channels(keys, step));
  }
  wgmma::commit();
}

// The same with both in shared memory.
template <typename Element, int kDim>
BLOCKSIEVE_DEVICE void start_gemm_nt(gpu::Accumulator<kChunk>& scores, const Matrix& queries, const Matrix& keys) {
  wgmma::pin(scores);
  wgmma::fence();
  wgmma::step<Element, false>(scores, wgmma::describe(queries, 0), wgmma::describe(keys, 0));
#pragma unroll
  for (int step = 1; step < kDim / 16; ++step) {
    wgmma::step<Element, true>(scores, wgmma::describe_channels(queries, step), wgmma::describe_channels(keys, step));
  }
  wgmma::commit();
}

// Starts C += A B, such as O += P V; or C = A B.
template <bool kAdd = true, typename Element, int kKeys, int kColumns>
BLOCKSIEVE_DEVICE void start_gemm_nn(gpu::Accumulator<kColumns>& out, gpu::Operand<Element, kKeys>& weights,
                                     const Matrix& values) {
  wgmma::pin(out);
  wgmma::pin(weights);
  wgmma::fence();
  wgmma::step<Element, kAdd, true>(out, weights.at, wgmma::describe(values, 0));
#pragma unroll
  for (int step = 1; step < kKeys / 16; ++step) {
    wgmma::step<Element, true, true>(out, &weights.at[4 * step], wgmma::describe(values, step * 16 * kPanelRowBytes));
  }
  wgmma::commit();
}

// Waits for the product into `sums`. `kLater` products were started after it.
template <int kLater, int kColumns>
BLOCKSIEVE_DEVICE void wait_gemm(gpu::Accumulator<kColumns>& sums) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" : : "n"(kLater) : "memory");
  wgmma::pin(sums);
}

}  // namespace blocksieve::sm90
