"""NumPy arrays, and what other libraries share with them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from blocksieve._abi import header
from blocksieve.arrays.kind import Array, Kind, beyond_its_memory, pack_tensor, unknown_dtype

NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    name: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name) for name in header.DTYPES
}
_CODES = {NUMPY_DTYPES[name]: code for name, code in header.DTYPES.items()}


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
        if (allocation := self.allocation(array)) is not None and array.size:
            _check_within(array, name, address, *allocation)
        return pack_tensor(address, dtype, device, array.shape, [stride // size for stride in array.strides])

    def allocation(self, array: Array) -> tuple[int, int] | None:
        """The address and the size of the memory that this is a view of. None if it is no view, or nothing tells."""
        return None


class NumpyKind(ByteStridedKind):
    def locate(self, array: Array) -> tuple[int, int]:
        return array.ctypes.data, header.CPU

    def allocation(self, array: Array) -> tuple[int, int] | None:
        owner = array
        while (base := getattr(owner, "base", None)) is not None:  # as_strided puts an object of its own in between
            owner = base
        if owner is array or not isinstance(owner, np.ndarray) or not owner.flags.owndata:
            return None
        return owner.ctypes.data, owner.nbytes

    def empty(self, like: Array, shape: Sequence[int], dtype: str) -> Array:
        return np.empty(shape, dtype)

    def empty_like(self, like: Array) -> Array:
        return np.empty_like(like, subok=False)

    def from_numpy(self, like: Array, values: NDArray[Any]) -> Array:
        return values

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array)


class MaskedKind(NumpyKind):
    """NumPy's masked arrays. Native code would read the values under the mask."""

    def describe(self, array: Array, name: str) -> bytes:
        described = super().describe(array, name)
        if hidden := np.count_nonzero(array.mask):
            raise ValueError(f"{name} is a MaskedArray that masks {hidden} of its values, expected none masked")
        return described


def _check_within(array: Array, name: str, address: int, start: int, held: int) -> None:
    first, end = address - start, address - start + array.dtype.itemsize
    for length, stride in zip(array.shape, array.strides):
        if stride < 0:
            first += (length - 1) * stride
        else:
            end += (length - 1) * stride
    if first < 0 or end > held:
        raise beyond_its_memory(name, array.shape, held, f"that to include its bytes {first} to {end}")
