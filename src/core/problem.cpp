#include "core/problem.hpp"

#include <array>
#include <cmath>

#include "core/error.hpp"

namespace blocksieve {
namespace {

// Leaves room in float for the kernels' change of base.
constexpr double kMaxScale = 1e38;

void check_like_q(const char* name, const Tensor& tensor, const Tensor& q) {
  if (tensor.dtype != q.dtype) {
    bad_type(name, " is ", dtype_name(tensor.dtype), ", expected ", dtype_name(q.dtype), " like q");
  }
  check_device(name, tensor.device, "q", q.device);
}

int checked_tokens(const char* name, const Tensor& tensor) {
  if (tensor.shape[2] > kMaxTokens) bad_value(name, " has ", tensor.shape[2], " tokens, expected at most ", kMaxTokens);
  return static_cast<int>(tensor.shape[2]);
}

}  // namespace

Pairs make_pairs(const Tensor& q, const Tensor& k, const Tensor& key_lengths, const double* scale, bool causal) {
  const auto [batch, heads, q_tokens, dim] = q.shape;
  const int64_t kv_heads = k.shape[1];
  check_dtype("q", q, {BLOCKSIEVE_BFLOAT16, BLOCKSIEVE_FLOAT16, BLOCKSIEVE_FLOAT32});
  check_like_q("k", k, q);
  check_shape("q", q, {batch, heads, q_tokens, dim}, "batch, heads, tokens, dim");
  if (dim < 1 || dim > kMaxDim) bad_value("q has head size ", dim, ", expected 1 to ", kMaxDim);
  check_shape("k", k, {batch, kv_heads, k.shape[2], dim}, "batch, kv_heads, tokens, dim, with the batch and dim of q");
  if (heads > 0 && (kv_heads == 0 || heads % kv_heads != 0)) {
    bad_value("k has ", kv_heads, " heads, expected a divisor of the ", heads, " heads of q");
  }
  if (is_given(key_lengths)) {
    check_dtype("key_lengths", key_lengths, {BLOCKSIEVE_INT32, BLOCKSIEVE_INT64});
    check_device("key_lengths", key_lengths.device, "q", q.device);
    check_shape("key_lengths", key_lengths, {batch}, "batch");
  }
  if (scale != nullptr && !(std::abs(*scale) <= kMaxScale)) {
    bad_value("scale is ", *scale, ", expected a finite number of magnitude at most ", kMaxScale);
  }
  return {.q = q,
          .k = k,
          .batch = batch,
          .heads = heads,
          .kv_heads = kv_heads,
          .dim = static_cast<int>(dim),
          .scale = static_cast<float>(scale != nullptr ? *scale : 1 / std::sqrt(static_cast<double>(dim))),
          .visibility = {.q_tokens = checked_tokens("q", q),
                         .kv_tokens = checked_tokens("k", k),
                         .causal = causal,
                         .key_lengths = key_lengths}};
}

Problem make_problem(const blocksieve_attention_args& args) {
  const double* scale = args.has_scale != 0 ? &args.scale : nullptr;
  Problem problem{make_pairs(args.q, args.k, args.key_lengths, scale, args.causal != 0), args.v, args.out, args.lse};
  const auto [batch, heads, q_tokens, dim] = args.q.shape;
  check_like_q("v", args.v, args.q);
  check_shape("v", args.v, {batch, args.k.shape[1], args.k.shape[2], dim}, "the shape of k");
  check_like_q("out", args.out, args.q);
  check_shape("out", args.out, {batch, heads, q_tokens, dim}, "the shape of q");
  check_writable("out", args.out, 4);
  if (is_given(args.lse)) {
    check_dtype("lse", args.lse, {BLOCKSIEVE_FLOAT32});
    check_device("lse", args.lse.device, "q", args.q.device);
    check_shape("lse", args.lse, {batch, heads, q_tokens}, "batch, heads, tokens");
    check_writable("lse", args.lse, 3);
  }
  if (args.mask.bits != nullptr || args.mask.block[0] != 0 || args.mask.block[1] != 0) {
    check_mask_fits(args.mask, problem);
    problem.visibility.mask = args.mask;
  }
  return problem;
}

void check_mask_fits(const Mask& mask, const Pairs& pairs) {
  check_mask(mask);
  check_device("mask", mask.device, "q", pairs.q.device);
  const Visibility& rules = pairs.visibility;
  const std::array<int64_t, 4> wanted{mask.shape[0] == 1 ? 1 : pairs.batch, mask.shape[1] == 1 ? 1 : pairs.heads,
                                      ceil_div<int64_t>(rules.q_tokens, mask.block[0]),
                                      ceil_div<int64_t>(rules.kv_tokens, mask.block[1])};
  if (!std::ranges::equal(mask.shape, wanted)) {
    bad_value("mask has shape ", shape_text(mask.shape), ", expected ", shape_text(wanted),
              " (batch or 1, heads or 1, q_blocks, kv_blocks) for ", rules.q_tokens, " queries and ", rules.kv_tokens,
              " keys in blocks of ", mask.block[0], " x ", mask.block[1]);
  }
}

void check_length_values(const Tensor& key_lengths, const Pairs& pairs) {
  for (int64_t batch = 0; batch < pairs.batch; ++batch) {
    const int64_t length = integer_at(key_lengths, batch);
    if (length < 0 || length > pairs.visibility.kv_tokens) {
      bad_value("key_lengths[", batch, "] is ", length, ", expected 0 to ", pairs.visibility.kv_tokens);
    }
  }
}

}  // namespace blocksieve
