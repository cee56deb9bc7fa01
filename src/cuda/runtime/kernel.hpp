// The kernels of kernel_list.hpp as values, whose types are their parameters.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <type_traits>

#include "cuda/runtime/kernel_list.hpp"

namespace blocksieve::gpu {

#define BLOCKSIEVE_KERNEL_ID(name, ...) name,
enum class KernelId : uint16_t { BLOCKSIEVE_KERNELS(BLOCKSIEVE_KERNEL_ID) };

#define BLOCKSIEVE_KERNEL_NAME(name, ...) #name,
inline constexpr auto kKernelNames = std::to_array<const char*>({BLOCKSIEVE_KERNELS(BLOCKSIEVE_KERNEL_NAME)});

template <typename Signature>
struct Kernel {
  KernelId id;

  template <typename Function>
  static constexpr bool kFits = std::is_same_v<Function, Signature>;
};

// A row of a list.
struct Variant {
  KernelId id;
  int count;
  std::array<int, 8> values;

  constexpr Variant(KernelId kernel, auto... given) : id(kernel), count(sizeof...(given)), values{given...} {}
};
#define BLOCKSIEVE_VARIANT(name, ...) {::blocksieve::gpu::KernelId::name, __VA_ARGS__},

template <typename Signature, size_t kVariants>
struct Family {
  using Member = Kernel<Signature>;

  std::array<Variant, kVariants> variants;

  // The one whose values begin with these.
  [[nodiscard]] const Variant& find(std::initializer_list<int> values) const {
    for (const Variant& variant : variants) {
      if (std::equal(values.begin(), values.end(), variant.values.begin())) return variant;
    }
    throw std::logic_error("no kernel was compiled for this problem");
  }

  Member operator()(auto... values) const { return {find({static_cast<int>(values)...}).id}; }
};

//   inline constexpr auto kTilt = family<void(Tilting, Packed)>({BLOCKSIEVE_VIDEO_TILT(BLOCKSIEVE_VARIANT)});
template <typename Signature, size_t kVariants>
constexpr Family<Signature, kVariants> family(const Variant (&variants)[kVariants]) {
  return {std::to_array(variants)};
}

}  // namespace blocksieve::gpu
