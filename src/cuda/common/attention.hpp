// What the GPU's attention back ends share on the host.
#pragma once

#include <cmath>
#include <limits>
#include <numbers>
#include <string>

#include "core/error.hpp"
#include "cuda/common/eight_bit/quantize.hpp"
#include "cuda/common/tokens/staging.hpp"
#include "cuda/common/tokens/unowned.hpp"
#include "cuda/runtime/runtime.hpp"

namespace blocksieve::gpu {

inline constexpr int64_t kMaxChunks = 1 << 28;

// The most tokens of a side that share their blocks, up to what one CTA takes. A video's tiles are its blocks.
inline int tile_rows(const Pairs& pairs, Side side) {
  const Visibility& rules = pairs.visibility;
  const bool is_short =
      (side == Side::kQueries ? rules.q_tokens : rules.kv_tokens) <= 64 && !is_given(pairs.chunks.q_order);
  return rules.block_tokens(side) % 128 == 0 && !is_short ? 128 : 64;
}

// What any kernel for the tensor cores objects to, given the compute capabilities that it serves.
inline std::string objection(const Problem& problem, bool (*serves)(int capability), const char* served) {
  if (problem.q.device == BLOCKSIEVE_CPU) return "the tensors are on the CPU";
  if (const int capability = facts(problem.q.device).capability; !serves(capability)) {
    return text("the GPU has compute capability ", capability / 10, ".", capability % 10, ", not ", served);
  }
  if (problem.q.dtype == BLOCKSIEVE_FLOAT32) return "q is float32, not bfloat16 or float16";
  const int64_t whole_chunks = std::max(problem.q.shape[2], problem.k.shape[2]) / kChunk;
  const double chunks = (static_cast<double>(problem.q.shape[0]) * whole_chunks + problem.batch) * problem.heads;
  if (chunks > kMaxChunks) return text("the heads have ", chunks, " chunks of 64 tokens, over ", kMaxChunks);
  return why_kernels_do_not_load(problem.q.device);
}

// The softmax wants a positive scale, in base 2. The caller's sign, which may be 0, goes into q or the scores.
struct Scale {
  float magnitude;
  int sign;
  float inverse = 1;  // of the magnitude, and finite

  static Scale of(const Problem& problem) {
    const float magnitude = problem.scale == 0 ? 1 : std::abs(problem.scale) * std::numbers::log2e_v<float>;
    return {magnitude, static_cast<int>(problem.scale > 0) - static_cast<int>(problem.scale < 0),
            1 / std::max(magnitude, std::numeric_limits<float>::min())};
  }
};

// The same problem as a kernel reads it: with room for what it takes in 8 bits, and vector rows in the other tensors.
inline Problem staged_in(Workspace& workspace, Problem problem) {
  if (problem.eight_bit && !problem.quantized.exists()) {
    problem.quantized = {problem.dim, problem.batch * problem.kv_heads, key_chunks(problem).count(), workspace};
  }
  problem.q = with_vector_rows(problem.q, workspace);
  if (!problem.eight_bit) {
    problem.k = with_vector_rows(problem.k, workspace);
    problem.v = with_vector_rows(problem.v, workspace);
  }
  problem.out = with_vector_rows(problem.out, workspace);
  return problem;
}

// Calls `attend(staged problem, what is left of the workspace)` on the problem's device, between the copies.
template <typename Attend>
void attend_staged(const Problem& problem, const Context& context, const Attend& attend) {
  const DeviceScope scope(problem.q.device);
  if (problem.batch > 0) {
    Workspace workspace(context.workspace);
    const Problem staged = staged_in(workspace, problem);
    copy_if_staged(staged.q, problem.q, context);
    copy_if_staged(staged.k, problem.k, context);
    copy_if_staged(staged.v, problem.v, context);
    if (problem.eight_bit && !problem.quantized.exists()) quantize(staged, context);
    attend(staged, workspace);
    copy_if_staged(problem.out, staged.out, context);
  }
  clear_unowned(problem.out, problem.lse, problem.visibility.q_packing, problem.visibility.q_tokens, problem.batch,
                context);
}

}  // namespace blocksieve::gpu
