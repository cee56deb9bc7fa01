"""torch tensors, on the CPU or a CUDA GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from blocksieve import _native
from blocksieve.arrays.kind import Array, Kind, pack_tensor, unknown_dtype

_DTYPES = {getattr(torch, name): code for name, code in _native.DTYPES.items()}


class TorchKind(Kind):
    def describe(self, array: Array, name: str) -> bytes:
        dtype = _DTYPES.get(array.dtype)
        if dtype is None:
            raise unknown_dtype(name, array.dtype)
        if not (array.is_cuda or array.is_cpu):
            raise ValueError(f"{name} is on {array.device}, expected the CPU or a CUDA GPU")
        if array.layout is not torch.strided or array.is_nested:
            raise TypeError(f"{name} is a sparse or nested tensor, expected a strided one")
        return pack_tensor(array.data_ptr(), dtype, array.get_device() + 1, array.shape, array.stride())

    def locate(self, array: Array) -> tuple[int, int]:
        return array.data_ptr(), array.get_device() + 1

    def empty(self, like: Array, shape: Sequence[int], dtype: str) -> Array:
        return like.new_empty(shape, dtype=getattr(torch, dtype))

    def empty_like(self, like: Array) -> Array:
        return torch.empty_like(like)

    def from_numpy(self, like: Array, values: NDArray[Any]) -> Array:
        return torch.from_numpy(values).to(like.device, non_blocking=True)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.numpy(force=True))

    def queue(self, like: Array) -> tuple[int, int]:
        if like.is_cuda:
            # What torch's own compiler calls. The public current_stream() takes a fifth of a whole call's host time.
            return torch._C._cuda_getCurrentRawStream(like.get_device()), 0
        return 0, torch.get_num_threads()

    def is_capturing(self, like: Array) -> bool:
        return bool(like.is_cuda) and torch.cuda.is_current_stream_capturing()

    def needs_gradient(self, *arrays: Array) -> bool:
        return torch.is_grad_enabled() and any(getattr(array, "requires_grad", False) for array in arrays)
