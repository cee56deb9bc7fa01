// The contract of an attention back end.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "core/problem.hpp"

namespace blocksieve {

using Context = blocksieve_context;

struct KernelNeeds {
  const char* symbol;
  int threads;
  int shared_bytes;
};

// It obeys every rule of a problem, or objects. That includes `chunks` and `quantized`, which video attention sets.
struct Backend {
  const char* name;
  // Why it cannot run the problem; empty if it can.
  std::string (*objection)(const Problem&);
  // The two below are called only for a problem that has queries and met no objection.
  size_t (*workspace_bytes)(const Problem&);
  void (*forward)(const Problem&, const Context&);
  // Likewise, for one that has queries or keys.
  size_t (*backward_workspace_bytes)(const Backward&);
  void (*backward)(const Backward&, const Context&);
  // On a GPU: the kernels that it may launch where a CTA is offered this much shared memory.
  std::vector<KernelNeeds> (*kernels)(int shared_bytes) = nullptr;
  bool has_eight_bits = false;
  // Whether its kernel can add the term of this slope to a video's result. Null if it never can.
  bool (*tilts)(const Slope&) = nullptr;
  // A video's backward pass in one, with the workspace of `backward`. If it is null, `backward` takes pooled keys.
  void (*chunked_backward)(const ChunkedBackward&, const Context&) = nullptr;
};

}  // namespace blocksieve
