// A video's backward pass. It pools the keys again, and so has the forward pass's problem: attention over the ordered
// and the pooled keys. The slope's term is the pooled keys' share times a function of q, so it adds to the gradient of
// each pooled key's weight, and to dq.
#include <algorithm>
#include <array>

#include "video/arrays.hpp"
#include "video/engine.hpp"
#include "video/groups.hpp"

namespace blocksieve {
namespace {

// For one group of heads, with their arguments over a workspace.
class BackwardStages {
 public:
  BackwardStages(const Engine& engine, const VideoBackward& pass, const Context& context, Workspace& workspace)
      : engine_(engine), video_(pass.video), attention_{pass.dense()} {
    const Pooling pooling = lay_out_pooling(workspace, video_, video_.k_order, video_.probe, {});
    biasing_ = {pooling.entropies, video_.variances, take_floats(workspace, video_.k, pooling.pooled_per_head()),
                video_.visibility.key_lengths};
    tail_ = lay_out_tail(workspace, video_, pooling, video_.chosen, biasing_.biases, video_.q_order);
    const Slope slope{.matrix = video_.slope_matrix, .of_probe = {}, .reach = video_.reach};
    tilt_ = {{video_.q, pass.d_out, tail_.chunks, video_.probe, slope, video_.scale}, {}, pass.dq};
    unpooling_ = {pooling, {}, {}, {}, {}, {}, pass.dk, pass.dv};
    if (video_.has_tail) {
      tilt_.d_shares = take_floats(workspace, video_.q, video_.layout.q_tokens);
      unpooling_.d_biases = take_floats(workspace, video_.k, pooling.pooled_per_head());
    }
    if (is_one_problem()) {
      lay_out_one_problem(workspace);
    } else {
      lay_out_two_problems(workspace);
    }
    // Named, because clang-tidy 23 crashes on a call through a pointer within std::max.
    const auto attention_bytes = engine.backend.backward_workspace_bytes(attention_);
    const auto tail_bytes = of_tail_.pooled.any() ? engine.backend.backward_workspace_bytes(of_tail_) : 0;
    const auto tilt_bytes = engine.tokens.tilt_gradients_workspace_bytes(tilt_);
    scratch_ = take_scratch(workspace, context, std::max({attention_bytes, tail_bytes, tilt_bytes}));
  }

  void run() const {
    const TokenOperations& tokens = engine_.tokens;
    tokens.pool(unpooling_.pooling, scratch_);
    tokens.restore_biases(biasing_, scratch_);
    tokens.list_tail(tail_, scratch_);
    if (!is_one_problem()) {
      for (const Gathering& gathering : gatherings_) tokens.gather(gathering, scratch_);
    }
    if (video_.has_tail) tokens.find_d_shares(tilt_, scratch_);
    if (is_one_problem()) {
      engine_.backend.chunked_backward(attention_, scratch_);
    } else {
      engine_.backend.backward(attention_, scratch_);
      if (video_.has_tail) engine_.backend.backward(of_tail_, scratch_);
      if (!video_.has_tail)
        tokens.scatter({.tokens = tilt_.dq, .order = video_.q_order, .slots = attention_.dq}, scratch_);
    }
    if (video_.has_tail) tokens.add_tilt_to_dq(tilt_, scratch_);
    tokens.unpool(unpooling_, scratch_);
  }

 private:
  static Tensor take_floats(Workspace& workspace, const Tensor& like, int64_t size) {
    return take_lists(workspace, like, BLOCKSIEVE_FLOAT32, size);
  }

  [[nodiscard]] bool is_one_problem() const { return engine_.backend.chunked_backward != nullptr; }

  // Over the ordered and the pooled keys, as in the forward pass.
  void lay_out_one_problem(Workspace& workspace) {
    const Pooling& pooling = unpooling_.pooling;
    add_tail(attention_, pooling, tail_);
    for (Tensor* gradient : {&attention_.dk, &attention_.dv}) {
      *gradient = take_matrices(workspace, video_.k, BLOCKSIEVE_FLOAT32, attention_.visibility.kv_tokens, video_.dim);
    }
    unpooling_.d_keys = attention_.dk;
    unpooling_.d_values = attention_.dv;
    if (!video_.has_tail) return;
    tilt_.tilting.chunks.shares = attention_.chunks.shares = take_floats(workspace, video_.q, video_.layout.q_tokens);
    attention_.d_shares = tilt_.d_shares;
    attention_.d_biases = unpooling_.d_biases;
    const int64_t first_pooled = int64_t{pooling.blocks} * kChunk;
    unpooling_.d_pooled_keys = part_of(attention_.dk, 2, first_pooled, pooling.pooled_per_head());
    unpooling_.d_pooled_values = part_of(attention_.dv, 2, first_pooled, pooling.pooled_per_head());
  }

