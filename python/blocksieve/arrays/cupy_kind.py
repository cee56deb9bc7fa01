"""CuPy arrays."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray

from blocksieve.arrays.kind import Array
from blocksieve.arrays.numpy_kind import ByteStridedKind

# A graph replays with the addresses that it captured, but CuPy's pool, unlike torch's, hands freed memory out again
# while the graph lives. The caller cannot hold a workspace, and seldom holds a mask, and nothing tells us when a graph
# is destroyed. So these stay until the process ends. Only `out`, which is large, is left for the caller to hold.
_captured: list[Array] = []


class CupyKind(ByteStridedKind):
    def locate(self, array: Array) -> tuple[int, int]:
        return array.data.ptr, array.device.id + 1

    def allocation(self, array: Array) -> tuple[int, int] | None:
        memory = array.data.mem  # The size of another library's memory is CuPy's guess.
        return (memory.ptr, memory.size) if isinstance(memory, cupy.cuda.memory.PooledMemory) else None

    def empty(self, like: Array, shape: Sequence[int], dtype: str) -> Array:
        with like.device:
            array = cupy.empty(shape, dtype)
            if self.is_capturing(like):
                _captured.append(array)
        return array

    def empty_like(self, like: Array) -> Array:
        with like.device:
            return cupy.empty_like(like)

    def from_numpy(self, like: Array, values: NDArray[Any]) -> Array:
        with like.device:
            return cupy.asarray(values)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.get())

    def given_seed(self, like: Array, seed: int) -> Array:
        array = self.empty(like, (1,), "int64")
        with like.device:
            array.fill(seed)  # A graph can hold this, and not a copy from the host.
        return array

    def random_seed(self, like: Array) -> Array:
        if self.is_capturing(like):  # CuPy's generator keeps its state on the host.
            raise ValueError("dropout has no seed, expected one while CuPy captures a CUDA graph")
        with like.device:
            return cupy.random.random_sample(1).view(np.int64)  # CuPy's randint may wait for the GPU.

    def queue(self, like: Array) -> tuple[int, int]:
        return cupy.cuda.get_current_stream(like.device.id).ptr, 0

    def is_capturing(self, like: Array) -> bool:
        return bool(cupy.cuda.get_current_stream(like.device.id).is_capturing())
