// Chooses blocks by select/rules.hpp. A CTA scores a few rows of the mask at once, so that they share the loads of the
// mean keys. Then a warp takes each row.
#include "core/workspace.hpp"
#include "cuda/runtime/launch.cuh"
#include "cuda/select/products.cuh"
#include "cuda/select/row.cuh"
#include "cuda/select/select.hpp"

namespace blocksieve::gpu {
namespace {

constexpr int kCtasPerSm = 4;
constexpr int kMostSharedColumns = 2048;
constexpr int kColumnBytes = kGroupRows * sizeof(float);

BLOCKSIEVE_HOST_DEVICE int64_t groups_per_head(const Mask& mask) {
  return ceil_div<int64_t>(mask.shape[2], kGroupRows);
}

struct Scratch {
  Means q;
  Means k;
  int64_t groups;
  int shared_bytes;  // for a group's scores, or 0 if they are too many
  int ctas;
  float* scores;  // then [ctas, kGroupRows, kv_blocks]

  Scratch(const Selection& selection, Workspace& workspace)
      : q(take_means(selection, Side::kQueries, selection.heads, workspace)),
        k(take_means(selection, Side::kKeys, selection.kv_heads, workspace)),
        groups(selection.batch * selection.heads * groups_per_head(selection.result)),
        shared_bytes(k.blocks <= kMostSharedColumns ? k.blocks * kColumnBytes : 0),
        ctas(static_cast<int>(std::min<int64_t>(
            groups, shared_bytes > 0 ? INT32_MAX : kCtasPerSm * facts(selection.result.device).multiprocessors))),
        scores(workspace.take<float>(shared_bytes > 0 ? 0 : int64_t{ctas} * kGroupRows * k.blocks)) {}

  static Means take_means(const Selection& selection, Side side, int64_t heads, Workspace& workspace) {
    const int blocks = static_cast<int>(selection.result.shape[2 + static_cast<int>(side)]);
    return {workspace.take<float>(is_given(selection.scores) ? 0 : selection.batch * heads * selection.dim * blocks),
            blocks, static_cast<int>(selection.result.block[static_cast<int>(side)]), side == Side::kQueries};
  }
};

__global__ __launch_bounds__(kGroupThreads, kCtasPerSm) void select_blocks(const __grid_constant__ Selection selection,
                                                                           const Scratch scratch) {
  __shared__ union {
    GroupProducts::Queries queries;
    RowChooser::Tally tallies[kGroupRows];
  } shared;
  extern __shared__ float shared_scores[];
  const Mask& mask = selection.result;
  const int warp = warp_index();
  float* const scores =
      scratch.shared_bytes > 0 ? shared_scores : scratch.scores + int64_t{blockIdx.x} * kGroupRows * scratch.k.blocks;

  for (int64_t flat = blockIdx.x; flat < scratch.groups; flat += gridDim.x) {
    auto [batch, head, row] = RowIndex::of(flat, selection.heads, groups_per_head(mask));
    row *= kGroupRows;
    const GroupProducts products(selection, {batch, head, row}, scores);
    if (is_given(selection.scores)) {
      products.copy_given();
    } else {
      products.multiply_means(scratch.q, scratch.k, shared.queries);
    }
    __syncthreads();
    if (row += warp; row < scratch.q.blocks) {
      RowChooser(RowRule(selection, {batch, head, row}), mask_words(mask), scores + warp * scratch.k.blocks,
                 shared.tallies[warp])
          .choose(mask.bits + ((batch * selection.heads + head) * mask.shape[2] + row) * mask_words(mask),
                  selection.spreads ? &selection : nullptr, row);
    }
    __syncthreads();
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
    find_means(selection.q, {.kv_tokens = selection.visibility.q_tokens}, scratch.q, context);
    find_means(selection.k, selection.visibility, scratch.k, context);
  }
  const Grid grid{.ctas = scratch.ctas,
                  .threads = kGroupThreads,
                  .shared_bytes = scratch.shared_bytes,
                  .most_shared_bytes = kMostSharedColumns * kColumnBytes};
  launch(select_blocks, grid, context, selection, scratch);
}

}  // namespace blocksieve::gpu
