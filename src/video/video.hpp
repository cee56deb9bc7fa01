// A checked call of video attention.
#pragma once

#include "select/selection.hpp"
#include "video/stages/layout.hpp"

namespace blocksieve {

// For a call with no budget. With fewer keys, choosing blocks takes about as long as it saves.
inline constexpr double kDefaultDensity = 0.15;
inline constexpr int kLeastSparseKeys = 8192;

struct Video : Problem {
  Layout layout{};
  bool is_dense = false;  // by default, for a short sequence. Its layout has no grid.
  Budget budget{};
  bool has_tail = true;
  // Optional results, like lse.
  Tensor q_order{};
  Tensor k_order{};
  Tensor probe{};
  Tensor variances{};
  Tensor slope_matrix{};
  Tensor reach{};
  Tensor tail_shares{};
  Mask chosen{};
  int skipped_stages = 0;

  // With no query, the keys' results are still written.
  [[nodiscard]] bool has_work() const { return heads > 0 && has_keys(); }
  [[nodiscard]] bool has_results() const {
    const auto tensors = {q_order, k_order, probe, variances, slope_matrix, reach, lse, tail_shares};
    return is_given(chosen) || std::ranges::any_of(tensors, [](const Tensor& result) { return is_given(result); });
  }
};

// Its video has every result.
struct VideoBackward {
  Video video;
  Tensor d_out;
  Tensor dq;
  Tensor dk;
  Tensor dv;
  bool deterministic;

  [[nodiscard]] bool has_work() const { return video.has_keys(); }
  // That of dense attention over the same tensors.
  [[nodiscard]] Backward dense() const {
    return {static_cast<const Problem&>(video), d_out, {}, dq, dk, dv, deterministic};
  }
};

Video make_video(const blocksieve_video_args& args);
VideoBackward make_video_backward(const blocksieve_video_args& forward, const blocksieve_video_backward_args& args);

}  // namespace blocksieve
