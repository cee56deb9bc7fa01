#include "core/visibility.hpp"

#include <cmath>
#include <limits>

#include "core/error.hpp"

namespace blocksieve {
namespace {

constexpr int kMaxPackedTokens = 1 << 30;

int checked_tokens(const char* name, const Tensor& tensor, int most) {
  if (tensor.shape[2] > most) bad_value(name, " has ", tensor.shape[2], " tokens, expected at most ", most);
  return static_cast<int>(tensor.shape[2]);
}

int checked_longest(const char* name, int64_t tokens) {
  if (tokens < 0 || tokens > kMaxTokens) bad_value(name, " is ", tokens, ", expected 0 to ", kMaxTokens);
  return static_cast<int>(tokens);
}

// NaN is not.
bool is_within(double value, double least, double past) { return value >= least && value < past; }

void check_list(const char* name, const Tensor& list, const Tensor& q, int64_t size, const char* axis) {
  check_dtype(name, list, {BLOCKSIEVE_INT32, BLOCKSIEVE_INT64});
  check_device(name, list.device, "q", q.device);
  check_shape(name, list, {size}, axis);
}

void check_starts(const char* name, const Packing& packing, const char* longest_name, int longest) {
  if (!is_given(packing.starts)) return;
  for (int64_t index = 0, before = 0; index < packing.starts.shape[0]; ++index) {
    const int64_t start = integer_at(packing.starts, index);
    if (start < before || start > packing.tokens) {
      bad_value(name, "[", index, "] is ", start, ", expected ", before, " to ", packing.tokens);
    }
    if (index > 0 && start - before > longest) {
      bad_value(name, " gives sequence ", index - 1, " a length of ", start - before, ", expected at most ",
                longest_name, ", ", longest);
    }
    before = start;
  }
}

void check_reaches(const char* name, const Tensor& list) {
  for (int64_t head = 0; is_given(list) && head < list.shape[0]; ++head) {
    if (const int64_t reach = integer_at(list, head); reach < 0) {
      bad_value(name, "[", head, "] is ", reach, ", expected 0 or more");
    }
  }
}

}  // namespace

int checked_reach(const char* name, int64_t reach) {
  if (reach < 0) bad_value(name, " is ", reach, ", expected 0 or more");
  return static_cast<int>(std::min<int64_t>(reach, kUnbounded));
}

void set_sequences(Pairs& pairs, const blocksieve_packing& packing, const Tensor& key_lengths) {
  Visibility& rules = pairs.visibility;
  if (is_given(packing.cu_seqlens_q) || is_given(packing.cu_seqlens_k)) {
    if (pairs.batch != 1) bad_value("q has a batch of ", pairs.batch, ", expected 1 for packed sequences");
    const int64_t entries = std::max<int64_t>(packing.cu_seqlens_q.shape[0], 1);
    check_list("cu_seqlens_q", packing.cu_seqlens_q, pairs.q, entries, "sequences + 1");
    check_list("cu_seqlens_k", packing.cu_seqlens_k, pairs.q, entries, "sequences + 1, like cu_seqlens_q");
    pairs.batch = entries - 1;
    rules.q_tokens = checked_longest("max_seqlen_q", packing.max_seqlen_q);
    rules.kv_tokens = checked_longest("max_seqlen_k", packing.max_seqlen_k);
    rules.q_packing = {packing.cu_seqlens_q, checked_tokens("q", pairs.q, kMaxPackedTokens)};
    rules.kv_packing = {packing.cu_seqlens_k, checked_tokens("k", pairs.k, kMaxPackedTokens)};
  } else {
    rules.q_tokens = checked_tokens("q", pairs.q, kMaxTokens);
    rules.kv_tokens = checked_tokens("k", pairs.k, kMaxTokens);
  }
  if (is_given(key_lengths)) check_list("key_lengths", key_lengths, pairs.q, pairs.batch, "batch");
  rules.key_lengths = key_lengths;
}

void set_window(Pairs& pairs, const blocksieve_window& window, bool causal) {
  Visibility& rules = pairs.visibility;
  rules.causal = causal;
  if (window.has_left != 0) rules.left = checked_reach("the left side of window", window.left);
  if (window.has_right != 0) rules.right = checked_reach("the right side of window", window.right);
  if (causal) rules.right = 0;
}

void set_streaming(Pairs& pairs, const blocksieve_streaming& streaming) {
  if (streaming.enabled == 0) return;
  checked_reach("sink", streaming.sink);
  checked_reach("local", streaming.local);
  if (is_given(streaming.head_sinks)) check_list("sink", streaming.head_sinks, pairs.q, pairs.heads, "heads");
  if (is_given(streaming.head_locals)) check_list("local", streaming.head_locals, pairs.q, pairs.heads, "heads");
  if (streaming.block[0] != 0 || streaming.block[1] != 0) check_block("the block of streaming", streaming.block);
  pairs.visibility.streaming = streaming;
}

void set_chunk_lengths(Pairs& pairs, const Tensor& lengths) {
  if (!is_given(lengths)) return;
  if (pairs.visibility.is_packed()) bad_value("chunk_lengths is given, expected none for packed sequences");
  check_dtype("chunk_lengths", lengths, {BLOCKSIEVE_INT32});
  check_device("chunk_lengths", lengths.device, "q", pairs.q.device);
  pairs.chunks.lengths =
      broadcast_planes("chunk_lengths", lengths, pairs.batch, pairs.kv_heads,
                       ceil_div(pairs.visibility.kv_tokens, kChunk), "batch or 1, kv_heads or 1, chunks");
}

Modifiers make_modifiers(const Pairs& pairs, const blocksieve_dropout& dropout, const Tensor& alibi_slopes) {
  Modifiers modifiers;
  if (!is_within(dropout.probability, 0, 1)) {
    bad_value("dropout is ", dropout.probability, ", expected at least 0 and less than 1");
  }
  if (!is_within(dropout.factor, 0, std::numeric_limits<float>::max())) {
    bad_value("the factor of dropout is ", dropout.factor, ", expected a positive finite number");
  }
  if (dropout.probability > 0) {
    check_dtype("the seed of dropout", dropout.seed, {BLOCKSIEVE_INT64});
    check_list("the seed of dropout", dropout.seed, pairs.q, 1, "one number");
    modifiers.seed = static_cast<const uint64_t*>(dropout.seed.data);
    modifiers.least_kept = static_cast<uint32_t>(std::ldexp(dropout.probability, 32));
    modifiers.kept_factor = static_cast<float>(dropout.factor == 0 ? 1 / (1 - dropout.probability) : dropout.factor);
  }
  if (is_given(alibi_slopes)) {
    check_dtype("alibi_slopes", alibi_slopes, {BLOCKSIEVE_FLOAT32});
    check_device("alibi_slopes", alibi_slopes.device, "q", pairs.q.device);
    const bool is_shared = alibi_slopes.shape[0] == 1;
    check_shape("alibi_slopes", alibi_slopes, {is_shared ? 1 : pairs.batch, pairs.heads}, "batch or 1, heads");
    modifiers.slopes = alibi_slopes;
    if (is_shared) modifiers.slopes.strides[0] = 0;
  }
  return modifiers;
}

void check_rule_values(const Visibility& rules) {
  check_starts("cu_seqlens_q", rules.q_packing, "max_seqlen_q", rules.q_tokens);
  check_starts("cu_seqlens_k", rules.kv_packing, "max_seqlen_k", rules.kv_tokens);
  for (int64_t batch = 0; is_given(rules.key_lengths) && batch < rules.key_lengths.shape[0]; ++batch) {
    const int64_t length = integer_at(rules.key_lengths, batch);
    const int keys = Sequence(rules, batch).keys.count;
    if (length < 0 || length > keys) bad_value("key_lengths[", batch, "] is ", length, ", expected 0 to ", keys);
  }
  check_reaches("sink", rules.streaming.head_sinks);
  check_reaches("local", rules.streaming.head_locals);
}

}  // namespace blocksieve
