#include "video/engine.hpp"

#include <algorithm>

#include "video/arrays.hpp"
#include "video/groups.hpp"

namespace blocksieve {
namespace {

bool runs(const Video& video, blocksieve_video_stage stage) { return (video.skipped_stages & stage) == 0; }

Ordering lay_out_ordering(const Video& video, Workspace& workspace) {
  return {
      {video.q, video.k, video.batch, video.heads, video.kv_heads, video.dim, video.scale, video.layout},
      take_lists(workspace, video.q, BLOCKSIEVE_INT32, video.q.shape[2], video.q_order),
      take_lists(workspace, video.k, BLOCKSIEVE_INT32, video.k.shape[2], video.k_order),
      take_lists(workspace, video.k, BLOCKSIEVE_FLOAT32, video.dim, video.probe),
      take_lists(workspace, video.k, BLOCKSIEVE_FLOAT32, video.dim),
      take_matrices(workspace, video.k, BLOCKSIEVE_FLOAT32, kSamples, ceil_div(video.dim, kOffsetUnit) * kOffsetUnit),
      take_lists(workspace, video.k, BLOCKSIEVE_FLOAT32, video.dim),
      take_lists(workspace, video.q, BLOCKSIEVE_FLOAT32, video.q.shape[2])};
}

// The stages behind the ordering, for one group of heads, with their arguments over a workspace.
class GroupStages {
 public:
  GroupStages(const Engine& engine, const Video& video, const Ordering& ordering, const Context& context,
              Workspace& workspace)
      : engine_(engine), video_(video), ordering_(ordering), attention_(video) {
    pooling_ = lay_out_pooling(workspace, video, ordering.k_order, ordering.probe, ordering.variances);
    lay_out_moments(workspace);
    lay_out_voting(workspace);
    tail_ = lay_out_tail(workspace, video, pooling_, voting_.result, moments_.biases, ordering.q_order);
    if (!video.is_dense) lay_out_attention(workspace);
    // Named, because clang-tidy 23 crashes on a call through a pointer within std::max.
    const auto moments_bytes = engine.tokens.moments_workspace_bytes(moments_);
    const auto voting_bytes = engine.tokens.vote_workspace_bytes(voting_);
    const auto attention_bytes = video.has_queries() ? engine.backend.workspace_bytes(attention_) : 0;
    const auto tilting_bytes = tilts_apart() ? engine.tokens.tilt_workspace_bytes(tilting()) : 0;
    scratch_ =
        take_scratch(workspace, context, std::max({moments_bytes, voting_bytes, attention_bytes, tilting_bytes}));
  }

  void run() const {
    const TokenOperations& tokens = engine_.tokens;
    if (runs(video_, BLOCKSIEVE_VIDEO_GATHER)) {
      if (video_.eight_bit) tokens.measure(video_, pooling_.quantized, scratch_);
      tokens.pool(pooling_, scratch_);
      tokens.find_moments(moments_, scratch_);
    }
    if (!video_.has_queries()) return;
    if (runs(video_, BLOCKSIEVE_VIDEO_SELECT)) {
      tokens.vote(voting_, scratch_);
      tokens.list_tail(tail_, scratch_);
    }
    if (runs(video_, BLOCKSIEVE_VIDEO_ATTEND)) engine_.backend.forward(attention_, scratch_);
    if (runs(video_, BLOCKSIEVE_VIDEO_SCATTER) && tilts_apart()) tokens.tilt(tilting(), scratch_);
  }

 private:
  [[nodiscard]] bool tilts_apart() const { return is_given(attention_.chunks.shares) && !attention_.slope.exists(); }
  [[nodiscard]] Tilting tilting() const {
    return {video_.q, video_.out, attention_.chunks, ordering_.probe, moments_.slope, video_.scale};
  }

