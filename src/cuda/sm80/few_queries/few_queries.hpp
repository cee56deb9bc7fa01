// The kernels for a few queries over many keys, as in decoding, as the host sees them.
//
// Such a call is bound by reading keys and values. So the queries of all heads in a group are the rows of one matrix,
// and a CTA takes 16 of those rows through one part of the keys. A second kernel joins the parts, in their order. The
// parts follow from the shapes and the GPU alone, so the same call gives the same bits.
#pragma once

#include <vector>

#include "cuda/common/attention.hpp"
#include "cuda/common/attention_kernel.hpp"

namespace blocksieve::sm80 {

inline constexpr int kFewQueryWarps = 4;
// A CTA finds at once what its rows see of so many chunks.
inline constexpr int kListedChunks = 32;
// So many channels of a row are joined together.
inline constexpr int kJoinedChannels = 32;
inline constexpr int kPartsOfAWarp = 4;  // at a time
inline constexpr int kMostJoiningWarps = 32;

// That share a multiprocessor's registers.
constexpr int few_query_ctas(int dim) { return dim > 128 ? 2 : 4; }

// What a part of the keys gives to a row. Its sums of values follow it.
struct alignas(16) PartialRow {
  float top;  // the largest score
  float sum;
  float exact_sum;
};

struct FewQueries {
  Tensor q;
  Tensor k;
  Tensor v;
  Tensor out;
  Tensor lse;
  Visibility rules;
  Modifiers modifiers;
  gpu::Tiling parts;
  int sequences;
  int kv_heads;
  int group;  // query heads to a key head
  int rows;   // of a key head, query by query
  int bands;  // of 16 rows
  int width;  // of a partial row's sums
  // The scores are multiplied by the first, and then get ALiBi's term. The second is the softmax's scale.
  float score_factor;
  float scale;
  std::byte* partials = nullptr;  // [parts, rows]. Null if no sequence has several parts.

  FewQueries(const Problem& problem, Workspace& workspace);

  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int partial_bytes() const {
    return static_cast<int>(sizeof(PartialRow) + width * sizeof(float));
  }
};

bool has_few_queries(const Problem& problem);

// Of a staged problem.
void launch_few_queries(const Problem& problem, Workspace& workspace, const Context& context);

void list_few_queries(std::vector<KernelNeeds>& kernels);

inline constexpr auto kFewQueries = gpu::family<void(FewQueries)>({BLOCKSIEVE_SM80_FEW_QUERIES(BLOCKSIEVE_VARIANT)});
inline constexpr auto kJoinParts = gpu::family<void(FewQueries)>({BLOCKSIEVE_SM80_JOIN_PARTS(BLOCKSIEVE_VARIANT)});

}  // namespace blocksieve::sm80
