// The contract of an attention back end.
#pragma once

#include <cstddef>
#include <string>

#include "core/problem.hpp"

namespace blocksieve {

using Context = blocksieve_context;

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
};

}  // namespace blocksieve
