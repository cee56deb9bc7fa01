// The portable forward kernel, as the host sees it.
#pragma once

#include "core/backend.hpp"

namespace blocksieve::sm80 {

// The least that any GPU from compute capability 8.0 on gives a CTA. Every problem has a kernel that fits.
inline constexpr int kLeastSharedBytes = 99 * 1024;

// Queues a kernel that suits a GPU with this much shared memory for a CTA. The problem's tensors have vector rows.
void launch_forward(const Problem& problem, int shared_bytes, const Context& context);

}  // namespace blocksieve::sm80
