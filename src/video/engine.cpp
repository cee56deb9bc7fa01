#include "video/engine.hpp"

#include <algorithm>
#include <utility>

#include "core/workspace.hpp"

namespace blocksieve {
namespace {

// Contiguous, on the device of `like`, and with its batch and heads. It has no data yet.
Tensor shaped(const Tensor& like, int32_t dtype, int64_t rows, int64_t columns) {
  return {.data = nullptr,
          .dtype = dtype,
          .device = like.device,
          .shape = {like.shape[0], like.shape[1], rows, columns},
          .strides = {like.shape[1] * rows * columns, rows * columns, columns, 1}};
}

size_t bytes_of(const Tensor& contiguous) {
  return contiguous.shape[0] * contiguous.strides[0] * element_bytes(contiguous.dtype);
}

Tensor take(Workspace& workspace, Tensor contiguous) {
  contiguous.data = workspace.take<std::byte>(static_cast<int64_t>(bytes_of(contiguous)));
  return contiguous;
}

Tensor take_rows(Workspace& workspace, const Tensor& like, int64_t rows) {
  return take(workspace, shaped(like, like.dtype, rows, like.shape[3]));
}

// [batch, heads, size], unless the caller has given one.
Tensor take_lists(Workspace& workspace, const Tensor& like, int32_t dtype, int64_t size, const Tensor& given = {}) {
  return is_given(given) ? given : take(workspace, shaped(like, dtype, size, 1));
}

Mask take_mask(Workspace& workspace, const Video& video, int columns) {
  Mask mask{.bits = nullptr,
            .device = video.q.device,
            .reserved = 0,
            .shape = {video.batch, video.heads, ceil_div(video.visibility.q_tokens, kVideoQueries), columns},
            .block = {kVideoQueries, kChunk}};
  mask.bits = workspace.take<uint32_t>(mask_rows(mask) * mask_words(mask));
  return mask;
}

Tensor rows_of(Tensor tensor, int first, int count) {
  // As an integer, since the workspace may be null.
  const uintptr_t data =
      reinterpret_cast<uintptr_t>(tensor.data) + offset_of(tensor, 0, 0, first) * element_bytes(tensor.dtype);
  tensor.data = reinterpret_cast<void*>(data);  // NOLINT(performance-no-int-to-ptr)
  tensor.shape[2] = count;
  return tensor;
}

// Each stage's arguments, over a workspace.
//
// The ordered queries lie in the caller's `out`. The ordered keys and values are followed by the pooled ones, which
// serve both the selection and the tail. The first stages' scratch lies where the ordered output will.
struct Stages {
  Ordering ordering{};
  Gathering queries;
  Pooling pooling{};
  Moments moments{};
  Voting voting{};
  Tail tail{};
  Problem attention;
  Tilting scattering{};
  Context early_scratch;
  Context late_scratch;

  Stages(const Engine& engine, const Video& video, const Context& context, Workspace& workspace)
      : attention(video), early_scratch(context), late_scratch(context) {
    lay_out_ordering(video, workspace);
    lay_out_gathering(video, video.eight_bit ? engine.backend.quantizes(video) : Quantizes::kNothing, workspace);
    lay_out_moments(video, workspace);
    lay_out_voting(video, workspace);
    lay_out_tail(video, workspace);
    if (!video.is_dense) lay_out_attention(video);
    // Named, because clang-tidy 23 crashes on a call through a pointer within std::max.
    const auto ordering_bytes = engine.tokens.order_workspace_bytes(ordering);
    const auto moments_bytes = engine.tokens.moments_workspace_bytes(moments);
    const auto voting_bytes = engine.tokens.vote_workspace_bytes(voting);
    const Tensor ordered_out = shaped(video.q, video.q.dtype, video.q.shape[2], video.dim);
    early_scratch.workspace_bytes = std::max({bytes_of(ordered_out), ordering_bytes, moments_bytes, voting_bytes});
    scattering = {{.tokens = video.out, .order = ordering.q_order, .slots = ordered_out, .key_lengths = {}},
                  video.q,
                  tail.chunks.shares,
                  ordering.probe,
                  moments.slope,
                  moments.reach,
                  video.scale};
    scattering.slots.data = take_scratch(early_scratch, workspace);
    if (!video.is_dense) attention.out = scattering.slots;
    const auto attention_bytes = video.has_queries() ? engine.backend.workspace_bytes(attention) : 0;
    const auto tilting_bytes = engine.tokens.tilt_workspace_bytes(scattering);
    late_scratch.workspace_bytes = std::max(attention_bytes, tilting_bytes);
    take_scratch(late_scratch, workspace);
  }

