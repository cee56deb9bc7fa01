#include "select/selection.hpp"

#include <cmath>

#include "core/error.hpp"
#include "core/visibility.hpp"

namespace blocksieve {
namespace {

const char* budget_name(bool by_top_p) { return by_top_p ? "top_p" : "density"; }

template <typename Real>
void check_share(const std::string& name, Real share) {
  if (std::isnan(share) || share <= 0 || share > 1) bad_value(name, " is ", share, ", expected a value in (0, 1]");
}

Pins checked_pins(const blocksieve_select_args& args) {
  if (args.local > 0 && args.causal == 0) bad_value("local is ", args.local, ", expected 0 unless causal is set");
  return {.sink = args.has_sink != 0 ? checked_reach("sink", args.sink) : static_cast<int>(args.causal != 0),
          .local = checked_reach("local", args.local),
          .dense_queries = checked_reach("dense_queries", args.dense_queries)};
}

}  // namespace

Selection make_selection(const blocksieve_select_args& args) {
  const double* scale = args.has_scale != 0 ? &args.scale : nullptr;
  const Selection selection{make_pairs(args.q, args.k, args.key_lengths, scale, args.causal != 0), args.mask,
                            Budget{args.budget, {}, args.by_top_p, 0}, args.by_top_p == 0 && args.best_only == 0,
                            checked_pins(args)};
  check_budget(selection.budget, selection.heads, selection.q.device);
  check_result_mask(args.mask, selection);
  return selection;
}

Selection make_selection(const blocksieve_rank_args& args) {
  const Mask& mask = args.mask;
  check_mask(mask);
  check_dtype("scores", args.scores, {BLOCKSIEVE_FLOAT32});
  check_device("scores", args.scores.device, "mask", mask.device);
  check_shape("scores", args.scores, {mask.shape[0], mask.shape[1], mask.shape[2], mask.shape[3]}, "the mask's shape");
  check_budget(args.budget, mask.shape[1], mask.device);
  Selection selection{{}, mask, args.budget};
  selection.batch = mask.shape[0];
  selection.heads = selection.kv_heads = mask.shape[1];
  selection.scale = 1;
  selection.visibility.q_tokens = static_cast<int>(mask.shape[2] * mask.block[0]);
  selection.visibility.kv_tokens = static_cast<int>(mask.shape[3] * mask.block[1]);
  selection.scores = args.scores;
  return selection;
}

void check_budget(const Budget& budget, int64_t heads, int32_t device) {
  const char* const name = budget_name(budget.by_top_p != 0);
  if (is_given(budget.head_shares)) {
    check_dtype(name, budget.head_shares, {BLOCKSIEVE_FLOAT32});
    check_device(name, budget.head_shares.device, "q", device);
    check_shape(name, budget.head_shares, {heads}, "heads");
  } else {
    check_share(name, budget.share);
  }
}

void check_shares(const Tensor& head_shares, bool by_top_p) {
  for (int64_t head = 0; head < head_shares.shape[0]; ++head) {
    check_share(text(budget_name(by_top_p), "[", head, "]"), *element_at<float>(head_shares, head));
  }
}

void check_result_mask(const Mask& mask, const Pairs& pairs) {
  check_mask_fits(mask, pairs);
  if (mask.shape[0] != pairs.batch || mask.shape[1] != pairs.heads) {
    bad_value("mask has shape ", shape_text(mask.shape), ", expected the batch and heads of q, ", pairs.batch, " and ",
              pairs.heads);
  }
}

}  // namespace blocksieve
