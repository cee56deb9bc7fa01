// Chooses blocks by select/rules.hpp. A CTA scores a few rows of the mask at once, so that they share the loads of the
// mean keys. Then a warp takes each row.
#include "core/workspace.hpp"
#include "cuda/common/launch.cuh"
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

// Of the products of the blocks' means.
enum class Source : uint8_t { kGiven, kMeans, kTokens };

struct Scratch {
  Source source;
  Means q;
  Means k;
  int64_t groups;
  int shared_bytes;  // for a group's scores, or 0 if they are too many
  int ctas;
  float* scores;  // then [ctas, kGroupRows, kv_blocks]

  Scratch(const Selection& selection, Workspace& workspace)
      : source(source_of(selection)),
        q(take_means(selection, Side::kQueries, selection.heads, workspace)),
        k(take_means(selection, Side::kKeys, selection.kv_heads, workspace)),
        groups(selection.batch * selection.heads * groups_per_head(selection.result)),
        shared_bytes(k.blocks <= kMostSharedColumns ? k.blocks * kColumnBytes : 0),
        ctas(static_cast<int>(std::min<int64_t>(
            groups, shared_bytes > 0 ? INT32_MAX : kCtasPerSm * facts(selection.result.device).multiprocessors))),
        scores(workspace.take<float>(shared_bytes > 0 ? 0 : int64_t{ctas} * kGroupRows * k.blocks)) {}

  static Source source_of(const Selection& selection) {
    if (is_given(selection.scores)) return Source::kGiven;
    // A video's tensors lie in a workspace, so the head size alone tells whether their rows are vectors.
    return selection.is_video() && selection.dim % Piece::kChannels == 0 ? Source::kTokens : Source::kMeans;
  }

  Means take_means(const Selection& selection, Side side, int64_t heads, Workspace& workspace) const {
    const int blocks = static_cast<int>(selection.result.shape[2 + static_cast<int>(side)]);
    const bool is_needed = source == Source::kMeans || (source == Source::kTokens && side == Side::kQueries);
    return {workspace.take<float>(is_needed ? selection.batch * heads * selection.dim * blocks : 0), blocks,
            selection.tokens_to_pool(side), side == Side::kQueries};
  }
};

__global__ __launch_bounds__(kGroupThreads, kCtasPerSm) void choose_blocks(const __grid_constant__ Selection selection,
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
    if (scratch.source == Source::kGiven) {
      products.copy_given();
    } else if (scratch.source == Source::kMeans) {
      products.multiply_means(scratch.q, scratch.k, shared.queries);
    } else if (selection.q.dtype == BLOCKSIEVE_FLOAT16) {
      products.multiply_tokens<__half>(scratch.q, shared.queries);
    } else {
      products.multiply_tokens<__nv_bfloat16>(scratch.q, shared.queries);
    }
    __syncthreads();
    if (row += warp; row < scratch.q.blocks) {
      RowChooser(selection, {batch, head, row}, scores + warp * scratch.k.blocks, shared.tallies[warp])
          .choose(mask.bits + ((batch * selection.heads + head) * mask.shape[2] + row) * mask_words(mask));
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
  const auto all_of = [](const Tensor& tokens) { return Visibility{.kv_tokens = static_cast<int>(tokens.shape[2])}; };
  if (scratch.source != Source::kGiven) find_means(selection.q, all_of(selection.q), scratch.q, context);
  if (scratch.source == Source::kMeans) {
    find_means(selection.k, selection.is_video() ? all_of(selection.k) : selection.visibility, scratch.k, context);
  }
  const Grid grid{.ctas = scratch.ctas,
                  .threads = kGroupThreads,
                  .shared_bytes = scratch.shared_bytes,
                  .most_shared_bytes = kMostSharedColumns * kColumnBytes};
  launch(choose_blocks, grid, context, selection, scratch);
}

}  // namespace blocksieve::gpu
