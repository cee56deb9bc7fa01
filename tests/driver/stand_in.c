/* Stands in for libcuda.so.1 and nvcuda.dll, with the functions of driver 525 that the library may call. Each passes
   its name and arguments to stand_in.py. */
#include <stdint.h>

#ifdef _WIN32
#define EXPORTED __declspec(dllexport)
#else
#define EXPORTED
#endif

/* No argument is a float, so each lies where a word would. The handler reads only those that its function has. */
typedef uintptr_t Word;

/* NOLINTBEGIN(readability-identifier-naming, misc-use-internal-linkage): the names are the driver's. */
EXPORTED int (*handler)(const char* name, const Word* arguments);

#define FORWARD(name)                                                                                                 \
  EXPORTED int name(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, Word j, Word k, Word l) { \
    const Word arguments[] = {a, b, c, d, e, f, g, h, i, j, k, l};                                                    \
    return handler(#name, arguments);                                                                                 \
  }

FORWARD(cuCtxGetCurrent)
FORWARD(cuCtxGetDevice)
FORWARD(cuCtxGetId)
FORWARD(cuCtxSetCurrent)
FORWARD(cuDeviceGet)
FORWARD(cuDeviceGetAttribute)
FORWARD(cuDeviceGetCount)
FORWARD(cuDeviceGetName)
FORWARD(cuDevicePrimaryCtxRelease_v2)
FORWARD(cuDevicePrimaryCtxRetain)
FORWARD(cuDeviceTotalMem_v2)
FORWARD(cuDriverGetVersion)
FORWARD(cuEventCreate)
FORWARD(cuEventDestroy_v2)
FORWARD(cuEventElapsedTime)
FORWARD(cuEventRecord)
FORWARD(cuEventSynchronize)
FORWARD(cuGetErrorString)
FORWARD(cuInit)
FORWARD(cuKernelGetAttribute)
FORWARD(cuKernelGetFunction)
FORWARD(cuKernelSetAttribute)
FORWARD(cuLaunchKernelEx)
FORWARD(cuLibraryGetKernel)
FORWARD(cuLibraryLoadData)
FORWARD(cuMemAllocFromPoolAsync)
FORWARD(cuMemFreeAsync)
FORWARD(cuMemPoolCreate)
FORWARD(cuMemPoolSetAttribute)
FORWARD(cuMemcpyAsync)
FORWARD(cuMemsetD8Async)
FORWARD(cuStreamSynchronize)
FORWARD(cuTensorMapEncodeTiled)
FORWARD(cuThreadExchangeStreamCaptureMode)
/* NOLINTEND(readability-identifier-naming, misc-use-internal-linkage) */
