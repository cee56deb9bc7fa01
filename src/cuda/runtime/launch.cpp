// Loads each kernel from its module's fatbin when it is first wanted, and launches it.
#include <map>
#include <mutex>

#include "cuda/runtime/functions.hpp"
#include "cuda/runtime/launch.hpp"
#include "cuda/runtime/runtime.hpp"

// cmake/embed_fatbin.cmake defines these.
#define BLOCKSIEVE_DECLARE_FATBIN(module, ...) extern "C" const unsigned char sieve_fatbin_##module[];
BLOCKSIEVE_MODULES(BLOCKSIEVE_DECLARE_FATBIN, BLOCKSIEVE_KERNEL_ID)

namespace blocksieve::gpu {
namespace {

const void* fatbin_of(KernelId kernel) {
  using enum KernelId;
#define BLOCKSIEVE_FIND_IN_MODULE(module, ...) \
  if (std::ranges::count(std::initializer_list<KernelId>{__VA_ARGS__}, kernel) > 0) return sieve_fatbin_##module;
  BLOCKSIEVE_MODULES(BLOCKSIEVE_FIND_IN_MODULE, BLOCKSIEVE_KERNEL_ID)
  return nullptr;
}

// A kernel's first launch may come while a graph is captured, when the driver refuses calls that could allocate.
class RelaxedCapture {
 public:
  RelaxedCapture() { check(exchange_(&mode_), "loading the kernels"); }
  ~RelaxedCapture() { exchange_(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  decltype(Driver::exchange_capture_mode) exchange_ = driver().exchange_capture_mode;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// A kernel, as one device has loaded it.
struct Loaded {
  CUkernel kernel;
  int shared_limit;
  bool may_start_early;
};

// Only code that was compiled for 9.0 or later can wait for the kernel ahead of it, and older drivers cannot capture
// such a launch in a CUDA graph.
bool may_start_early(CUkernel kernel, CUdevice device) {
  int compiled_for = 0;
  check(driver().kernel_attribute(&compiled_for, CU_FUNC_ATTRIBUTE_PTX_VERSION, kernel, device), "loading the kernels");
  return compiled_for >= 90 && driver().version >= 12030;
}

// The driver's libraries and kernels belong to no context, so each is found once for the process.
class Kernels {
 public:
  // For the current device, on which it may then have so much dynamic shared memory.
  Loaded ready(KernelId id, int shared_bytes) {
    CUdevice device{};
    check(driver().current_device(&device), "launching a kernel");
    const std::scoped_lock lock(mutex_);
    Entry& entry = entries_[static_cast<size_t>(id)];
    const auto known = entry.devices.find(device);
    if (known != entry.devices.end() && known->second.shared_limit >= shared_bytes) return known->second;

    const RelaxedCapture relaxed;
    if (entry.kernel == nullptr) entry.kernel = find(id);
    // Here the driver tells whether it has code for this device.
    CUfunction unused = nullptr;
    check(driver().load_kernel(&unused, entry.kernel), "loading the kernels");
    if (shared_bytes > 0) {
      check(driver().set_kernel_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_bytes, entry.kernel,
                                          device),
            "reserving shared memory");
    }
    return entry.devices[device] = {entry.kernel, shared_bytes, may_start_early(entry.kernel, device)};
  }

 private:
  struct Entry {
    CUkernel kernel = nullptr;
    std::map<CUdevice, Loaded> devices;
  };

  CUkernel find(KernelId id) {
    const void* const fatbin = fatbin_of(id);
    if (!libraries_.contains(fatbin)) {
      // Otherwise the driver would keep a copy.
      CUlibraryOption option = CU_LIBRARY_BINARY_IS_PRESERVED;
      void* is_preserved = reinterpret_cast<void*>(1);
      CUlibrary library = nullptr;
      check(driver().load_library(&library, fatbin, nullptr, nullptr, 0, &option, &is_preserved, 1),
            "loading the kernels");
      libraries_[fatbin] = library;
    }
    CUkernel kernel = nullptr;
    check(driver().find_kernel(&kernel, libraries_[fatbin], kKernelNames[static_cast<size_t>(id)]),
          "loading the kernels");
    return kernel;
  }

  std::mutex mutex_;
  std::map<const void*, CUlibrary> libraries_;
  std::array<Entry, kKernelNames.size()> entries_;
};

Kernels& kernels() {
  static Kernels all;
  return all;
}

}  // namespace

void load_probe(int32_t device) {
  const DeviceScope scope(device);
  kernels().ready(KernelId::sieve_loading_probe, 0);
}

void launch(KernelId kernel, const Grid& grid, void* stream, void** arguments) {
  const Loaded loaded = kernels().ready(kernel, grid.shared_limit());
  CUlaunchAttribute early{};
  early.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
  early.value.programmaticStreamSerializationAllowed = 1;
  const CUlaunchConfig config{.gridDimX = static_cast<unsigned>(grid.ctas),
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = static_cast<unsigned>(grid.threads),
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = static_cast<unsigned>(grid.shared_bytes),
                              .hStream = static_cast<CUstream>(stream),
                              .attrs = &early,
                              .numAttrs = grid.starts_early && loaded.may_start_early ? 1U : 0U};
  // The driver takes a kernel in place of a function, and runs it in the stream's context.
  auto* const function = reinterpret_cast<CUfunction>(loaded.kernel);
  check(driver().launch(&config, function, arguments, nullptr), "launching a kernel");
}

}  // namespace blocksieve::gpu
