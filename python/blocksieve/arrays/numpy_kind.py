"""NumPy arrays, and what other libraries share with them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from blocksieve import _native
from blocksieve.arrays.kind import Array, Kind, pack_tensor, unknown_dtype

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in _native.DTYPES
}
_CODES = {NUMPY_DTYPES[name]: code for name, code in _native.DTYPES.items()}


class ByteStridedKind(Kind):
    """Arrays that have a NumPy dtype, and strides in bytes."""

    def describe(self, array: Array, name: str) -> bytes:
        dtype = _CODES.get(array.dtype)
        if dtype is None:
            raise unknown_dtype(name, array.dtype)
        size = array.dtype.itemsize
        if any(stride % size and length > 1 for stride, length in zip(array.strides, array.shape)):
            raise ValueError(f"{name} has strides of {array.strides} bytes, expected whole {size}-byte elements")
        address, device = self.locate(array)
        return pack_tensor(address, dtype, device, array.shape, [stride // size for stride in array.strides])


class NumpyKind(ByteStridedKind):
    def locate(self, array: Array) -> tuple[int, int]:
        return array.ctypes.data, _native.CPU

    def empty(self, like: Array, shape: Sequence[int], dtype: str) -> Array:
        return np.empty(shape, dtype)

    def empty_like(self, like: Array) -> Array:
        return np.empty_like(like, subok=False)

    def from_numpy(self, like: Array, values: NDArray[Any]) -> Array:
        return values

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)
