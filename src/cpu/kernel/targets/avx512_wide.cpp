// AVX-512's forward pass on floats, with panels twice as wide. Its products load 10 registers for 24 multiplications,
// where the narrow ones load 14.
#include "cpu/kernel/prelude.hpp"

#ifdef BLOCKSIEVE_X86_64
BLOCKSIEVE_BEGIN_TARGET("avx512f,avx2,fma,f16c")
namespace blocksieve::cpu::avx512 {
namespace {

// Of 32 registers, 24 hold sums and 5 hold factors.
constexpr int kProductRows = 6;
constexpr int kPanelVectors = 4;

#include "cpu/kernel/targets/avx512_vector.hpp"
// It uses the header above.
#include "cpu/kernel/forward/parts.hpp"

static_assert(kPanel == kWidePanel);

}  // namespace
}  // namespace blocksieve::cpu::avx512
BLOCKSIEVE_END_TARGET

void blocksieve::cpu::avx512::attend_in_wide_panels(const Problem& problem, const Tile& tile) {
  attend<FloatProducts>(problem, tile);
}
#endif
