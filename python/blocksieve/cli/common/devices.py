"""The CPU and the GPU behind one interface, with no torch."""

from __future__ import annotations

import math
import os
import platform
import time
from abc import ABC, abstractmethod
from typing import Any, Callable

import numpy as np
from numpy.typing import NDArray

import blocksieve
from blocksieve._abi import gpu, library
from blocksieve.arrays import Array
from blocksieve.arrays.gpu_array import GpuArray
from blocksieve.arrays.numpy_kind import numpy_dtype
from blocksieve.cli.common.driver import cuda_version

DTYPES = {"bfloat16": 2, "float16": 2, "float32": 4}  # with the bytes of each

# A prime, so that a tensor filled by repeating the pool has no two equal rows within this many.
_RANDOM_POOL = 4_194_301


class Device(ABC):
    @abstractmethod
    def upload(self, values: NDArray[Any]) -> Array: ...

    @abstractmethod
    def download(self, array: Array) -> NDArray[Any]: ...

    @abstractmethod
    def seconds(self, work: Callable[[], object]) -> float:
        """How long the device takes over what `work` gives it to do."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The device's `name` and the library `versions`, which a reported figure needs beside it."""

    def wait(self) -> None:
        self.seconds(lambda: None)

    def download_head(self, array: Array, head: int) -> NDArray[Any]:
        """array[0, head]"""
        return np.asarray(self.download(array)[0, head])

    def normal(self, shape: tuple[int, ...], dtype: str, seed: int) -> Array:
        """Standard normal values."""
        pool = np.random.default_rng(seed).standard_normal(min(math.prod(shape), _RANDOM_POOL), np.float32)
        return self.upload(np.resize(pool.astype(numpy_dtype(dtype)), shape))


class Cpu(Device):
    def upload(self, values: NDArray[Any]) -> Array:
        return np.ascontiguousarray(values)

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)

    def seconds(self, work: Callable[[], object]) -> float:
        start = time.perf_counter()
        work()
        return time.perf_counter() - start

    def describe(self) -> dict[str, Any]:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        name = f"{platform.machine()} CPU with {library.cpu_isa()} code"
        return {"name": name, "threads": cores, "versions": {"blocksieve": blocksieve.__version__}}


class Gpu(Device):
    """The first GPU. Raises UnsupportedError, with the reason, where there is none."""

    def __init__(self) -> None:
        self._info = gpu.describe()

    def upload(self, values: NDArray[Any]) -> Array:
        return GpuArray.from_numpy(values, gpu.DEVICE)

    def download(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.to_numpy())

    def download_head(self, array: Array, head: int) -> NDArray[Any]:
        values = np.empty(array.shape[2:], array.dtype)
        source = array.address + head * values.nbytes
        library.check(library.lib.blocksieve_cuda_copy(array.device, values.ctypes.data, source, values.nbytes))
        return values

    def seconds(self, work: Callable[[], object]) -> float:
        return gpu.seconds(work)

    def describe(self) -> dict[str, Any]:
        cuda = {"CUDA": self._info.runtime_version, "CUDA driver": self._info.driver_version}
        versions = {name: cuda_version(number) for name, number in cuda.items()}
        name = self._info.name.decode(errors="replace")
        return {"name": name, "versions": {"blocksieve": blocksieve.__version__, **versions}}


def rehearse(device: Device, dtype: str, dim: int, block: tuple[int, int] = (128, 64), video: bool = False) -> str:
    """Runs a tiny problem, which loads the kernels, and names its back end; or raises UnsupportedError."""
    tokens = device.normal((1, 1, 128, dim), dtype, seed=0)
    blocksieve.attention(tokens, tokens, tokens)
    if video:
        clip = device.normal((1, 1, 512, dim), dtype, seed=0)  # enough blocks to be put in order
        blocksieve.video_attention(clip, clip, clip, density=0.5)  # By default so few would be dense.
    else:
        blocksieve.attention(tokens, tokens, tokens, blocksieve.select(tokens, tokens, block=block))
    device.wait()
    return blocksieve.backends(tokens)[0]


def device_text(description: dict[str, Any]) -> str:
    """What `Device.describe` gave, on one line."""
    threads = f", {description['threads']} threads" if "threads" in description else ""
    versions = ", ".join(f"{name} {version}" for name, version in description["versions"].items())
    return f"{description['name']}{threads} ({versions})"
