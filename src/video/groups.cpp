#include "video/groups.hpp"

#include <algorithm>

#include "core/settings.hpp"

namespace blocksieve {
namespace {

// Of a group's keys and values, as the caller has them. Each group costs some launches, and the idle end of each
// kernel: at wan-720p and 5%, four groups take up to 2% longer than these two.
constexpr int kGroupMebibytes = 768;

}  // namespace

int64_t group_size(const Video& video, int copies) {
  const int64_t most_bytes = int64_t{integer_setting("BLOCKSIEVE_GROUP_MIB", 0).value_or(kGroupMebibytes)} << 20;
  const int pair_bytes = 2 * element_bytes(video.k.dtype);
  const int64_t head_bytes = video.batch * video.k.shape[2] * video.dim * pair_bytes;
  const int64_t groups = ceil_div(video.kv_heads, std::max<int64_t>(most_bytes / copies / head_bytes, 1));
  return ceil_div(video.kv_heads, groups);
}

Video HeadGroup::of(Video video) const {
  video.heads = count_ * members_;
  video.kv_heads = count_;
  for (Tensor* tensor : {&video.q, &video.out, &video.q_order, &video.lse, &video.tail_shares}) cut_by_queries(*tensor);
  cut_by_queries(video.budget.head_shares, 0);
  for (Tensor* tensor :
       {&video.k, &video.v, &video.k_order, &video.probe, &video.variances, &video.slope_matrix, &video.reach}) {
    cut_by_keys(*tensor);
  }
  if (Mask& mask = video.chosen; mask.bits != nullptr)
    mask.bits += first_ * members_ * mask.shape[2] * mask_words(mask);
  return video;
}

Ordering HeadGroup::of(Ordering ordering) const {
  ordering.heads = count_ * members_;
  ordering.kv_heads = count_;
  for (Tensor* tensor : {&ordering.q, &ordering.q_order, &ordering.own_scores}) cut_by_queries(*tensor);
  for (Tensor* tensor :
       {&ordering.k, &ordering.k_order, &ordering.probe, &ordering.key_mean, &ordering.offsets, &ordering.variances}) {
    cut_by_keys(*tensor);
  }
  return ordering;
}

VideoBackward HeadGroup::of(VideoBackward pass) const {
  pass.video = of(pass.video);
  for (Tensor* tensor : {&pass.d_out, &pass.dq}) cut_by_queries(*tensor);
  for (Tensor* tensor : {&pass.dk, &pass.dv}) cut_by_keys(*tensor);
  return pass;
}

void HeadGroup::cut_by_queries(Tensor& tensor, int axis) const {
  tensor = part_of(tensor, axis, first_ * members_, count_ * members_);
}

void HeadGroup::cut_by_keys(Tensor& tensor) const { tensor = part_of(tensor, 1, first_, count_); }

}  // namespace blocksieve
