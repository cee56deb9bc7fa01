"""The kind of a GpuArray. It reaches that class through its arrays, so that no kind imports the native library."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksieve.arrays.kind import Array
from blocksieve.arrays.numpy_kind import ByteStridedKind


class GpuArrayKind(ByteStridedKind):
    def locate(self, array: Array) -> tuple[int, int]:
        return array.address, array.device

    def empty(self, like: Array, shape: Sequence[int], dtype: str) -> Array:
        return type(like)(shape, dtype, like.device)

    def empty_like(self, like: Array) -> Array:
        return type(like)(like.shape, like.dtype, like.device)

    def from_numpy(self, like: Array, values: NDArray[Any]) -> Array:
        return like.from_numpy(values, like.device)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.to_numpy())
