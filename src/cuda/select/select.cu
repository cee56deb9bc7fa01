// Chooses blocks by select/rules.hpp. A CTA scores a few rows of the mask at once, so that they share the loads of the
// mean keys. Then a warp takes each row, and finds its threshold one bit at a time, which needs no sort.
#include "core/workspace.hpp"
#include "cuda/common/launch.cuh"
#include "cuda/select/pool.hpp"
#include "cuda/select/select.hpp"
#include "select/rules.hpp"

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
      : q(take_means(selection, 0, selection.heads, workspace)),
        k(take_means(selection, 1, selection.kv_heads, workspace)),
        groups(selection.batch * selection.heads * groups_per_head(selection.result)),
        ctas(static_cast<int>(std::min<int64_t>(groups, kCtasPerSm * facts(selection.q.device).multiprocessors))),
        scores(workspace.take<float>(int64_t{ctas} * kGroupRows * k.blocks)) {}

  static Means take_means(const Selection& selection, int side, int64_t heads, Workspace& workspace) {
    const int blocks = static_cast<int>(selection.result.shape[2 + side]);
    return {workspace.take<float>(selection.batch * heads * selection.dim * blocks), blocks,
            static_cast<int>(selection.result.block[side])};
  }
};

// Unsigned integers in the order of the scores.
BLOCKSIEVE_DEVICE uint32_t rank_of(float score) {
  const uint32_t bits = __float_as_uint(score);
  return bits ^ (bits >> 31 != 0 ? ~0U : 1U << 31);
}

BLOCKSIEVE_DEVICE float score_of(uint32_t rank) { return __uint_as_float(rank ^ (rank >> 31 != 0 ? 1U << 31 : ~0U)); }

// One warp. `scores` comes in as products of means.
__device__ void choose_row(const RowRule& rule, float* scores, uint32_t* row, int words) {
  const int lane = lane_index();
  const int unpinned = rule.first_pinned();
  float best = -INFINITY;
  for (int block = lane; block < rule.candidates(); block += kWarp) {
    scores[block] = rule.score(block, scores[block]);
    best = fmaxf(best, scores[block]);
  }
  best = max_over(kWarp, best);
  const auto weight_from = [&](uint32_t lowest_rank, int blocks) {
    uint64_t sum = 0;
#pragma unroll 4
    for (int block = lane; block < blocks; block += kWarp) {
      if (rank_of(scores[block]) >= lowest_rank) sum += rule.weight(scores[block], best);
    }
    return static_cast<int64_t>(sum_over(kWarp, sum));
  };

  const int64_t total = weight_from(0, rule.candidates());
  const int64_t wanted = static_cast<int64_t>(rule.target(total)) - (total - weight_from(0, unpinned));
  uint32_t threshold = ~0U;
  int64_t ties = 0;
  if (wanted > 0 && unpinned > 0) {
    threshold = 0;
    for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
      if (weight_from(threshold | bit, unpinned) >= wanted) threshold |= bit;
    }
    ties = ceil_div(wanted - weight_from(threshold + 1, unpinned),
                    static_cast<int64_t>(rule.weight(score_of(threshold), best)));
  }

  for (int word = 0; word < words; ++word) {
    const int block = word * kWordBits + lane;
    const uint32_t rank = block < unpinned ? rank_of(scores[block]) : 0;
    const uint32_t tied = lanes_where(rank == threshold);
    const bool chosen = rank > threshold || (rank == threshold && count_bits(tied & ((1U << lane) - 1)) < ties);
    const uint32_t bits = lanes_where(block < unpinned ? chosen : block < rule.candidates());
    if (lane == 0) row[word] = bits;
    ties -= count_bits(tied);
  }
}

__global__ __launch_bounds__(kThreads, kCtasPerSm) void choose_blocks(const Selection selection,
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

    const float* keys = scratch.k.data + (batch * selection.kv_heads + selection.kv_head(head)) * dim * scratch.k.blocks;
    const int candidates = RowRule(selection, batch, last_row).candidates();
    for (int block = thread; block < candidates; block += kThreads) {
      float products[kGroupRows] = {};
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
      choose_row(RowRule(selection, batch, row), scores + warp * scratch.k.blocks,
                 mask.bits + (plane * mask.shape[2] + row) * mask_words(mask), mask_words(mask));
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
  const DeviceScope scope(selection.q.device);
  Workspace workspace(context.workspace);
  const Scratch scratch(selection, workspace);
  pool(selection.q, Visibility{.kv_tokens = selection.visibility.q_tokens}, scratch.q, context);
  pool(selection.k, selection.visibility, scratch.k, context);
  launch(choose_blocks, {scratch.ctas, kThreads}, context, selection, scratch);
}

}  // namespace blocksieve::gpu
