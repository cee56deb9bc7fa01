#include "video/video.hpp"

#include <cmath>

#include "core/error.hpp"

namespace blocksieve {
namespace {

// The tail's bias is divided by the scale.
constexpr double kLeastScale = 1e-30;
constexpr int kAllStages = 2 * BLOCKSIEVE_VIDEO_SCATTER - 1;

Problem dense_problem(const blocksieve_video_args& args) {
  blocksieve_attention_args dense{};
  dense.q = args.q;
  dense.k = args.k;
  dense.v = args.v;
  dense.out = args.out;
  dense.key_lengths = args.key_lengths;
  dense.scale = args.scale;
  dense.has_scale = args.has_scale;
  dense.precision = args.precision;
  return make_problem(dense);
}

Interval checked_grid(const int64_t (&grid)[3], int64_t start, int64_t tokens) {
  if (std::ranges::min(grid) < 1 || std::ranges::max(grid) > kMaxTokens) {
    bad_value("grid is ", shape_text(grid), ", expected sizes of 1 to ", kMaxTokens, " for the ", tokens,
              " tokens of q");
  }
  if (start < 0 || start > tokens) bad_value("grid_start is ", start, ", expected 0 to the ", tokens, " tokens of q");
  const int64_t count = std::min<int64_t>(grid[0] * grid[1], int64_t{1} << 38) * grid[2];
  if (count > tokens - start) {
    bad_value("grid ", shape_text(grid), " has ", count, " tokens, expected at most ", tokens - start, ": q has ",
              tokens, " and grid_start is ", start);
  }
  return {static_cast<int>(start), static_cast<int>(start + count)};
}

// An optional result, with a row of `size` for each head of `tokens`.
void check_result(const char* name, const Tensor& result, int32_t dtype, const Tensor& tokens, int64_t size,
                  const char* axes) {
  if (!is_given(result)) return;
  check_dtype(name, result, {dtype});
  check_device(name, result.device, "q", tokens.device);
  check_shape(name, result, {tokens.shape[0], tokens.shape[1], size}, axes);
  check_writable(name, result, 3);
  if (size > 1 && row_count(result) > 0 && result.strides[2] != 1)
    bad_value(name, " has a last stride of ", result.strides[2], ", expected 1");
}

}  // namespace

Video make_video(const blocksieve_video_args& args) {
  const Problem dense = dense_problem(args);
  const int64_t tokens = args.q.shape[2];
  if (args.k.shape[2] != tokens) bad_value("k has ", args.k.shape[2], " tokens, expected the ", tokens, " of q");
  const Interval grid = checked_grid(args.grid, args.grid_start, tokens);
  check_budget(args.budget, dense.heads, args.q.device);
  if (dense.scale != 0 && std::abs(dense.scale) < kLeastScale) {
    bad_value("scale is ", args.scale, ", expected 0 or a magnitude of at least ", kLeastScale);
  }
  check_result("q_order", args.q_order, BLOCKSIEVE_INT32, args.q, tokens, "batch, heads, tokens");
  check_result("k_order", args.k_order, BLOCKSIEVE_INT32, args.k, tokens, "batch, kv_heads, tokens");
  check_result("probe", args.probe, BLOCKSIEVE_FLOAT32, args.k, dense.dim, "batch, kv_heads, dim");
  if (is_given(args.mask)) {
    if (args.mask.block[0] != kVideoQueries || args.mask.block[1] != kChunk) {
      bad_value("the block of mask is ", shape_text(args.mask.block), ", expected [", kVideoQueries, ", ", kChunk, "]");
    }
    check_result_mask(args.mask, dense);
  }
  if ((args.skipped_stages & ~kAllStages) != 0) {
    bad_value("skipped_stages is ", args.skipped_stages, ", expected 0 to ", kAllStages);
  }
  return {dense,        grid,       args.budget, args.no_tail == 0,  args.q_order,
          args.k_order, args.probe, args.mask,   args.skipped_stages};
}

}  // namespace blocksieve
