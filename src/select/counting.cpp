#include "select/counting.hpp"

#include "core/error.hpp"

namespace blocksieve {
namespace {

int checked_tokens(const char* name, int64_t tokens, const Mask& mask, int side) {
  const int64_t blocks = mask.shape[2 + side];
  if (tokens < 0 || tokens > kMaxTokens || ceil_div(tokens, mask.block[side]) != blocks) {
    bad_value(name, " is ", tokens, ", expected what makes the mask's ", blocks, " blocks of ", mask.block[side]);
  }
  return static_cast<int>(tokens);
}

}  // namespace

Counting make_counting(const blocksieve_count_args& args) {
  const Mask& mask = args.mask;
  check_mask(mask);
  if (is_given(args.key_lengths)) {
    check_dtype("key_lengths", args.key_lengths, {BLOCKSIEVE_INT32, BLOCKSIEVE_INT64});
    check_device("key_lengths", args.key_lengths.device, "mask", mask.device);
    check_shape("key_lengths", args.key_lengths, {mask.shape[0]}, "the mask's batch");
  }
  check_dtype("pairs", args.pairs, {BLOCKSIEVE_INT64});
  check_device("pairs", args.pairs.device, "mask", mask.device);
  check_shape("pairs", args.pairs, {mask.shape[0], mask.shape[1], 2}, "the mask's batch, its heads, 2");
  check_writable("pairs", args.pairs, 3);
  return {{.q_tokens = checked_tokens("q_tokens", args.q_tokens, mask, 0),
           .kv_tokens = checked_tokens("kv_tokens", args.kv_tokens, mask, 1),
           .causal = args.causal != 0,
           .right = args.causal != 0 ? 0 : kUnbounded,
           .key_lengths = args.key_lengths,
           .mask = mask},
          args.pairs};
}

}  // namespace blocksieve
