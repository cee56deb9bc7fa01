#include "cuda/video/gather/regroup.hpp"

#include "cuda/runtime/launch.hpp"
#include "cuda/runtime/runtime.hpp"

namespace blocksieve::gpu {

void gather(const Gathering& gathering, const Context& context) {
  const DeviceScope scope(gathering.tokens.device);
  const auto others = {gathering.slots, gathering.mean, gathering.maximum, gathering.minimum};
  const bool wants_others = std::ranges::any_of(others, [](const Tensor& result) { return is_given(result); });
  const auto [dtype, is_vector] = TokenFormat{gathering.tokens, gathering.slots};
  const Grid grid = Grid::covering(gathering.all_blocks() * kWarp);
  if (is_given(gathering.cosines) && !wants_others && gathering.dim() <= kMaxDimOfCosines) {
    launch(kBlockCosines(dtype, is_vector), grid, context, gathering);
    return;
  }
  launch(kGather(dtype, is_vector, gathering.wants_more_than_mean()), grid, context, gathering,
         TeamSize(gathering.dim()), gathering.term_factor());
}

void pool(const Pooling& pooling, const Context& context) {
  const DeviceScope scope(pooling.probe.device);
  const auto [dtype, is_vector] =
      TokenFormat{pooling.keys.tokens, pooling.values.tokens, pooling.pooled_keys, pooling.pooled_values};
  const Grid grid = Grid::covering(row_count(pooling.spreads) * kWarp);
  if (!pooling.quantized.exists()) {
    launch(kPool(dtype, is_vector, width_for(pooling.keys.dim())), grid, context, pooling);
    return;
  }
  launch(kPool8Bit(dtype, is_vector, pooling.quantized.width), grid, context, pooling);
  launch(kQuantizePooled(dtype, is_vector, pooling.quantized.width),
         Grid::covering(row_count(pooling.spreads) / kChunk * kWarp).early(), context, pooling);
}

void scatter(const Regrouping& scattering, const Context& context) {
  const DeviceScope scope(scattering.tokens.device);
  launch(kScatter(TokenFormat{scattering.tokens, scattering.slots}.is_vector),
         Grid::covering(all_runs(scattering.slots) * kWarp), context, scattering, TeamSize(scattering.dim()));
}

}  // namespace blocksieve::gpu
