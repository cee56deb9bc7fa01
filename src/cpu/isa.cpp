#include "cpu/isa.hpp"

#include <algorithm>
#include <array>
#include <cstdlib>
#include <string_view>

#include "core/error.hpp"
#include "cpu/cpu.hpp"

#if defined(BLOCKSIEVE_X86_64) && defined(_MSC_VER)
#include <intrin.h>
#elif defined(BLOCKSIEVE_X86_64)
#include <cpuid.h>
#endif

namespace blocksieve::cpu {
namespace {

// Each includes those before it.
enum Isa : uint8_t { kPortable, kAvx2, kAvx512 };
constexpr std::array kNames{"portable", "avx2", "avx512"};

#ifdef BLOCKSIEVE_X86_64

constexpr std::array kKernelsOf{&portable::kKernels, &avx2::kKernels, &avx512::kKernels};

struct Cpuid {
  uint32_t eax, ebx, ecx, edx;
};

Cpuid cpuid(int leaf) {
  Cpuid result{};
#ifdef _MSC_VER
  __cpuidex(reinterpret_cast<int*>(&result), leaf, 0);
#else
  __cpuid_count(leaf, 0, result.eax, result.ebx, result.ecx, result.edx);
#endif
  return result;
}

// The kinds of register that the operating system preserves.
uint32_t saved_registers() {
#ifdef _MSC_VER
  return static_cast<uint32_t>(_xgetbv(0));
#else
  uint32_t low = 0;  // NOLINT(misc-const-correctness): the instruction writes it
  __asm__ volatile("xgetbv" : "=a"(low) : "c"(0) : "edx");
  return low;
#endif
}

Isa detect() {
  enum Leaf1Ecx : uint32_t { kFma = 1U << 12, kXgetbv = 1U << 27, kAvx = 1U << 28, kF16c = 1U << 29 };
  enum Leaf7Ebx : uint32_t { kAvx2Bit = 1U << 5, kAvx512Foundation = 1U << 16 };
  constexpr uint32_t kYmmRegisters = 0x06;
  constexpr uint32_t kZmmRegisters = 0xE6;
  const auto has = [](uint32_t bits, uint32_t wanted) { return (bits & wanted) == wanted; };
  if (cpuid(0).eax < 7 || !has(cpuid(1).ecx, kFma | kXgetbv | kAvx | kF16c)) return kPortable;
  const uint32_t features = cpuid(7).ebx;
  if (!has(features, kAvx2Bit) || !has(saved_registers(), kYmmRegisters)) return kPortable;
  return has(features, kAvx512Foundation) && has(saved_registers(), kZmmRegisters) ? kAvx512 : kAvx2;
}

#else

constexpr std::array kKernelsOf{&portable::kKernels};

Isa detect() { return kPortable; }

#endif

Isa chosen_isa() {
  static const Isa best = detect();
  const char* cap = std::getenv("BLOCKSIEVE_CPU_ISA");  // NOLINT(concurrency-mt-unsafe): the library never sets it
  if (cap == nullptr || *cap == '\0') return best;
  for (const Isa isa : {kPortable, kAvx2, kAvx512}) {
    if (std::string_view(cap) == kNames.at(isa)) return std::min(isa, best);
  }
  bad_value("BLOCKSIEVE_CPU_ISA is '", cap, "', expected portable, avx2 or avx512");
}

}  // namespace

const Kernels& chosen_kernels() { return *kKernelsOf.at(chosen_isa()); }

const char* isa_name() { return kNames.at(chosen_isa()); }

}  // namespace blocksieve::cpu
