// The C ABI: making and reading masks.
#include "api/boundary.hpp"
#include "api/devices.hpp"

using namespace blocksieve;

namespace {

bool has_blocks(const Mask& mask) { return mask_rows(mask) > 0 && mask.shape[3] > 0; }

bool has_work(const Mask& mask, const Context& context) { return api::runs(context) && has_blocks(mask); }

size_t select_workspace_bytes(const Selection& selection) {
  return has_blocks(selection.result) ? api::mask_operations(selection.result.device).select_workspace_bytes(selection)
                                      : 0;
}

template <typename Args>
blocksieve_status query(const Args* args, size_t* workspace_bytes) {
  return api::guarded([&] {
    const size_t bytes = select_workspace_bytes(make_selection(api::read_versioned("args", args)));
    if (workspace_bytes != nullptr) *workspace_bytes = bytes;
  });
}

template <typename Args>
blocksieve_status choose(const Args* args, const blocksieve_context* context) {
  return api::guarded([&] {
    const Selection selection = make_selection(api::read_versioned("args", args));
    const Context where = api::read_context(context);
    if (api::runs(where)) api::check_workspace(where, select_workspace_bytes(selection));
    api::check_rules(selection, where);
    api::check_budget_values(selection.budget, where);
    if (has_work(selection.result, where)) api::mask_operations(selection.result.device).select(selection, where);
  });
}

}  // namespace

blocksieve_status blocksieve_select_query(const blocksieve_select_args* args, size_t* workspace_bytes) {
  return query(args, workspace_bytes);
}

blocksieve_status blocksieve_select(const blocksieve_select_args* args, const blocksieve_context* context) {
  return choose(args, context);
}

blocksieve_status blocksieve_rank_query(const blocksieve_rank_args* args, size_t* workspace_bytes) {
  return query(args, workspace_bytes);
}

blocksieve_status blocksieve_rank(const blocksieve_rank_args* args, const blocksieve_context* context) {
  return choose(args, context);
}

blocksieve_status blocksieve_mask_from_dense(const blocksieve_tensor* blocks, const blocksieve_mask* mask,
                                             const blocksieve_context* context) {
  return api::guarded([&] {
    check_dense_blocks(api::required("blocks", blocks), api::required("mask", mask));
    const Context where = api::read_context(context);
    if (has_work(*mask, where)) api::mask_operations(mask->device).from_dense(*blocks, *mask, where);
  });
}

blocksieve_status blocksieve_mask_to_dense(const blocksieve_mask* mask, const blocksieve_tensor* blocks,
                                           const blocksieve_context* context) {
  return api::guarded([&] {
    check_dense_blocks(api::required("blocks", blocks), api::required("mask", mask));
    check_writable("blocks", *blocks, 4);
    const Context where = api::read_context(context);
    if (has_work(*mask, where)) api::mask_operations(mask->device).to_dense(*mask, *blocks, where);
  });
}

blocksieve_status blocksieve_mask_from_indices(const blocksieve_tensor* indices, const blocksieve_tensor* counts,
                                               const blocksieve_mask* mask, const blocksieve_context* context) {
  return api::guarded([&] {
    check_index_lists(api::required("indices", indices), api::required("counts", counts), api::required("mask", mask));
    const Context where = api::read_context(context);
    if (api::checks_values(mask->device, where)) {
      check_index_values(api::HostTensor(*indices, 4, where).get(), api::HostTensor(*counts, 3, where).get(), *mask);
    }
    if (has_work(*mask, where)) api::mask_operations(mask->device).from_indices(*indices, *counts, *mask, where);
  });
}

blocksieve_status blocksieve_mask_count(const blocksieve_count_args* args, const blocksieve_context* context) {
  return api::guarded([&] {
    const Counting counting = make_counting(api::read_versioned("args", args));
    const Context where = api::read_context(context);
    if (api::runs(where) && counting.planes() > 0)
      api::mask_operations(counting.pairs.device).count_pairs(counting, where);
  });
}
