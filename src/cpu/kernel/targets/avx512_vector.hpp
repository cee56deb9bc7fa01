// AVX-512's vector type. prelude.hpp says what it offers.
#pragma once

constexpr int kLanes = 16;

struct Vec {
  __m512 lanes;
};

Vec operator+(Vec a, Vec b) { return {_mm512_add_ps(a.lanes, b.lanes)}; }
Vec operator-(Vec a, Vec b) { return {_mm512_sub_ps(a.lanes, b.lanes)}; }
Vec operator*(Vec a, Vec b) { return {_mm512_mul_ps(a.lanes, b.lanes)}; }
Vec operator/(Vec a, Vec b) { return {_mm512_div_ps(a.lanes, b.lanes)}; }
Vec multiply_add(Vec a, Vec b, Vec c) { return {_mm512_fmadd_ps(a.lanes, b.lanes, c.lanes)}; }
Vec max(Vec a, Vec b) { return {_mm512_max_ps(a.lanes, b.lanes)}; }
Vec broadcast(float value) { return {_mm512_set1_ps(value)}; }
Vec shift_to_exponent(Vec a) { return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a.lanes), 23))}; }

std::array<Vec, 2> interleave(Vec a, Vec b) {
  const __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  const __m512i high = _mm512_setr_epi32(8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31);
  return {Vec{_mm512_permutex2var_ps(a.lanes, low, b.lanes)}, Vec{_mm512_permutex2var_ps(a.lanes, high, b.lanes)}};
}

__m256i load_bits(const void* from) { return _mm256_loadu_si256(static_cast<const __m256i*>(from)); }
Vec load(const float* from) { return {_mm512_loadu_ps(from)}; }
Vec load(const Float16* from) { return {_mm512_cvtph_ps(load_bits(from))}; }
Vec load(const BFloat16* from) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_bits(from)), 16))};
}

void store(float* to, Vec a) { _mm512_storeu_ps(to, a.lanes); }
void store(Float16* to, Vec a) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtps_ph(a.lanes, _MM_FROUND_TO_NEAREST_INT));
}
// As `narrow`.
void store(BFloat16* to, Vec a) {
  const __m512i bits = _mm512_castps_si512(a.lanes);
  const __m512i is_odd = _mm512_and_si512(_mm512_srli_epi32(bits, 16), _mm512_set1_epi32(1));
  const __m512i raised = _mm512_add_epi32(_mm512_add_epi32(bits, _mm512_set1_epi32(0x7FFF)), is_odd);
  const __mmask16 is_nan = _mm512_cmp_ps_mask(a.lanes, a.lanes, _CMP_UNORD_Q);
  const __m512i halves = _mm512_mask_mov_epi32(_mm512_srli_epi32(raised, 16), is_nan, _mm512_set1_epi32(kBFloatNan));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm512_cvtepi32_epi16(halves));
}
