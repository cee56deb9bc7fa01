#include <utility>

#include "cuda/common/tokens/format.hpp"
#include "cuda/sm80/few_queries/few_queries.hpp"

namespace blocksieve::sm80 {
namespace {

constexpr int kMostFewQueries = 16;

int64_t rows_of(const Problem& problem) { return problem.heads / problem.kv_heads * problem.visibility.q_tokens; }

gpu::AttentionKernel<FewQueries> few_queries_kernel(int32_t dtype, int dim) {
  return {kFewQueries, dtype, gpu::width_for(dim)};
}

// That run at once.
int64_t round_ctas(const Problem& problem) {
  const gpu::DeviceFacts& device = gpu::facts(problem.q.device);
  const int that_fit = device.shared_bytes / few_queries_kernel(problem.q.dtype, problem.dim).needs.shared_bytes;
  return int64_t{std::clamp(that_fit, 1, few_query_ctas(problem.dim))} * device.multiprocessors;
}

// As long as they can be while the CTAs fill the GPU in whole rounds.
int part_keys(const Problem& problem) {
  // Only the GPU knows the lengths, and one long sequence among short ones must still be shared.
  constexpr int64_t kLongest = 4096;
  // For each band, so that the partial rows take at most a sixteenth of the memory of the keys and values.
  constexpr int64_t kShortest = 256;
  const auto bands = ceil_div<int64_t>(rows_of(problem), gpu::kWarpRows);
  const int64_t keys = problem.visibility.kv_tokens;
  const int64_t ctas_of_a_part = std::max<int64_t>(problem.batch * problem.kv_heads * bands, 1);
  const int64_t round = round_ctas(problem);
  const int64_t rounds = ceil_div(ctas_of_a_part * ceil_div(keys, kLongest), round);
  const int64_t parts = std::max<int64_t>(rounds * round / ctas_of_a_part, 1);
  return static_cast<int>(std::max(ceil_div(keys, parts * kChunk) * kChunk, kShortest * bands));
}

}  // namespace

bool has_few_queries(const Problem& problem) {
  // These keep the numbers of CTAs within an int.
  constexpr int64_t kMostRows = 1 << 12;
  constexpr int64_t kMostHeads = 1 << 22;
  return problem.visibility.q_tokens > 0 && problem.visibility.q_tokens <= kMostFewQueries &&
         rows_of(problem) <= kMostRows && problem.batch * problem.heads <= kMostHeads && !problem.eight_bit &&
         !problem.chunks.any() && !problem.modifiers.drops();
}

FewQueries::FewQueries(const Problem& problem, Workspace& workspace)
    : q(problem.q),
      k(problem.k),
      v(problem.v),
      out(problem.out),
      lse(problem.lse),
      rules(problem.visibility),
      modifiers(problem.modifiers),
      parts(problem, Side::kKeys, part_keys(problem), problem.kv_heads),
      sequences(static_cast<int>(problem.batch)),
      kv_heads(static_cast<int>(problem.kv_heads)),
      group(static_cast<int>(problem.heads / problem.kv_heads)),
      rows(static_cast<int>(rows_of(problem))),
      bands(ceil_div(rows, gpu::kWarpRows)),
      width(gpu::width_for(problem.dim)),
      score_factor(static_cast<float>(gpu::Scale::of(problem).sign)),
      scale(gpu::Scale::of(problem).magnitude) {
  if (is_given(modifiers.slopes)) score_factor *= std::exchange(scale, 1);
  if (rules.kv_tokens > parts.rows()) {
    partials = workspace.take<std::byte>(int64_t{parts.count()} * rows * partial_bytes());
  }
}

void launch_few_queries(const Problem& problem, Workspace& workspace, const Context& context) {
  const FewQueries job(problem, workspace);
  const int heads = job.sequences * job.kv_heads;
  few_queries_kernel(problem.q.dtype, problem.dim)
      .launch((job.partials == nullptr ? heads : job.parts.count()) * job.bands, context, job);
  if (job.partials == nullptr) return;
  const int warps =
      std::min(ceil_div(ceil_div(job.rules.kv_tokens, job.parts.rows()), kPartsOfAWarp), kMostJoiningWarps);
  gpu::launch(kJoinParts(problem.q.dtype),
              gpu::Grid{heads * job.rows * (job.width / kJoinedChannels), warps * gpu::kWarp}.early(), context, job);
}

void list_few_queries(std::vector<KernelNeeds>& kernels) {
  gpu::list_choices(kernels, kMaxDim,
                    [](int32_t dtype, int dim, int /*rows*/) { return few_queries_kernel(dtype, dim); });
}

}  // namespace blocksieve::sm80
