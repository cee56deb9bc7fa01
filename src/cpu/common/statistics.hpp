// What the gradients of keys need to know of each query's whole row.
//
// The backward pass finds these itself, and reads neither out nor lse, which are rounded. The error of d_out . out
// would be the same in every term of a row, so that dq would gather it wherever the keys have a common part; and a
// large lse in float32 would not give the weights back.
#pragma once

#include <cstdint>

#include "cpu/common/route.hpp"

namespace blocksieve::cpu {

// The gradient of a pair's score is weight * (d_out . v - mean + offset). All zero for a query that sees no key.
struct RowStatistics {
  float row_max;     // the largest score
  float max_weight;  // that key's share of the softmax
  float mean;        // of d_out . v, by weight
  float offset;      // d_lse, less what rounding took from the mean
};

// The place of the first query in an array of [batch, heads, tokens].
inline int64_t query_index(const Pairs& pairs, const Tokens& queries) {
  return (queries.slab * pairs.heads + queries.head) * pairs.q.shape[2] + queries.first;
}

}  // namespace blocksieve::cpu
