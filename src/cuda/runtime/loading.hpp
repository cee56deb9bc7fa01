// Whether a GPU can run this build's kernels at all.
#pragma once

#include <cstdint>
#include <string>

namespace blocksieve::gpu {

// Empty if they load. Only the driver can tell whether it will compile PTX, so the first call for a device asks it.
std::string why_kernels_do_not_load(int32_t device);

}  // namespace blocksieve::gpu
