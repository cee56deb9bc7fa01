#include "select/selection.hpp"

#include <cmath>

#include "core/error.hpp"

namespace blocksieve {

Selection make_selection(const blocksieve_select_args& args) {
  const double* scale = args.has_scale != 0 ? &args.scale : nullptr;
  const Selection selection{make_pairs(args.q, args.k, args.key_lengths, scale, args.causal != 0), args.mask,
                            args.budget, args.by_top_p != 0, args.by_top_p == 0 && args.best_only == 0};
  if (std::isnan(args.budget) || args.budget <= 0 || args.budget > 1) {
    bad_value(selection.by_top_p ? "top_p" : "density", " is ", args.budget, ", expected a value in (0, 1]");
  }
  check_mask_fits(args.mask, selection);
  if (args.mask.shape[0] != selection.batch || args.mask.shape[1] != selection.heads) {
    bad_value("mask has shape ", shape_text(args.mask.shape), ", expected the batch and heads of q, ", selection.batch,
              " and ", selection.heads);
  }
  return selection;
}

}  // namespace blocksieve
