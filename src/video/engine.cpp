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
  Ordering ordering;
  Gathering queries;
  Pooling pooling{};
  Selection selection;
  Tail tail{};
  Problem attention;
  Regrouping scattering;
  Context early_scratch;
  Context attention_scratch;

  Stages(const Engine& engine, const Video& video, const Context& context, Workspace& workspace)
      : ordering{video, video.grid, take_lists(workspace, video.q, BLOCKSIEVE_INT32, video.q.shape[2], video.q_order),
                 take_lists(workspace, video.k, BLOCKSIEVE_INT32, video.k.shape[2], video.k_order),
                 take_lists(workspace, video.k, BLOCKSIEVE_FLOAT32, video.dim, video.probe)},
        selection{video},
        attention(video),
        early_scratch(context),
        attention_scratch(context) {
    lay_out_gathering(video, video.eight_bit ? engine.backend.quantizes(video) : Quantizes::kNothing, workspace);
    lay_out_selection(video, workspace);
    lay_out_tail(video, workspace);

    attention.q = queries.slots;
    attention.quantized = pooling.quantized;
    if (is_given(pooling.keys.slots)) attention.k = pooling.keys.slots;
    if (is_given(pooling.values.slots)) attention.v = pooling.values.slots;
    attention.visibility = {.q_tokens = video.visibility.q_tokens,
                            .kv_tokens = static_cast<int>(tail.walked.shape[3]) * kChunk,
                            .mask = tail.walked};
    attention.chunks = tail.chunks;
    attention.out = shaped(video.q, video.q.dtype, video.q.shape[2], video.dim);
    // Named, because clang-tidy 23 crashes on a call through a pointer within std::max.
    const auto ordering_bytes = engine.tokens.order_workspace_bytes(ordering);
    const auto selection_bytes = engine.masks.select_workspace_bytes(selection);
    early_scratch.workspace_bytes = std::max({bytes_of(attention.out), ordering_bytes, selection_bytes});
    attention.out.data = take_scratch(early_scratch, workspace);
    attention_scratch.workspace_bytes = engine.backend.workspace_bytes(attention);
    take_scratch(attention_scratch, workspace);
    scattering = {.tokens = video.out, .order = ordering.q_order, .slots = attention.out, .key_lengths = {}};
  }

 private:
  static void* take_scratch(Context& context, Workspace& workspace) {
    return context.workspace = workspace.take<std::byte>(static_cast<int64_t>(context.workspace_bytes));
  }

  void lay_out_gathering(const Video& video, Quantizes quantizes, Workspace& workspace) {
    const int tokens = video.visibility.q_tokens;
    queries = {{video.q, ordering.q_order, video.out}, kVideoQueries, ceil_div(tokens, kVideoQueries)};

    const int blocks = ceil_div(tokens, kChunk);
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
               .ranks_by_error = video.budget.by_top_p == 0,
               .pooled_keys = pooled_keys,
               .pooled_values = pooled_values,
               .biases = take_lists(workspace, video.k, BLOCKSIEVE_FLOAT32, pooled),
               .priors = take_lists(workspace, video.k, BLOCKSIEVE_FLOAT32, pooled),
               .block_of_key = take_lists(workspace, video.k, BLOCKSIEVE_INT32, tokens),
               .quantized = video.eight_bit
                                ? Quantized(quantizes, video.dim, heads, heads * (blocks + pooled_chunks), workspace)
                                : Quantized{},
               .pooled_chunks = pooled_chunks};
  }

  void lay_out_selection(const Video& video, Workspace& workspace) {
    selection.q = queries.slots;
    selection.k = rows_of(pooling.pooled_keys, 0, pooling.blocks);
    selection.result = is_given(video.chosen) ? video.chosen : take_mask(workspace, video, pooling.blocks);
    selection.budget = video.budget;
    selection.video = {video.grid, ordering.q_order, pooling.priors, pooling.block_of_key};
  }

  void lay_out_tail(const Video& video, Workspace& workspace) {
    const int chunks = pooling.blocks + pooling.pooled_chunks;
    tail.rules = video.visibility;
    tail.rules.mask = selection.result;
    tail.walked = take_mask(workspace, video, chunks);
    tail.chunks = {.lengths = {.data = workspace.take<int32_t>(video.batch * chunks),
                               .dtype = BLOCKSIEVE_INT32,
                               .device = video.q.device,
                               .shape = {video.batch, 1, chunks},
                               .strides = {chunks, 0, 1}},
                   .first_pooled = pooling.blocks,
                   .biases = pooling.biases};
  }
};

}  // namespace

size_t Engine::workspace_bytes(const Video& video) const {
  Workspace workspace;
  [[maybe_unused]] const Stages stages(*this, video, {}, workspace);
  return workspace.bytes();
}

void Engine::run(const Video& video, const Context& context) const {
  Workspace workspace(context.workspace);
  const Stages stages(*this, video, context, workspace);
  const auto runs = [&](blocksieve_video_stage stage) { return (video.skipped_stages & stage) == 0; };
  if (runs(BLOCKSIEVE_VIDEO_ORDER)) tokens.order(stages.ordering, stages.early_scratch);
  if (runs(BLOCKSIEVE_VIDEO_GATHER)) {
    tokens.gather(stages.queries, context);
    if (video.eight_bit) tokens.measure(video, stages.pooling.quantized, context);
    tokens.pool(stages.pooling, context);
  }
  if (runs(BLOCKSIEVE_VIDEO_SELECT)) {
    masks.select(stages.selection, stages.early_scratch);
    masks.list_tail(stages.tail, context);
  }
  if (runs(BLOCKSIEVE_VIDEO_ATTEND)) backend.forward(stages.attention, stages.attention_scratch);
  if (runs(BLOCKSIEVE_VIDEO_SCATTER)) tokens.scatter(stages.scattering, context);
}

}  // namespace blocksieve
