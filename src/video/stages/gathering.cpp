#include "video/stages/gathering.hpp"

#include "core/error.hpp"
#include "core/problem.hpp"

namespace blocksieve {
namespace {

Regrouping make_regrouping(const Tensor& tokens, const Tensor& order, const Tensor& slots) {
  const auto [batch, heads, count, dim] = tokens.shape;
  check_dtype("tokens", tokens, {BLOCKSIEVE_BFLOAT16, BLOCKSIEVE_FLOAT16, BLOCKSIEVE_FLOAT32});
  check_shape("tokens", tokens, {batch, heads, count, dim}, "batch, heads, tokens, dim");
  if (dim < 1 || dim > kMaxDim) bad_value("tokens has head size ", dim, ", expected 1 to ", kMaxDim);
  check_dtype("order", order, {BLOCKSIEVE_INT32});
  check_device("order", order.device, "tokens", tokens.device);
  if (order.shape[2] > kMaxTokens) bad_value("order has ", order.shape[2], " slots, expected at most ", kMaxTokens);
  return {.tokens = tokens,
          .order = broadcast_planes("order", order, batch, heads, order.shape[2], "batch or 1, heads or 1, slots"),
          .slots = slots,
          .key_lengths = {}};
}

void check_rows(const char* name, const Tensor& tensor, const Tensor& tokens, int64_t rows, const char* axes) {
  check_dtype(name, tensor, {tokens.dtype});
  check_device(name, tensor.device, "tokens", tokens.device);
  check_shape(name, tensor, {tokens.shape[0], tokens.shape[1], rows, tokens.shape[3]}, axes);
}

void check_result(const char* name, const Tensor& tensor, const Tensor& tokens, int64_t rows, const char* axes) {
  if (!is_given(tensor)) return;
  check_rows(name, tensor, tokens, rows, axes);
  check_writable(name, tensor, 4);
}

constexpr const char* kSlotAxes = "batch, heads, slots, dim";

}  // namespace

Regrouping make_scattering(const Tensor& slots, const Tensor& order, const Tensor& tokens) {
  const Regrouping regrouping = make_regrouping(tokens, order, slots);
  check_rows("slots", slots, tokens, order.shape[2], kSlotAxes);
  check_writable("tokens", tokens, 4);
  return regrouping;
}

Gathering make_gathering(const blocksieve_gather_args& args) {
  const Tensor& tokens = args.tokens;
  const Regrouping regrouping = make_regrouping(tokens, args.order, args.slots);
  if (args.block < 1 || args.block > kMaxTokens) bad_value("block is ", args.block, ", expected 1 to ", kMaxTokens);
  const auto blocks = static_cast<int>(ceil_div(args.order.shape[2], args.block));
  check_result("slots", args.slots, tokens, args.order.shape[2], kSlotAxes);
  for (const auto& [name, summary] :
       {std::pair{"mean", args.mean}, {"maximum", args.maximum}, {"minimum", args.minimum}}) {
    check_result(name, summary, tokens, blocks, "batch, heads, blocks, dim");
  }
  if (is_given(args.cosines)) {
    check_dtype("cosines", args.cosines, {BLOCKSIEVE_FLOAT32});
    check_device("cosines", args.cosines.device, "tokens", tokens.device);
    check_shape("cosines", args.cosines, {tokens.shape[0], tokens.shape[1], blocks}, "batch, heads, blocks");
    check_writable("cosines", args.cosines, 3);
  }
  return {regrouping, static_cast<int>(args.block), blocks, args.mean, args.maximum, args.minimum, args.cosines};
}

}  // namespace blocksieve
