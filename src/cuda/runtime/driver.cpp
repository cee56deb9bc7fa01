#include "cuda/runtime/driver.hpp"

#include "core/error.hpp"

#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#endif

namespace blocksieve::gpu {

void* driver_function(const char* name) {
#ifdef _WIN32
  static const HMODULE driver = LoadLibraryExA("nvcuda.dll", nullptr, LOAD_LIBRARY_SEARCH_SYSTEM32);
  const auto find = GetProcAddress;
#else
  static void* const driver = dlopen("libcuda.so.1", RTLD_NOW);
  const auto find = dlsym;
#endif
  if (driver == nullptr) throw Error(BLOCKSIEVE_UNSUPPORTED, "no usable GPU: no NVIDIA driver is installed");
  auto* const function = find(driver, name);
  if (function == nullptr) throw Error(BLOCKSIEVE_UNSUPPORTED, text("the NVIDIA driver is too old: it lacks ", name));
  return reinterpret_cast<void*>(function);
}

}  // namespace blocksieve::gpu
