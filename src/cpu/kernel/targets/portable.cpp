// The kernels for any processor. GCC and Clang turn their own vector type into NEON or SSE2; other compilers get loops.
#include "cpu/kernel/prelude.hpp"

namespace blocksieve::cpu::portable {
namespace {

constexpr int kLanes = 4;
constexpr int kProductRows = 4;
// Arm has 32 registers; SSE2 has 16, and needs spare ones since it does not fuse a multiply with an add.
#if defined(__aarch64__) || defined(_M_ARM64)
constexpr int kPanelVectors = 4;
#else
constexpr int kPanelVectors = 2;
#endif

#ifdef __GNUC__
using Vec = float __attribute__((vector_size(kLanes * sizeof(float))));
#else
struct Vec : std::array<float, kLanes> {};
#endif

template <typename ValueOfLane>
Vec make_vec(const ValueOfLane& value) {
  static_assert(kLanes == 4);
  return Vec{value(0), value(1), value(2), value(3)};
}

#ifdef __GNUC__
Vec max(Vec a, Vec b) { return a > b ? a : b; }
Vec shift_to_exponent(Vec a) {
  using Bits = uint32_t __attribute__((vector_size(sizeof(Vec))));
  return std::bit_cast<Vec>(std::bit_cast<Bits>(a) << 23);
}
#else
Vec operator+(Vec a, Vec b) {
  return make_vec([&](int i) { return a[i] + b[i]; });
}
Vec operator-(Vec a, Vec b) {
  return make_vec([&](int i) { return a[i] - b[i]; });
}
Vec operator*(Vec a, Vec b) {
  return make_vec([&](int i) { return a[i] * b[i]; });
}
Vec operator/(Vec a, Vec b) {
  return make_vec([&](int i) { return a[i] / b[i]; });
}
Vec max(Vec a, Vec b) {
  return make_vec([&](int i) { return a[i] > b[i] ? a[i] : b[i]; });
}
Vec shift_to_exponent(Vec a) {
  return make_vec([&](int i) { return std::bit_cast<float>(std::bit_cast<uint32_t>(a[i]) << 23); });
}
#endif

Vec multiply_add(Vec a, Vec b, Vec c) { return a * b + c; }
Vec broadcast(float value) { return Vec{value, value, value, value}; }
std::array<Vec, 2> interleave(Vec a, Vec b) { return {Vec{a[0], b[0], a[1], b[1]}, Vec{a[2], b[2], a[3], b[3]}}; }

Vec load(const float* from) {
  Vec result;
  std::memcpy(&result, from, sizeof(result));
  return result;
}

template <typename Element>
Vec load(const Element* from) {
  return make_vec([&](int i) { return widen(from[i]); });
}

void store(float* to, Vec a) { std::memcpy(to, &a, sizeof(a)); }

#include "cpu/kernel/kernels.hpp"

}  // namespace

constinit const Kernels kKernels = kEntryPoints;

}  // namespace blocksieve::cpu::portable
