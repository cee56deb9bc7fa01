// The NVIDIA driver's own functions. The library does not link the driver, so that it loads where there is none.
#pragma once

namespace blocksieve::gpu {

// `name` is the symbol as the driver exports it, with its suffix (_v2) if it has one. Throws if there is none.
void* driver_function(const char* name);

}  // namespace blocksieve::gpu
