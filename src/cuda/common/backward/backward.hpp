// What the GPU's back ends share of the backward pass.
//
// With P the forward pass's weights and dP = d_out v^T, the gradient of the scores is dS = P (dP - delta), element by
// element. Then dv = P^T d_out, dk = scale dS^T q and dq = scale dS k. P is computed again, from lse.
#pragma once

#include <functional>

#include "core/backend.hpp"
#include "core/workspace.hpp"
#include "cuda/common/tokens/route.hpp"

namespace blocksieve::gpu {

// Of a chunk of queries. A query that does not exist, or sees no key, has an infinite lse and so no weights.
struct alignas(16) Statistics {
  float lse[kChunk];    // in base 2
  float delta[kChunk];  // d_out . out - d_lse
};

struct StatisticsTable {
  Tiling chunks;
  bool pads_in_front;  // of a short chunk
  Statistics* entries;

  // Of the sequence's first chunk.
  template <Side kSide>
  [[nodiscard]] BLOCKSIEVE_HOST_DEVICE int first_entry(const Route<kSide>& route) const {
    return chunks.first_tile(route.tile().batch, route.query_head(), route.sequence().queries.start);
  }
};

// The float sums of 16 rows lie as a warp holds them: a run of elements from each lane, and then the next run. They are
// fastest where a run is what one atomic instruction adds. The host chooses, because the kernels that write and read
// them may have been compiled for different targets.
enum class SumRun : uint8_t { kOne = 1, kFour = 4 };
// The sums of dk and dv take no atomics.
inline constexpr SumRun kRunOfKeys = SumRun::kFour;

// Where a kernel puts a gradient: in its tensor, or, if several tiles share in it, in float sums that are rounded
// later.
struct Gradient {
  static constexpr int kWidthUnit = 32;

  Tensor tensor;
  float factor;
  Tiling chunks;  // each part of each head counts as a head
  int parts;
  int width;           // of a row of sums
  bool pads_in_front;  // of a short chunk of sums
  SumRun run;
  float* sums;  // or null

  [[nodiscard]] size_t sum_count() const { return size_t{kChunk} * chunks.count() * width; }
};

// What a back end's kernels ask of the setup.
struct BackwardLayout {
  int key_rows;        // of a tile
  bool sums_dq;        // they add to sums of dq, which start as zeros
  bool pads_in_front;  // a short chunk of columns ends with its tokens
  SumRun dq_run;
};

// A backward pass with its workspace laid out. Its tensors have vector rows.
struct BackwardSetup {
  Backward pass;
  StatisticsTable statistics;
  Sweep keys;
  Gradient dq;
  Gradient dk;
  Gradient dv;
  Gradient d_biases;  // of pooled keys: a column
  float scale_in_base_two;

  BackwardSetup(const Backward& given, const BackwardLayout& layout, Workspace& workspace);
};

// If not, all gradients are zeros.
inline bool has_pairs(const Backward& pass) { return pass.batch > 0 && pass.has_queries() && pass.has_keys(); }

// Whether tiles of keys may add their partial dq to sums, in any order.
bool may_sum_dq(const Backward& pass);

// The workspace of a back end that needs none beyond the setup's.
size_t setup_bytes(const Backward& pass, const BackwardLayout& layout);

// Calls `launch_kernels(setup, what is left of the workspace)` on the device, between what comes before and after.
void run_backward(const Backward& pass, const BackwardLayout& layout, const Context& context,
                  const std::function<void(const BackwardSetup&, Workspace&)>& launch_kernels);

}  // namespace blocksieve::gpu