 private:
  static void* take_scratch(Context& context, Workspace& workspace) {
    return context.workspace = workspace.take<std::byte>(static_cast<int64_t>(context.workspace_bytes));
  }

  void lay_out_ordering(const Video& video, Workspace& workspace) {
    ordering = {
        {video.q, video.k, video.batch, video.heads, video.kv_heads, video.dim, video.scale, video.layout},
        take_lists(workspace, video.q, BLOCKSIEVE_INT32, video.q.shape[2], video.q_order),
        take_lists(workspace, video.k, BLOCKSIEVE_INT32, video.k.shape[2], video.k_order),
        take_lists(workspace, video.k, BLOCKSIEVE_FLOAT32, video.dim, video.probe),
        take_lists(workspace, video.k, BLOCKSIEVE_FLOAT32, video.dim),
        take(workspace, shaped(video.k, BLOCKSIEVE_FLOAT32, kSamples, ceil_div(video.dim, kOffsetUnit) * kOffsetUnit)),
        take_lists(workspace, video.k, BLOCKSIEVE_FLOAT32, video.dim),
        take_lists(workspace, video.q, BLOCKSIEVE_FLOAT32, video.q.shape[2])};
  }

  void lay_out_gathering(const Video& video, Quantizes quantizes, Workspace& workspace) {
    queries = {{video.q, ordering.q_order, video.out}, kVideoQueries, ceil_div(video.layout.q_tokens, kVideoQueries)};

    const int blocks = ordering.key_blocks();
    const int pooled = ceil_div(blocks, kChunk) * kChunk;
    const int pooled_chunks = video.has_tail ? pooled / kChunk : 0;
    const auto in_order = [&](const Tensor& of, bool is_quantized) {
      const int first_pooled = is_quantized ? 0 : blocks * kChunk;
      const Tensor rows = take_rows(workspace, of, first_pooled + pooled);
      return std::pair{Regrouping{of, ordering.k_order, is_quantized ? Tensor{} : rows, video.visibility.key_lengths},
                       rows_of(rows, first_pooled, pooled)};
    };
    const auto [keys, pooled_keys] = in_order(video.k, quantizes != Quantizes::kNothing);
    const auto [values, pooled_values] = in_order(video.v, quantizes == Quantizes::kKeysAndValues);
    const int64_t heads = video.batch * video.kv_heads;
    pooling = {.keys = keys,
               .values = values,
               .blocks = blocks,
               .probe = ordering.probe,
               .offset_variances = ordering.variances,
               .pooled_keys = pooled_keys,
               .pooled_values = pooled_values,
               .entropies = take_lists(workspace, video.k, BLOCKSIEVE_FLOAT32, pooled),
               .spreads = take_lists(workspace, video.k, BLOCKSIEVE_FLOAT32, pooled),
               .block_of_key = take_lists(workspace, video.k, BLOCKSIEVE_INT32, video.layout.kv_tokens),
               .quantized = video.eight_bit
                                ? Quantized(quantizes, video.dim, heads, heads * (blocks + pooled_chunks), workspace)
                                : Quantized{},
               .pooled_chunks = pooled_chunks};
  }

  void lay_out_moments(const Video& video, Workspace& workspace) {
    moments = {ordering,
               pooling.keys,
               pooling.values,
               ordering.probe,
               ordering.offsets,
               pooling.pooled_keys,
               pooling.pooled_values,
               pooling.entropies,
               pooling.spreads,
               take_lists(workspace, video.k, BLOCKSIEVE_FLOAT32, pooling.blocks, video.variances),
               is_given(video.slope) ? video.slope : take_rows(workspace, video.k, video.dim),
               take_lists(workspace, video.k, BLOCKSIEVE_FLOAT32, 1, video.reach),
               take_lists(workspace, video.k, BLOCKSIEVE_FLOAT32, pooling.pooled_per_head())};
  }

