// Chooses blocks by select/rules.hpp. A CTA scores a few rows of the mask at once, so that they share the loads of the
// mean keys. Then a warp takes each row.
#include "core/workspace.hpp"
#include "cuda/common/launch.cuh"
#include "cuda/select/means.hpp"
#include "cuda/select/row.cuh"
#include "cuda/select/select.hpp"

namespace blocksieve::gpu {
namespace {

constexpr int kGroupRows = 8;
constexpr int kThreads = kGroupRows * kWarp;
constexpr int kCtasPerSm = 4;

BLOCKSIEVE_HOST_DEVICE int64_t groups_per_head(const Mask& mask) {
  return ceil_div<int64_t>(mask.shape[2], kGroupRows);
}

struct Scratch {
  Means q;
  Means k;
  int64_t groups;
  int ctas;
  float* scores;  // [ctas, kGroupRows, kv_blocks]

  Scratch(const Selection& selection, Workspace& workspace)
      : q(take_means(selection, Side::kQueries, selection.heads, workspace)),
        k(take_means(selection, Side::kKeys, selection.kv_heads, workspace)),
        groups(selection.batch * selection.heads * groups_per_head(selection.result)),
        ctas(static_cast<int>(std::min<int64_t>(groups, kCtasPerSm * facts(selection.result.device).multiprocessors))),
        scores(workspace.take<float>(int64_t{ctas} * kGroupRows * k.blocks)) {}

  static Means take_means(const Selection& selection, Side side, int64_t heads, Workspace& workspace) {
    const int blocks = static_cast<int>(selection.result.shape[2 + static_cast<int>(side)]);
    return {workspace.take<float>(selection.batch * heads * selection.dim * blocks), blocks,
            selection.tokens_to_pool(side)};
  }
};

__global__ __launch_bounds__(kThreads, kCtasPerSm) void choose_blocks(const __grid_constant__ Selection selection,
                                                                      const Scratch scratch) {
  __shared__ __align__(16) float queries[kMaxDim][kGroupRows];
  const Mask& mask = selection.result;
  const int dim = selection.dim;
  const int thread = static_cast<int>(threadIdx.x);
  const int warp = warp_index();
  float* const scores = scratch.scores + int64_t{blockIdx.x} * kGroupRows * scratch.k.blocks;

  for (int64_t flat = blockIdx.x; flat < scratch.groups; flat += gridDim.x) {
    const auto [batch, head, group] = RowIndex::of(flat, selection.heads, groups_per_head(mask));
    const int64_t plane = batch * selection.heads + head;
    const int first_row = group * kGroupRows;
    const int last_row = std::min(first_row + kGroupRows, scratch.q.blocks) - 1;
    for (int i = thread; i < dim * kGroupRows; i += kThreads) {
      const int row = std::min(first_row + i % kGroupRows, last_row);
      queries[i / kGroupRows][i % kGroupRows] = scratch.q.data[(plane * dim + i / kGroupRows) * scratch.q.blocks + row];
    }
    __syncthreads();

    const float* keys =
        scratch.k.data + (batch * selection.kv_heads + selection.kv_head(head)) * dim * scratch.k.blocks;
    const int candidates = RowRule(selection, {batch, head, last_row}).candidates();
    for (int block = thread; block < candidates; block += kThreads) {
      float products[kGroupRows] = {};
      if (is_given(selection.scores)) {  // then there are no channels
#pragma unroll
        for (int row = 0; row < kGroupRows; ++row) {
          products[row] = *element_at<float>(selection.scores, batch, head, std::min(first_row + row, last_row), block);
        }
      }
#pragma unroll 8
      for (int channel = 0; channel < dim; ++channel) {
        const float key = keys[channel * scratch.k.blocks + block];
#pragma unroll
        for (int row = 0; row < kGroupRows; ++row) products[row] = fmaf(queries[channel][row], key, products[row]);
      }
#pragma unroll
      for (int row = 0; row < kGroupRows; ++row) scores[row * scratch.k.blocks + block] = products[row];
    }
    __syncthreads();

    if (const int row = first_row + warp; row <= last_row) {
      RowChooser(selection, {batch, head, row}, scores + warp * scratch.k.blocks)
          .choose(mask.bits + (plane * mask.shape[2] + row) * mask_words(mask));
    }
  }
}

}  // namespace

size_t select_workspace_bytes(const Selection& selection) {
  Workspace workspace;
  const Scratch scratch(selection, workspace);
  return workspace.bytes();
}

void select(const Selection& selection, const Context& context) {
  const DeviceScope scope(selection.result.device);
  Workspace workspace(context.workspace);
  const Scratch scratch(selection, workspace);
  if (!is_given(selection.scores)) {
    const auto all_of = [](const Tensor& tokens) { return Visibility{.kv_tokens = static_cast<int>(tokens.shape[2])}; };
    find_means(selection.q, all_of(selection.q), scratch.q, context);
    find_means(selection.k, selection.is_video() ? all_of(selection.k) : selection.visibility, scratch.k, context);
  }
  launch(choose_blocks, {scratch.ctas, kThreads}, context, selection, scratch);
}

}  // namespace blocksieve::gpu
