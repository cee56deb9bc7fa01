#include "video/video.hpp"

#include <cmath>
#include <utility>
#include <vector>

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
  const bool is_absent = std::ranges::count(grid, 0) == 3;
  if (!is_absent && (std::ranges::min(grid) < 1 || std::ranges::max(grid) > kMaxTokens)) {
    bad_value("grid is ", shape_text(grid), ", expected sizes of 1 to ", kMaxTokens, " for the ", tokens,
              " tokens of k");
  }
  if (start < 0 || start > tokens) bad_value("grid_start is ", start, ", expected 0 to the ", tokens, " tokens of k");
  const int64_t count = is_absent ? tokens - start : std::min<int64_t>(grid[0] * grid[1], int64_t{1} << 38) * grid[2];
  if (count > tokens - start) {
    bad_value("grid ", shape_text(grid), " has ", count, " tokens, expected at most ", tokens - start, ": k has ",
              tokens, " and grid_start is ", start);
  }
  return {static_cast<int>(start), static_cast<int>(start + count)};
}

// Rising, and apart.
std::vector<Interval> checked_ranges(const int64_t* pairs, int64_t count, int64_t tokens) {
  if (count < 0) bad_value("exact_count is ", count, ", expected 0 or more");
  if (count > 0 && pairs == nullptr) bad_value("exact is null, expected ", count, " pairs");
  std::vector<Interval> ranges;
  for (int64_t index = 0; index < count; ++index) {
    const int64_t start = pairs[2 * index];
    const int64_t stop = pairs[2 * index + 1];
    if (start < 0 || start > stop || stop > tokens) {
      bad_value("exact[", index, "] is (", start, ", ", stop, "), expected 0 <= start <= stop <= the ", tokens,
                " tokens of k");
    }
    if (start < stop) ranges.push_back({static_cast<int>(start), static_cast<int>(stop)});
  }
  std::ranges::sort(ranges, {}, &Interval::begin);
  std::vector<Interval> joined;
  for (const Interval& range : ranges) {
    if (joined.empty() || range.begin > joined.back().end) joined.push_back(range);
    joined.back().end = std::max(joined.back().end, range.end);
  }
  if (joined.size() > kMostExactRanges) {
    bad_value("exact has ", joined.size(), " separate ranges, expected at most ", kMostExactRanges);
  }
  return joined;
}

Layout checked_layout(const blocksieve_video_args& args, const Visibility& rules) {
  if (rules.kv_tokens < rules.q_tokens) {
    bad_value("k has ", rules.kv_tokens, " tokens, expected at least the ", rules.q_tokens, " of q");
  }
  const Interval grid = checked_grid(args.grid, args.grid_start, rules.kv_tokens);
  const std::vector<Interval> exact = checked_ranges(args.exact, args.exact_count, rules.kv_tokens);
  Layout layout{rules.q_tokens, rules.kv_tokens, rules.key_lengths, grid, static_cast<int>(exact.size()), {}};
  std::ranges::copy(exact, layout.exact);
  return layout;
}

// An optional result, with these sizes for each head of `tokens`.
template <typename... Sizes>
Tensor checked_result(const char* name, const Tensor& result, int32_t dtype, const char* axes, const Tensor& tokens,
                      Sizes... sizes) {
  if (!is_given(result)) return result;
  constexpr int kLast = 1 + sizeof...(sizes);
  check_dtype(name, result, {dtype});
  check_device(name, result.device, "q", tokens.device);
  check_shape(name, result, {tokens.shape[0], tokens.shape[1], sizes...}, axes);
  check_writable(name, result, kLast + 1);
  if (result.shape[kLast] > 1 && tokens.shape[0] * tokens.shape[1] > 0 && result.strides[kLast] != 1) {
    bad_value(name, " has a last stride of ", result.strides[kLast], ", expected 1");
  }
  return result;
}

void check_results(const blocksieve_video_args& args, Video& video) {
  const Tensor& k = args.k;
  video.q_order =
      checked_result("q_order", args.q_order, BLOCKSIEVE_INT32, "batch, heads, tokens", args.q, args.q.shape[2]);
  video.k_order = checked_result("k_order", args.k_order, BLOCKSIEVE_INT32, "batch, kv_heads, tokens", k, k.shape[2]);
  video.probe = checked_result("probe", args.probe, BLOCKSIEVE_FLOAT32, "batch, kv_heads, dim", k, video.dim);
  video.variances = checked_result("variances", args.variances, BLOCKSIEVE_FLOAT32, "batch, kv_heads, key blocks", k,
                                   ceil_div<int64_t>(k.shape[2], kChunk));
  video.slope_matrix =
      checked_result("slope", args.slope, k.dtype, "batch, kv_heads, dim, dim", k, video.dim, video.dim);
  video.reach = checked_result("reach", args.reach, BLOCKSIEVE_FLOAT32, "batch, kv_heads", k);
  const auto by_place = [&](const char* name, const Tensor& result) {
    return checked_result(name, result, BLOCKSIEVE_FLOAT32, "batch, heads, tokens", args.q, args.q.shape[2]);
  };
  video.lse = by_place("lse", args.lse);
  video.tail_shares = by_place("tail_shares", args.tail_shares);
  if (video.eight_bit && is_given(args.lse)) bad_value("lse is given in 8 bits, expected full precision");
  if (!is_given(args.mask)) return;
  if (args.mask.block[0] != kVideoQueries || args.mask.block[1] != kChunk) {
    bad_value("the block of mask is ", shape_text(args.mask.block), ", expected [", kVideoQueries, ", ", kChunk, "]");
  }
  check_result_mask(args.mask, video);
  video.chosen = args.mask;
}

}  // namespace

Video make_video(const blocksieve_video_args& args) {
  Video video{dense_problem(args)};
  video.layout = checked_layout(args, video.visibility);
  video.budget = args.budget;
  if (args.budget.share == 0 && !is_given(args.budget.head_shares) && args.budget.by_top_p == 0) {
    video.budget.share = kDefaultDensity;
    video.is_dense = video.layout.kv_tokens < kLeastSparseKeys;
    if (video.is_dense) video.layout.grid = {0, 0};
  }
  check_budget(video.budget, video.heads, args.q.device);
  if (video.scale != 0 && std::abs(video.scale) < kLeastScale) {
    bad_value("scale is ", args.scale, ", expected 0 or a magnitude of at least ", kLeastScale);
  }
  check_results(args, video);
  if ((args.skipped_stages & ~kAllStages) != 0) {
    bad_value("skipped_stages is ", args.skipped_stages, ", expected 0 to ", kAllStages);
  }
  video.has_tail = args.no_tail == 0;
  video.skipped_stages = args.skipped_stages;
  return video;
}

VideoBackward make_video_backward(const blocksieve_video_args& forward, const blocksieve_video_backward_args& args) {
  const VideoBackward pass{make_video(forward), args.d_out, args.dq, args.dk, args.dv, args.deterministic != 0};
  check_gradients(pass.dense());
  for (const auto& [name, is_there] : {std::pair{"q_order", is_given(forward.q_order)},
                                       {"k_order", is_given(forward.k_order)},
                                       {"probe", is_given(forward.probe)},
                                       {"mask", is_given(forward.mask)},
                                       {"variances", is_given(forward.variances)},
                                       {"slope", is_given(forward.slope)},
                                       {"reach", is_given(forward.reach)},
                                       {"lse", is_given(forward.lse)},
                                       {"tail_shares", is_given(forward.tail_shares)}}) {
    if (!is_there) bad_value(name, " is absent, expected the forward call's in a backward pass");
  }
  return pass;
}

}  // namespace blocksieve
