// The threads that CPU work runs on. They start on first use and sleep when idle.
#pragma once

#include <cstdint>
#include <functional>

#include "core/backend.hpp"

namespace blocksieve::cpu {

// How many threads to spend on about `operations` vectorised multiply-adds: what the context allows, or fewer if waking
// them would take longer than their share of the work.
int threads_for(const Context& context, double operations);

// Calls `task` with each index below `count`, handed out in rising order to at most `threads` threads, the caller among
// them. If a task throws, later ones may be skipped, and the first exception is thrown here.
// Any number of threads may call this at once, and so may the child of a fork.
void parallel_for(int64_t count, int threads, const std::function<void(int64_t)>& task);

}  // namespace blocksieve::cpu
