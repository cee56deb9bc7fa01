"""An array with no memory. Native code, when it is called on outlines, validates the call and runs nothing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from blocksieve._abi import header
from blocksieve.arrays.kind import Array, Kind, pack_tensor, unknown_dtype

_NOWHERE = 64  # aligned and not null, which is all that the core asks of an address that it does not read


@dataclass(frozen=True, eq=False)
class Outline:
    """It passes for an array on the CPU.

    Attributes:
        reads_values: whether a call that starts with this array has its lengths, indices and shares checked. Those must
            then have an address.
        address, owner: of the elements on the host, if they may be read; and what keeps them there.
    """

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str  # as NumPy or torch names it
    reads_values: bool = False
    address: int = _NOWHERE
    owner: object = None

    @property
    def ndim(self) -> int:
        return len(self.shape)


class OutlineKind(Kind):
    def describe(self, array: Array, name: str) -> bytes:
        dtype = header.DTYPES.get(array.dtype.removeprefix("torch."))
        if dtype is None:
            raise unknown_dtype(name, array.dtype)
        return pack_tensor(array.address, dtype, header.CPU, array.shape, array.strides)

    def locate(self, array: Array) -> tuple[int, int]:
        return array.address, header.CPU

    def empty(self, like: Array, shape: Sequence[int], dtype: str) -> Array:
        return Outline(tuple(shape), (1,) * len(shape), dtype)

    def empty_like(self, like: Array) -> Array:
        return self.empty(like, like.shape, like.dtype)

    def from_numpy(self, like: Array, values: NDArray[Any]) -> Array:
        strides = tuple(stride // values.itemsize for stride in values.strides)
        return Outline(values.shape, strides, values.dtype.name, address=values.ctypes.data, owner=values)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        raise TypeError("an outline has no values")

    def context(self, like: Array, workspace_bytes: int = 0) -> tuple[bytes, Array]:
        validation = header.VALIDATE_VALUES if like.reads_values else header.VALIDATE_SHAPES
        return header.CONTEXT.pack(header.CONTEXT.size, 0, 0, 0, 0, validation, 0), None
