"""NVIDIA's driver and GPUs, asked directly, so that they are seen where neither torch nor this build can use them."""

from __future__ import annotations

import ctypes
import re
import sys
from typing import TypedDict

_CUDA, _NVML = ("nvcuda.dll", "nvml.dll") if sys.platform == "win32" else ("libcuda.so.1", "libnvidia-ml.so.1")
# Of CUdevice_attribute.
_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _SHARED_BYTES_PER_BLOCK = 75, 76, 97
NO_DEVICE = 100  # of CUresult


class Gpu(TypedDict):
    name: str
    capability: str
    shared_bytes: int
    memory_bytes: int


class Driver(TypedDict):
    installed: bool
    release: str | None  # such as 550.54.15
    cuda: str | None  # the newest that it knows, such as 12.4
    status: int
    error: str | None
    gpus: list[Gpu]


class _DriverError(Exception):
    pass


def cuda_version(number: int) -> str:
    """CUDA gives 12.4 as 12040."""
    return f"{number // 1000}.{number % 1000 // 10}"


def version_numbers(version: str) -> tuple[int, ...]:
    """The major and the minor number of a version, or of a compute capability."""
    return tuple(map(int, re.findall("[0-9]+", version)[:2]))


def absent(error: str | None = None, installed: bool = False) -> Driver:
    return Driver(installed=installed, release=None, cuda=None, status=0, error=error, gpus=[])


def describe() -> Driver:
    try:
        library = ctypes.CDLL(_CUDA)
    except OSError:
        return absent()
    driver = absent(installed=True)
    driver["release"] = _release()
    try:
        driver["cuda"] = cuda_version(_integer(library, "cuDriverGetVersion"))
        _call(library, "cuInit", 0)
        driver["gpus"] = [_gpu(library, index) for index in range(_integer(library, "cuDeviceGetCount"))]
    except _DriverError as error:
        driver["status"], driver["error"] = error.args
    return driver


def _gpu(library: ctypes.CDLL, index: int) -> Gpu:
    device = _integer(library, "cuDeviceGet", index)
    name, memory = ctypes.create_string_buffer(256), ctypes.c_size_t()
    _call(library, "cuDeviceGetName", name, len(name), device)
    _call(library, "cuDeviceTotalMem_v2", ctypes.byref(memory), device)
    major, minor, shared = (
        _integer(library, "cuDeviceGetAttribute", attribute, device)
        for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _SHARED_BYTES_PER_BLOCK)
    )
    text = name.value.decode(errors="replace")
    return Gpu(name=text, capability=f"{major}.{minor}", shared_bytes=shared, memory_bytes=memory.value)


def _integer(library: ctypes.CDLL, function: str, *arguments: int) -> int:
    value = ctypes.c_int()
    _call(library, function, ctypes.byref(value), *arguments)
    return value.value


def _call(library: ctypes.CDLL, function: str, *arguments: object) -> None:
    if status := getattr(library, function)(*arguments):
        text = ctypes.c_char_p()
        library.cuGetErrorString(status, ctypes.byref(text))
        meaning = f" ({text.value.decode(errors='replace')})" if text.value else ""
        raise _DriverError(status, f"{function} gave error {status}{meaning}")


def _release() -> str | None:
    try:
        library = ctypes.CDLL(_NVML)
    except OSError:
        return None
    if library.nvmlInit_v2():
        return None
    text = ctypes.create_string_buffer(80)
    library.nvmlSystemGetDriverVersion(text, len(text))
    library.nvmlShutdown()
    return text.value.decode(errors="replace") or None