  // The kept blocks are then an ordinary problem, for the kernels that are tuned. In the tail's, the gradient of a
  // query's share raises that of each weight, just as that of lse would.
  void lay_out_two_problems(Workspace& workspace) {
    const Pooling& pooling = unpooling_.pooling;
    const int queries = video_.layout.q_tokens;
    const int keys = video_.layout.kv_tokens;
    for (Gathering* gathering = gatherings_.data(); Tensor* tensor : {&attention_.q, &attention_.d_out}) {
      *gathering = {
          {*tensor, video_.q_order, take_rows(workspace, video_.q, queries)}, kChunk, ceil_div(queries, kChunk)};
      *tensor = gathering++->slots;
    }
    attention_.k = part_of(pooling.keys.slots, 2, 0, keys);
    attention_.v = part_of(pooling.values.slots, 2, 0, keys);
    attention_.visibility.mask = tail_.walked;
    attention_.chunks.q_order = video_.q_order;
    attention_.dq = take_rows(workspace, video_.q, queries);
    unpooling_.d_keys = attention_.dk = take_rows(workspace, video_.k, keys);
    unpooling_.d_values = attention_.dv = take_rows(workspace, video_.k, keys);
    if (!video_.has_tail) return;

    const int pooled = pooling.pooled_per_head();
    of_tail_ = static_cast<const Backward&>(attention_);
    of_tail_.k = pooling.pooled_keys;
    of_tail_.v = pooling.pooled_values;
    of_tail_.visibility = {.q_tokens = queries, .kv_tokens = pooled};
    of_tail_.pooled = {.kept = tail_.walked.bits,
                       .biases = static_cast<const float*>(biasing_.biases.data),
                       .heads = static_cast<int>(video_.heads),
                       .group = static_cast<int>(video_.heads / video_.kv_heads),
                       .rows = static_cast<int>(tail_.walked.shape[2]),
                       .words = mask_words(tail_.walked),
                       .blocks = pooling.blocks,
                       .per_head = pooled};
    of_tail_.d_lse = tilt_.d_shares;
    of_tail_.dq = take_rows(workspace, video_.q, queries);
    unpooling_.d_pooled_keys = of_tail_.dk = take_matrices(workspace, video_.k, BLOCKSIEVE_FLOAT32, pooled, video_.dim);
    unpooling_.d_pooled_values = of_tail_.dv =
        take_matrices(workspace, video_.k, BLOCKSIEVE_FLOAT32, pooled, video_.dim);
    of_tail_.d_biases = unpooling_.d_biases;
    tilt_.tilting.q = attention_.q;
    tilt_.tilting.out = attention_.d_out;
    tilt_.tilting.chunks.shares = video_.tail_shares;
    tilt_.parts_of_dq[0] = attention_.dq;
    tilt_.parts_of_dq[1] = of_tail_.dq;
  }

  const Engine& engine_;
  Video video_;
  ChunkedBackward attention_;
  // These two only with two problems.
  std::array<Gathering, 2> gatherings_{};
  Backward of_tail_{};
  Biasing biasing_{};
  Tail tail_{};
  TiltGradients tilt_{};
  Unpooling unpooling_{};
  Context scratch_{};
};

template <typename Visit>
void lay_out_backward(const Engine& engine, const VideoBackward& pass, const Context& context, Workspace& workspace,
                      const Visit& visit) {
  for_each_group(pass.video, group_size(pass.video, 2), workspace, workspace,
                 [&](const HeadGroup& group, Workspace& of_group) {
                   visit(BackwardStages(engine, group.of(pass), context, of_group));
                 });
}

// With no query, the dense pass writes the zeros of dk and dv.
bool skips_nothing(const Video& video) { return video.is_dense || !video.has_queries(); }

}  // namespace

size_t Engine::workspace_bytes(const VideoBackward& pass) const {
  if (skips_nothing(pass.video)) return backend.backward_workspace_bytes(pass.dense());
  Workspace workspace;
  lay_out_backward(*this, pass, {}, workspace, [](const BackwardStages& /*unused*/) {});
  return workspace.bytes();
}

void Engine::run(const VideoBackward& pass, const Context& context) const {
  if (skips_nothing(pass.video)) {
    backend.backward(pass.dense(), context);
    return;
  }
  Workspace workspace(context.workspace);
  lay_out_backward(*this, pass, context, workspace, [](const BackwardStages& stages) { stages.run(); });
}

}  // namespace blocksieve