  void lay_out_moments(Workspace& workspace) {
    moments_ = {ordering_,
                pooling_.keys,
                pooling_.values,
                ordering_.probe,
                ordering_.offsets,
                pooling_.pooled_keys,
                pooling_.pooled_values,
                pooling_.entropies,
                pooling_.spreads,
                take_lists(workspace, video_.k, BLOCKSIEVE_FLOAT32, pooling_.blocks, video_.variances),
                {is_given(video_.slope_matrix) ? video_.slope_matrix : take_rows(workspace, video_.k, video_.dim),
                 take_lists(workspace, video_.k, BLOCKSIEVE_FLOAT32, kMaxDim),
                 take_lists(workspace, video_.k, BLOCKSIEVE_FLOAT32, 1, video_.reach)},
                take_lists(workspace, video_.k, BLOCKSIEVE_FLOAT32, pooling_.pooled_per_head())};
  }

  void lay_out_voting(Workspace& workspace) {
    voting_ = {ordering_,
               is_given(video_.chosen) ? video_.chosen : take_mask(workspace, video_, pooling_.blocks),
               video_.budget,
               video_.has_tail,
               ordering_.q_order,
               ordering_.own_scores,
               ordering_.key_mean,
               pooling_.block_of_key,
               pooling_.pooled_keys,
               pooling_.spreads,
               moments_.biases};
  }

  void lay_out_attention(Workspace& workspace) {
    add_tail(attention_, pooling_, tail_);
    if (!video_.has_tail) return;
    if (engine_.backend.tilts != nullptr && engine_.backend.tilts(moments_.slope)) {
      attention_.slope = moments_.slope;
      attention_.chunks.shares = video_.tail_shares;
    } else {
      attention_.chunks.shares =
          take_lists(workspace, video_.q, BLOCKSIEVE_FLOAT32, video_.layout.q_tokens, video_.tail_shares);
    }
  }

  const Engine& engine_;
  Video video_;
  Ordering ordering_;
  Pooling pooling_{};
  Moments moments_{};
  Voting voting_{};
  Tail tail_{};
  Problem attention_;
  Context scratch_{};
};

// Lays a call out over a workspace. Gives `order` the ordering and its scratch, and then `attend` each group's stages.
//
// All heads are ordered at once, since the first halvings have little to do side by side. Their scratch and the groups
// then take turns in the same memory, unless stages run one by one and need what the others left.
template <typename Order, typename Attend>
void lay_out(const Engine& engine, const Video& video, const Context& context, Workspace& workspace, const Order& order,
             const Attend& attend) {
  const bool is_whole_call = video.skipped_stages == 0;
  const int64_t size = is_whole_call ? group_size(video) : video.kv_heads;
  const Ordering ordering = lay_out_ordering(video, workspace);
  const Workspace before_scratch = workspace;
  order(ordering, take_scratch(workspace, context, engine.tokens.order_workspace_bytes(ordering)));
  for_each_group(video, size, is_whole_call ? before_scratch : workspace, workspace,
                 [&](const HeadGroup& group, Workspace& of_group) {
                   attend(GroupStages(engine, group.of(video), group.of(ordering), context, of_group));
                 });
}

// A dense call needs the other stages only to report what it chose.
bool is_attention_alone(const Video& video) { return video.is_dense && video.has_queries() && !video.has_results(); }

}  // namespace

size_t Engine::workspace_bytes(const Video& video) const {
  if (is_attention_alone(video)) return backend.workspace_bytes(video);
  Workspace workspace;
  const auto nothing = [](const auto&... /*unused*/) {};
  lay_out(*this, video, {}, workspace, nothing, nothing);
  return workspace.bytes();
}

void Engine::run(const Video& video, const Context& context) const {
  if (is_attention_alone(video)) {
    if (runs(video, BLOCKSIEVE_VIDEO_ATTEND)) backend.forward(video, context);
    return;
  }
  Workspace workspace(context.workspace);
  const auto order = [&](const Ordering& ordering, const Context& scratch) {
    if (runs(video, BLOCKSIEVE_VIDEO_ORDER)) tokens.order(ordering, scratch);
  };
  lay_out(*this, video, context, workspace, order, [](const GroupStages& stages) { stages.run(); });
}

}  // namespace blocksieve