  void lay_out_voting(const Video& video, Workspace& workspace) {
    voting = {ordering,
              is_given(video.chosen) ? video.chosen : take_mask(workspace, video, pooling.blocks),
              video.budget,
              video.has_tail,
              ordering.q_order,
              ordering.own_scores,
              ordering.key_mean,
              pooling.block_of_key,
              pooling.pooled_keys,
              pooling.spreads,
              moments.biases};
  }

  void lay_out_tail(const Video& video, Workspace& workspace) {
    const int chunks = pooling.blocks + pooling.pooled_chunks;
    tail.rules = video.visibility;
    tail.rules.mask = voting.result;
    tail.walked = take_mask(workspace, video, chunks);
    tail.whole_chunks = workspace.take<int32_t>(video.batch);
    tail.chunks = {.lengths = {.data = workspace.take<int32_t>(video.batch * chunks),
                               .dtype = BLOCKSIEVE_INT32,
                               .device = video.q.device,
                               .shape = {video.batch, 1, chunks},
                               .strides = {chunks, 0, 1}},
                   .first_pooled = pooling.blocks,
                   .biases = moments.biases,
                   .whole_chunks = tail.whole_chunks};
    if (video.has_tail) tail.chunks.shares = take_lists(workspace, video.q, BLOCKSIEVE_FLOAT32, video.layout.q_tokens);
  }

  void lay_out_attention(const Video& video) {
    attention.q = queries.slots;
    attention.quantized = pooling.quantized;
    if (is_given(pooling.keys.slots)) attention.k = pooling.keys.slots;
    if (is_given(pooling.values.slots)) attention.v = pooling.values.slots;
    attention.visibility = {.q_tokens = video.visibility.q_tokens,
                            .kv_tokens = static_cast<int>(tail.walked.shape[3]) * kChunk,
                            .mask = tail.walked};
    attention.chunks = tail.chunks;
  }
};

// A dense call needs the other stages only to report what it chose.
bool is_attention_alone(const Video& video) { return video.is_dense && video.has_queries() && !video.has_results(); }

}  // namespace

size_t Engine::workspace_bytes(const Video& video) const {
  if (is_attention_alone(video)) return backend.workspace_bytes(video);
  Workspace workspace;
  [[maybe_unused]] const Stages stages(*this, video, {}, workspace);
  return workspace.bytes();
}

void Engine::run(const Video& video, const Context& context) const {
  const auto runs = [&](blocksieve_video_stage stage) { return (video.skipped_stages & stage) == 0; };
  if (is_attention_alone(video)) {
    if (runs(BLOCKSIEVE_VIDEO_ATTEND)) backend.forward(video, context);
    return;
  }
  Workspace workspace(context.workspace);
  const Stages stages(*this, video, context, workspace);
  if (runs(BLOCKSIEVE_VIDEO_ORDER)) tokens.order(stages.ordering, stages.early_scratch);
  if (runs(BLOCKSIEVE_VIDEO_GATHER)) {
    if (video.has_queries()) tokens.gather(stages.queries, context);
    if (video.eight_bit) tokens.measure(video, stages.pooling.quantized, context);
    tokens.pool(stages.pooling, context);
    tokens.find_moments(stages.moments, stages.early_scratch);
  }
  if (!video.has_queries()) return;
  if (runs(BLOCKSIEVE_VIDEO_SELECT)) {
    tokens.vote(stages.voting, stages.early_scratch);
    tokens.list_tail(stages.tail, context);
  }
  if (runs(BLOCKSIEVE_VIDEO_ATTEND)) backend.forward(stages.attention, stages.late_scratch);
  if (!runs(BLOCKSIEVE_VIDEO_SCATTER) || video.is_dense) return;
  if (video.has_tail) {
    tokens.tilt(stages.scattering, stages.late_scratch);
  } else {
    tokens.scatter(stages.scattering, context);
  }
}

}  // namespace blocksieve
