#include "cuda/common/backward/backward.hpp"

#include <numbers>

#include "cuda/common/backward/steps.hpp"
#include "cuda/common/tokens/staging.hpp"
#include "cuda/common/tokens/unowned.hpp"
#include "cuda/runtime/launch.hpp"
#include "cuda/runtime/runtime.hpp"

namespace blocksieve::gpu {
namespace {

Backward with_vector_rows(Backward pass, Workspace& workspace) {
  for (Tensor* tensor : {&pass.q, &pass.k, &pass.v, &pass.out, &pass.d_out, &pass.dq, &pass.dk, &pass.dv}) {
    if (tensor->dtype != BLOCKSIEVE_FLOAT32) *tensor = gpu::with_vector_rows(*tensor, workspace);
  }
  return pass;
}

// A tile's queries are dealt into parts where there are too few tiles to fill the GPU, and where a sum would be so long
// that the tensor cores, which round toward zero, would shrink it by a last place.
int count_parts(const Backward& pass) {
  constexpr int64_t kLeastChunks = 16;
  const int64_t longest_sum = (pass.q.dtype == BLOCKSIEVE_FLOAT16 ? 1 << 17 : 1 << 20) / kChunk;
  const int64_t group = pass.heads / pass.kv_heads;
  const int64_t chunks =
      group * ceil_div<int64_t>(std::min<int64_t>(pass.visibility.q_tokens, pass.q.shape[2]), kChunk);
  const int64_t tiles = std::max(Tiling(pass, Side::kKeys, 2 * kChunk, pass.kv_heads).count(), 1);
  const int64_t to_fill = std::min(int64_t{2} * facts(pass.q.device).multiprocessors / tiles, chunks / kLeastChunks);
  // Bounded, so that memory stays linear in tokens.
  const int64_t for_accuracy = std::min(ceil_div(chunks, longest_sum), 4 * group);
  return static_cast<int>(std::max({to_fill, for_accuracy, int64_t{1}}));
}

Sweep sweep_keys(const Backward& pass, int rows, Workspace& workspace) {
  Visibility rules = pass.visibility;
  if (rules.mask.bits != nullptr) {
    rules.mask = transposed_shape(rules.mask);
    rules.mask.bits = workspace.take<uint32_t>(mask_rows(rules.mask) * mask_words(rules.mask));
  }
  const int parts = count_parts(pass);
  return {rules, Tiling(pass, Side::kKeys, rows, pass.kv_heads * parts), static_cast<int>(pass.heads / pass.kv_heads),
          parts};
}

Gradient gradient_of(const Backward& pass, Side side, const Tensor& tensor, float factor, int parts, bool has_sums,
                     Workspace& workspace) {
  Gradient gradient{.tensor = tensor,
                    .factor = factor,
                    .chunks = Tiling(pass, side, kChunk, tensor.shape[1] * parts),
                    .parts = parts,
                    .width = ceil_div(static_cast<int>(tensor.shape[3]), Gradient::kWidthUnit) * Gradient::kWidthUnit,
                    .pads_in_front = false,
                    .run = kRunOfKeys,
                    .sums = nullptr};
  if (has_sums || tensor.dtype == BLOCKSIEVE_FLOAT32)
    gradient.sums = workspace.take<float>(static_cast<int64_t>(gradient.sum_count()));
  return gradient;
}

StatisticsTable table_for(const Backward& pass, bool pads_in_front, Workspace& workspace) {
  const Tiling chunks(pass, Side::kQueries, kChunk, pass.heads);
  return {chunks, pads_in_front, workspace.take<Statistics>(chunks.count())};
}

void prepare(const BackwardSetup& setup, const Backward& given, const Context& context) {
  for (const auto input : {&Backward::q, &Backward::k}) copy_if_staged(setup.pass.*input, given.*input, context);
  for (const auto input : {&Backward::v, &Backward::out}) copy_if_staged(setup.pass.*input, given.*input, context);
  copy_if_staged(setup.pass.d_out, given.d_out, context);
  launch(kBackwardStatistics(given.q.dtype), Grid::covering(int64_t{setup.statistics.chunks.count()} * kChunk * kQuad),
         context, setup.pass, setup.statistics);
  if (const Mask& mask = given.visibility.mask; mask.bits != nullptr) {
    const Mask& transposed = setup.keys.rules.mask;
    launch(kMaskTranspose, Grid::covering(count_squares(mask, transposed) * kWarp), context, mask, transposed);
  }
  if (setup.dq.sums != nullptr) clear(setup.dq.sums, setup.dq.sum_count() * sizeof(float), context.stream);
}

void finish(const Gradient& gradient, Side side, const Backward& given, const Tensor& result, const Context& context) {
  if (gradient.sums != nullptr) {
    const int64_t bands = int64_t{gradient.chunks.count()} / gradient.parts * kChunkBands;
    launch(kRoundGradient(gradient.tensor.dtype), Grid::covering(bands * kWarp), context, gradient, side,
           given.visibility);
  }
  copy_if_staged(result, gradient.tensor, context);
}

}  // namespace

BackwardSetup::BackwardSetup(const Backward& given, const BackwardLayout& layout, Workspace& workspace)
    : pass(with_vector_rows(given, workspace)),
      statistics(table_for(pass, layout.pads_in_front, workspace)),
      keys(sweep_keys(pass, layout.key_rows, workspace)),
      dq(gradient_of(pass, Side::kQueries, pass.dq, pass.scale, 1, layout.sums_dq, workspace)),
      dk(gradient_of(pass, Side::kKeys, pass.dk, pass.scale, keys.parts, keys.parts > 1, workspace)),
      dv(gradient_of(pass, Side::kKeys, pass.dv, pass.modifiers.kept_factor, keys.parts, keys.parts > 1, workspace)),
      d_biases(gradient_of(pass, Side::kKeys, pass.d_biases, 1, keys.parts, false, workspace)),
      scale_in_base_two(pass.scale * std::numbers::log2e_v<float>) {
  dq.pads_in_front = layout.pads_in_front;
  dq.run = layout.dq_run;
}

bool may_sum_dq(const Backward& pass) {
  // The sums take whole chunks, which very many short sequences would leave mostly empty.
  constexpr int64_t kSpareRows = 1 << 16;
  const int64_t sum_rows = int64_t{kChunk} * Tiling(pass, Side::kQueries, kChunk, pass.heads).count();
  return !pass.deterministic && sum_rows <= 2 * pass.q.shape[0] * pass.heads * pass.q.shape[2] + kSpareRows;
}

size_t setup_bytes(const Backward& pass, const BackwardLayout& layout) {
  if (!has_pairs(pass)) return 0;
  Workspace workspace;
  [[maybe_unused]] const BackwardSetup setup(pass, layout, workspace);
  return workspace.bytes();
}

void run_backward(const Backward& pass, const BackwardLayout& layout, const Context& context,
                  const std::function<void(const BackwardSetup&, Workspace&)>& launch_kernels) {
  const DeviceScope scope(pass.q.device);
  if (has_pairs(pass)) {
    Workspace workspace(context.workspace);
    const BackwardSetup setup(pass, layout, workspace);
    prepare(setup, pass, context);
    launch_kernels(setup, workspace);
    finish(setup.dq, Side::kQueries, pass, pass.dq, context);
    finish(setup.dk, Side::kKeys, pass, pass.dk, context);
    finish(setup.dv, Side::kKeys, pass, pass.dv, context);
    finish(setup.d_biases, Side::kKeys, pass, pass.d_biases, context);
  }
  const int64_t sequences = has_pairs(pass) ? pass.batch : 0;
  clear_unowned(pass.dq, {}, pass.visibility.q_packing, pass.visibility.q_tokens, sequences, context);
  clear_unowned(pass.dk, pass.dv, pass.visibility.kv_packing, pass.visibility.kv_tokens, sequences, context);
}

}  // namespace blocksieve::gpu
