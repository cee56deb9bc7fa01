"""A stand-in for NVIDIA's driver, which runs nothing. It holds the library to our reading of cuda.h, and records
the work that it queues. BLOCKSIEVE_TEST_DRIVER names stand_in.c, compiled under the driver's name."""

from __future__ import annotations

import collections
import ctypes
import hashlib
import inspect
import os
import struct
import threading
import traceback
from typing import NamedTuple

from fatbins import Fatbin

KIB = 1024
INVALID_VALUE, OUT_OF_MEMORY, NOT_INITIALIZED, NO_DEVICE = 1, 2, 3, 100
INVALID_CONTEXT, NO_BINARY, NOT_FOUND, DESTROYED, CAPTURE_UNSUPPORTED = 201, 209, 500, 709, 900
MEANINGS = {
    status: ctypes.create_string_buffer(text)
    for status, text in {
        INVALID_VALUE: b"invalid argument",
        OUT_OF_MEMORY: b"out of memory",
        NO_DEVICE: b"no CUDA-capable device is detected",
        INVALID_CONTEXT: b"invalid device context",
        NO_BINARY: b"no kernel image is available",
        222: b"the PTX was compiled with an unsupported toolchain",
    }.items()
}
RELAXED_CAPTURE = 2
PTX_VERSION, MOST_DYNAMIC_SHARED_BYTES = 5, 8  # of CUfunction_attribute
# Handles differ from indices, so that one that is taken for the other shows.
FIRST_HANDLE, FIRST_CONTEXT, FIRST_ADDRESS = 40, 0x1000, 1 << 44


class Gpu(NamedTuple):
    capability: int
    multiprocessors: int
    l2_bytes: int
    shared_bytes: int


H100 = Gpu(90, 132, 50 << 20, 227 * KIB)
A100 = Gpu(80, 108, 40 << 20, 163 * KIB)
RTX_4090 = Gpu(89, 128, 72 << 20, 99 * KIB)
T4 = Gpu(75, 40, 4 << 20, 64 * KIB)


class RefusedError(Exception):
    """With a CUresult."""


def require(holds, status=INVALID_VALUE):
    if not holds:
        raise RefusedError(status)


def read(form, address):
    return struct.unpack(form, ctypes.string_at(address, struct.calcsize(form)))


def write(form, address, *values):
    data = struct.pack(form, *values)
    ctypes.memmove(address, data, len(data))


def integer(word):
    return ctypes.c_int32(word).value


class Thread(threading.local):
    context = 0
    capture_mode = 0


