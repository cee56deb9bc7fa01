"""NumPy arrays, and what other libraries share with them."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksieve._abi import header
from blocksieve.arrays.kind import Array, Kind, beyond_its_memory, pack_tensor, unknown_dtype

_CODES = {np.dtype(name): code for name, code in header.DTYPES.items() if name != "bfloat16"}


def numpy_dtype(name: str) -> np.dtype[Any]:
    """Only bfloat16 imports ml_dtypes, which can take most of a second."""
    if name != "bfloat16":
        return np.dtype(name)
    try:
        import ml_dtypes
    except Exception as error:  # One that was made for another NumPy raises what would pass for bad input.
        raise ImportError(f"cannot import ml_dtypes: {error}", name="ml_dtypes") from error
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


class ByteStridedKind(Kind):
    """Arrays that have a NumPy dtype, and strides in bytes."""

    def describe(self, array: Array, name: str) -> bytes:
        dtype = _CODES.get(array.dtype)
        if dtype is None:
            if array.dtype.name != "bfloat16" or array.dtype != numpy_dtype("bfloat16"):
                raise unknown_dtype(name, array.dtype)
            dtype = _CODES[array.dtype] = header.DTYPES["bfloat16"]
        shape, size = array.shape, array.dtype.itemsize
        if (layout := _layout(shape, array.strides, size)) is None:
            raise ValueError(f"{name} has strides of {array.strides} bytes, expected whole {size}-byte elements")
        strides, first, end = layout
        address, device = self.locate(array)
        if (allocation := self.allocation(array)) is not None and array.size:
            start, held = allocation
            first, end = address - start + first, address - start + end
            if first < 0 or end > held:
                raise beyond_its_memory(name, shape, held, f"that to include its bytes {first} to {end}")
        return pack_tensor(address, dtype, device, shape, strides)

    def allocation(self, array: Array) -> tuple[int, int] | None:
        """The address and the size of the memory that this is a view of. None if it is no view, or nothing tells."""
        return None


class NumpyKind(ByteStridedKind):
    def locate(self, array: Array) -> tuple[int, int]:
        return _address(array), header.CPU

    def allocation(self, array: Array) -> tuple[int, int] | None:
        owner = array
        while (base := getattr(owner, "base", None)) is not None:  # as_strided puts an object of its own in between
            owner = base
        if owner is array or not isinstance(owner, np.ndarray) or not owner.flags.owndata:
            return None
        return _address(owner), owner.nbytes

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


@functools.lru_cache(256)  # A model has few layouts, and these loops would be a third of a short call.
def _layout(shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> tuple[tuple[int, ...], int, int] | None:
    """The strides in elements, and the bytes from the array's address to its lowest, and past its highest.

    None if a stride is not of whole elements.
    """
    first, end = 0, size
    for length, stride in zip(shape, strides):
        if stride % size and length > 1:
            return None
        if stride < 0:
            first += (length - 1) * stride
        else:
            end += (length - 1) * stride
    return tuple([stride // size for stride in strides]), first, end


def _address(array: Array) -> int:
    """A buffer tells it in a third of the time, but only that of a plain array, in order, that may be written."""
    if array.flags.c_contiguous and array.dtype.isbuiltin == 1:
        try:
            return ctypes.addressof(ctypes.c_char.from_buffer(array))
        except (TypeError, ValueError):  # It is empty, or read-only. Asking for the latter can make NumPy warn.
            pass
    return int(array.ctypes.data)
