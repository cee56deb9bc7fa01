// The kernels for AVX-512. They need only its foundation, but for the two kinds of products on bfloat16.
#include "cpu/kernel/prelude.hpp"

#ifdef BLOCKSIEVE_X86_64
BLOCKSIEVE_BEGIN_TARGET("avx512f,avx2,fma,f16c")
namespace blocksieve::cpu::avx512 {
namespace {

// Of 32 registers, 24 hold sums and 3 hold factors.
constexpr int kProductRows = 12;
constexpr int kPanelVectors = 2;

#include "cpu/kernel/targets/avx512_vector.hpp"
// It uses the header above.
#include "cpu/kernel/kernels.hpp"

}  // namespace
}  // namespace blocksieve::cpu::avx512
BLOCKSIEVE_END_TARGET

BLOCKSIEVE_BEGIN_TARGET("avx512f,avx2,fma,f16c,avx512bw,avx512dq,avx512bf16")
namespace blocksieve::cpu::avx512 {
namespace {
#include "cpu/kernel/forward/paired_products.hpp"
// It uses the header above.
#include "cpu/kernel/targets/dot_unit.hpp"
}  // namespace
}  // namespace blocksieve::cpu::avx512
BLOCKSIEVE_END_TARGET

BLOCKSIEVE_BEGIN_TARGET("avx512f,avx2,fma,f16c,amx-tile,amx-bf16")
namespace blocksieve::cpu::avx512 {
namespace {
#include "cpu/kernel/targets/amx_unit.hpp"
}  // namespace
}  // namespace blocksieve::cpu::avx512
BLOCKSIEVE_END_TARGET

namespace blocksieve::cpu::avx512 {
namespace {

// A panel's lanes cost the same whether or not they hold a query. Both widths give the same bits for the same panel.
void attend_in_fitting_panels(const Problem& problem, const Tile& tile) {
  (tile.rows.count <= kPanel ? attend<FloatProducts> : attend_in_wide_panels)(problem, tile);
}

constexpr ForwardKernel kOnFloats{kWidePanel, attend_in_fitting_panels};
template <typename Unit>
constexpr ForwardKernel kOnPairs{kPanel, attend<PairedProducts<Unit>>};

consteval Kernels with_bfloat16(ForwardKernel forward_bfloat16) noexcept {
  Kernels kernels = kEntryPoints;
  kernels.forward = kOnFloats;
  kernels.forward_bfloat16 = forward_bfloat16;
  return kernels;
}

}  // namespace

constinit const Kernels kKernels = with_bfloat16(kOnFloats);
constinit const Kernels kDotKernels = with_bfloat16(kOnPairs<DotUnit>);
constinit const Kernels kAmxKernels = with_bfloat16(kOnPairs<AmxUnit>);

}  // namespace blocksieve::cpu::avx512
#endif