class Driver:
    """A method with the name of a driver's function is that function, and gets its arguments as words."""

    def __init__(self, *gpus, version=13000):
        self.gpus, self.version = gpus, version
        self.failures = {}  # a status, by the function that is to give it
        self.is_capturing = False
        self.work = []
        self.calls = collections.Counter()
        self.faults = []  # what it did not expect of the library
        self.thread = Thread()
        self.contexts = {}  # the GPU of each
        self.reset = set()  # primary contexts, until they are retained again
        self.references = collections.Counter()  # to each GPU's primary context
        self.fatbins, self.kernels, self.shared_limits = [], [], {}
        self._next_address = FIRST_ADDRESS
        # Once it is loaded, the system gives it to whoever asks for a library of its name.
        self._library = ctypes.CDLL(os.environ["BLOCKSIEVE_TEST_DRIVER"])
        self._handler = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, ctypes.POINTER(ctypes.c_uint64))(self._handle)
        ctypes.c_void_p.in_dll(self._library, "handler").value = ctypes.cast(self._handler, ctypes.c_void_p).value

    def _handle(self, symbol, words):
        name = symbol.decode()
        self.calls[name] += 1
        try:
            require(name not in self.failures, self.failures.get(name))
            require(self.calls["cuInit"] or name in ("cuDriverGetVersion", "cuGetErrorString"), NOT_INITIALIZED)
            function = getattr(self, name)
            function(*words[: len(inspect.getargs(function.__code__).args) - 1])
        except RefusedError as refusal:
            return refusal.args[0]
        except Exception:  # ctypes would print it, and give any status.
            self.faults.append(traceback.format_exc())
            return INVALID_VALUE
        return 0

    def new_context(self, gpu):
        """As a program may make one for itself."""
        context = FIRST_CONTEXT + len(self.gpus) + len(self.contexts)
        self.contexts[context] = gpu
        return context

    def _index(self, handle):
        require(0 <= integer(handle) - FIRST_HANDLE < len(self.gpus))
        return integer(handle) - FIRST_HANDLE

    def _current(self):
        require(self.thread.context in self.contexts, INVALID_CONTEXT)
        require(self.thread.context not in self.reset, DESTROYED)
        return self.contexts[self.thread.context]

    def _allocating(self):
        require(not self.is_capturing or self.thread.capture_mode == RELAXED_CAPTURE, CAPTURE_UNSUPPORTED)

    def _queue(self, name, stream, **details):
        require(stream or not self.is_capturing, CAPTURE_UNSUPPORTED)
        self.work.append(
            {"name": name, "gpu": self._current(), "context": self.thread.context, "stream": stream, **details}
        )

    def cuInit(self):
        require(self.gpus, NO_DEVICE)

    def cuDriverGetVersion(self, version):
        write("i", version, self.version)

    def cuGetErrorString(self, status, text):
        require(integer(status) in MEANINGS)
        write("P", text, ctypes.addressof(MEANINGS[integer(status)]))

    def cuDeviceGetCount(self, count):
        write("i", count, len(self.gpus))

    def cuDeviceGet(self, handle, index):
        write("i", handle, FIRST_HANDLE + integer(index))

    def cuDeviceGetName(self, name, size, handle):
        write(f"{integer(size)}s", name, b"Stand-in %d" % self._index(handle))

    def cuDeviceTotalMem_v2(self, size):
        write("N", size, 80 << 30)

    def cuDeviceGetAttribute(self, value, attribute, handle):
        gpu = self.gpus[self._index(handle)]
        major, minor = divmod(gpu.capability, 10)
        values = {16: gpu.multiprocessors, 38: gpu.l2_bytes, 75: major, 76: minor, 97: gpu.shared_bytes}
        write("i", value, values[integer(attribute)])

    def cuDevicePrimaryCtxRetain(self, context, handle):
        gpu = self._index(handle)
        self.references[gpu] += 1
        self.reset.discard(FIRST_CONTEXT + gpu)
        self.contexts[FIRST_CONTEXT + gpu] = gpu
        write("P", context, FIRST_CONTEXT + gpu)

    def cuDevicePrimaryCtxRelease_v2(self, handle):
        self.references[self._index(handle)] -= 1
        assert self.references[self._index(handle)] > 0, "the context is destroyed, with all that was queued on it"

    def cuCtxGetCurrent(self, context):
        write("P", context, self.thread.context)

    def cuCtxSetCurrent(self, context):
        self.thread.context = context

    def cuCtxGetDevice(self, handle):
        require(self.thread.context in self.contexts, INVALID_CONTEXT)
        write("i", handle, FIRST_HANDLE + self.contexts[self.thread.context])

    def cuCtxGetId(self):
        self._current()

    def cuThreadExchangeStreamCaptureMode(self, mode):
        (wanted,) = read("i", mode)
        write("i", mode, self.thread.capture_mode)
        self.thread.capture_mode = wanted

    def cuLibraryLoadData(self, library, code):
        self._allocating()
        self.fatbins.append(Fatbin(code))
        write("P", library, len(self.fatbins))

    def cuLibraryGetKernel(self, kernel, library, symbol):
        fatbin, name = self.fatbins[library - 1], ctypes.string_at(symbol).decode()
        require(name in fatbin.kernels, NOT_FOUND)
        self.kernels.append((name, fatbin))
        write("P", kernel, len(self.kernels))

    def cuKernelGetFunction(self, function, kernel):
        self._allocating()
        require(self.kernels[kernel - 1][1].runs_on(self.gpus[self._current()].capability), NO_BINARY)
        write("P", function, 1 << 32)

    def cuKernelGetAttribute(self, value, attribute, kernel, handle):
        require(integer(attribute) == PTX_VERSION)
        write("i", value, self.kernels[kernel - 1][1].compiled_for(self.gpus[self._index(handle)].capability))

    def cuKernelSetAttribute(self, attribute, value, kernel, handle):
        gpu = self._index(handle)
        require(integer(attribute) == MOST_DYNAMIC_SHARED_BYTES and integer(value) <= self.gpus[gpu].shared_bytes)
        assert integer(value) >= self.shared_limits.get((kernel, gpu), 0), "another thread's launch could now fail"
        self.shared_limits[kernel, gpu] = integer(value)

    def cuLaunchKernelEx(self, config, kernel, parameters, extra):
        *sizes, shared_bytes, stream, attributes, count = read("7IPPI", config)
        name, fatbin = self.kernels[kernel - 1]
        require(fatbin.runs_on(self.gpus[self._current()].capability), NO_BINARY)
        require(extra == 0 and min(sizes) > 0 and sizes[3] <= 1024 and count <= 1)
        require(shared_bytes <= self.shared_limits.get((kernel, self._current()), 0))
        lengths = fatbin.kernels[name]
        addresses = read(f"{len(lengths)}P", parameters)
        self._queue(
            name,
            stream,
            grid=sizes,
            shared_bytes=shared_bytes,
            shared_limit=self.shared_limits.get((kernel, self._current()), 0),
            attribute=read("i4xi", attributes) if count else None,
            arguments=[ctypes.string_at(*argument).hex() for argument in zip(addresses, lengths)],
        )

    def cuTensorMapEncodeTiled(self, result, dtype, rank, data, sizes, strides, box, steps, a, b, c, d):
        """The map is a hash of all that describes it."""
        self._current()
        rank = integer(rank)
        require(result % 64 == 0 and data % 16 == 0)
        lists = read(f"{rank}Q", sizes), read(f"{rank - 1}Q", strides), read(f"{rank}I", box), read(f"{rank}I", steps)
        described = repr((data, lists, [integer(word) for word in (dtype, a, b, c, d)]))
        write("128s", result, hashlib.shake_128(described.encode()).digest(128))

    def cuMemsetD8Async(self, address, value, size, stream):
        self._queue("memset", stream, bytes=[address, value & 255, size])

    def cuMemPoolCreate(self, pool, properties):
        assert read("4i", properties) == (1, 0, 1, self._current())  # pinned, not shared, on a device, and which
        write("P", pool, 1 + self._current())

    def cuMemPoolSetAttribute(self):
        pass

    def cuMemAllocFromPoolAsync(self, address, size, pool):
        require(pool == 1 + self._current())
        write("P", address, self._next_address)
        self._next_address += -(-size // 512) * 512

    def cuMemFreeAsync(self):
        self._current()

    def cuMemcpyAsync(self):
        self._current()

    def cuStreamSynchronize(self):
        self._current()
        require(not self.is_capturing, CAPTURE_UNSUPPORTED)

    def cuEventCreate(self, event):
        write("P", event, 1 + self._current())

    def cuEventRecord(self, event, stream):
        self._queue("event", stream)

    def cuEventSynchronize(self):
        pass

    def cuEventElapsedTime(self, milliseconds):
        write("f", milliseconds, 250)

    def cuEventDestroy_v2(self):
        pass
