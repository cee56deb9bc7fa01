"""What the API needs from an array library."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksieve._abi import header

Array = Any  # a torch tensor, a NumPy array or a CuPy array; naming them would import them

SEED_END = (1 << 63) - 1  # of those that are drawn

_pack, _CONTEXT, _RUN = header.TENSOR.pack, header.CONTEXT, header.VALIDATE_AND_RUN


class WrapperError(TypeError):
    """A torch tensor has no memory of its own. An operator, unlike native code, may yet get at its values."""


class Kind(ABC):
    """New arrays are made on the device of `like`. A dtype is named as NumPy names it."""

    @abstractmethod
    def describe(self, array: Array, name: str) -> bytes:
        """The array, of at most four axes, as a blocksieve_tensor. Raises unless it holds all that it claims."""

    def describe_new(self, array: Array) -> bytes:
        """`describe`, for an array from `empty` or `empty_like`, which needs no checks."""
        return self.describe(array, "a result")

    @abstractmethod
    def locate(self, array: Array) -> tuple[int, int]:
        """The address of the array's first element, and its device."""

    @abstractmethod
    def empty(self, like: Array, shape: Sequence[int], dtype: str) -> Array: ...

    @abstractmethod
    def empty_like(self, like: Array) -> Array:
        """An array of the same shape, dtype and order of axes in memory."""

    @abstractmethod
    def from_numpy(self, like: Array, values: NDArray[Any]) -> Array: ...

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]: ...

    def given_seed(self, like: Array, seed: int) -> Array:
        """The number as int64 [1]."""
        return self.from_numpy(like, np.array([seed], np.int64))

    def random_seed(self, like: Array) -> Array:
        """int64 [1], from the library's global generator."""
        return self.from_numpy(like, np.random.randint(SEED_END, size=1, dtype=np.int64))

    def queue(self, like: Array) -> tuple[int, int]:
        """The stream and the number of threads that work on this array should use; 0 for the default of each."""
        return 0, 0

    def is_capturing(self, like: Array) -> bool:
        """Whether work on this array is being recorded into a CUDA graph."""
        return False

    def needs_torch(self, array: Array) -> bool:
        """Whether the array is on a device where native code cannot run, and plain PyTorch can."""
        return False

    def workspace(self, like: Array, size: int) -> tuple[int, Array]:
        """The address of `size` new bytes, and what owns them."""
        array = self.empty(like, (size,), "uint8")
        return self.locate(array)[0], array

    def context(self, like: Array, workspace_bytes: int = 0) -> tuple[bytes, Array]:
        """A blocksieve_context, and its workspace, which the caller holds until the call has been queued."""
        stream, threads = self.queue(like)
        address, workspace = self.workspace(like, workspace_bytes) if workspace_bytes else (0, None)
        return _CONTEXT.pack(_CONTEXT.size, stream, address, workspace_bytes, threads, _RUN, 0), workspace


def pack_tensor(address: int, dtype: int, device: int, shape: Sequence[int], strides: Sequence[int]) -> bytes:
    if len(shape) == 4:  # Nearly always; naming the fields takes half the time of splicing them in.
        batch, heads, tokens, dim = shape
        by_batch, by_head, by_token, by_dim = strides
        return _pack(address, dtype, device, batch, heads, tokens, dim, by_batch, by_head, by_token, by_dim)
    if len(shape) == 1:
        return _pack(address, dtype, device, shape[0], 0, 0, 0, strides[0], 0, 0, 0)
    if len(shape) == 3:
        return _pack(address, dtype, device, shape[0], shape[1], shape[2], 0, strides[0], strides[1], strides[2], 0)
    unused = (0,) * (4 - len(shape))
    return _pack(address, dtype, device, *shape, *unused, *strides, *unused)


def beyond_its_memory(name: str, shape: Sequence[int], held: int, wanted: str) -> ValueError:
    return ValueError(
        f"{name} has shape {list(shape)} in {held} bytes of memory, expected {wanted}: it may have been freed or shrunk"
    )


def unknown_dtype(name: str, dtype: object) -> TypeError:
    integers = "key_lengths", "indices", "counts", "sink", "local", "cu_seqlens_q", "cu_seqlens_k"
    wanted = {"blocks": "bool", "alibi_slopes": "float32", "the seed of dropout": "int64"}
    wanted.update(dict.fromkeys(integers, "int32 or int64"))
    return TypeError(f"{name} is {dtype}, expected {wanted.get(name, 'bfloat16 or float16 or float32')}")
