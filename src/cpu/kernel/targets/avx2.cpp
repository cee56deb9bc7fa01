// The kernels for AVX2, with FMA and F16C.
#include "cpu/kernel/prelude.hpp"

#ifdef BLOCKSIEVE_X86_64
BLOCKSIEVE_BEGIN_TARGET("avx2,fma,f16c")
namespace blocksieve::cpu::avx2 {
namespace {

constexpr int kLanes = 8;
// Of 16 registers, 12 hold sums and 3 hold factors.
constexpr int kProductRows = 6;
constexpr int kPanelVectors = 2;

struct Vec {
  __m256 lanes;
};

Vec operator+(Vec a, Vec b) { return {_mm256_add_ps(a.lanes, b.lanes)}; }
Vec operator-(Vec a, Vec b) { return {_mm256_sub_ps(a.lanes, b.lanes)}; }
Vec operator*(Vec a, Vec b) { return {_mm256_mul_ps(a.lanes, b.lanes)}; }
Vec operator/(Vec a, Vec b) { return {_mm256_div_ps(a.lanes, b.lanes)}; }
Vec multiply_add(Vec a, Vec b, Vec c) { return {_mm256_fmadd_ps(a.lanes, b.lanes, c.lanes)}; }
Vec max(Vec a, Vec b) { return {_mm256_max_ps(a.lanes, b.lanes)}; }
Vec broadcast(float value) { return {_mm256_set1_ps(value)}; }
Vec shift_to_exponent(Vec a) { return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a.lanes), 23))}; }

std::array<Vec, 2> interleave(Vec a, Vec b) {
  const __m256 low = _mm256_unpacklo_ps(a.lanes, b.lanes);
  const __m256 high = _mm256_unpackhi_ps(a.lanes, b.lanes);
  return {Vec{_mm256_permute2f128_ps(low, high, 0x20)}, Vec{_mm256_permute2f128_ps(low, high, 0x31)}};
}

__m128i load_bits(const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); }
Vec load(const float* from) { return {_mm256_loadu_ps(from)}; }
Vec load(const Float16* from) { return {_mm256_cvtph_ps(load_bits(from))}; }
Vec load(const BFloat16* from) {
  return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_bits(from)), 16))};
}

void store(float* to, Vec a) { _mm256_storeu_ps(to, a.lanes); }
void store(Float16* to, Vec a) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to), _mm256_cvtps_ph(a.lanes, _MM_FROUND_TO_NEAREST_INT));
}

#include "cpu/kernel/kernels.hpp"

}  // namespace

constinit const Kernels kKernels = kEntryPoints;

}  // namespace blocksieve::cpu::avx2
BLOCKSIEVE_END_TARGET
#endif
