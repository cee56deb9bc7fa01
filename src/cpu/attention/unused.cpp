#include "cpu/attention/unused.hpp"

#include <cstddef>
#include <cstring>

namespace blocksieve::cpu {

std::vector<Tokens> unused_tokens(const Pairs& pairs, Side side) {
  const Visibility& rules = pairs.visibility;
  const bool of_keys = side == Side::kKeys;
  std::vector<Tokens> unused;
  const auto add = [&](int64_t slab, int begin, int end) {
    for (int64_t head = 0; begin < end && head < (of_keys ? pairs.kv_heads : pairs.heads); ++head) {
      unused.push_back({slab, head, begin, end - begin});
    }
  };
  if (rules.is_packed()) {
    const Packing& packing = of_keys ? rules.kv_packing : rules.q_packing;
    add(0, 0, packing.start(0));
    add(0, packing.start(pairs.batch), packing.tokens);
  }
  for (int64_t batch = 0; of_keys && batch < pairs.batch; ++batch) {
    const Sequence sequence(rules, batch);
    add(sequence.slab, sequence.keys.start + sequence.length, sequence.keys.start + sequence.keys.count);
  }
  return unused;
}

void write_zeros(const Tensor& tensor, const Tokens& tokens) {
  const int64_t bytes = element_bytes(tensor.dtype);
  const int64_t adjacent = tensor.strides[3] == 1 ? tensor.shape[3] : 1;
  for (int token = tokens.first; token < tokens.first + tokens.count; ++token) {
    for (int64_t column = 0; column < tensor.shape[3]; column += adjacent) {
      const int64_t offset = offset_of(tensor, tokens.slab, tokens.head, token, column);
      std::memset(static_cast<std::byte*>(tensor.data) + offset * bytes, 0, adjacent * bytes);
    }
  }
}

}  // namespace blocksieve::cpu
