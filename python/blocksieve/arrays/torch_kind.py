"""torch tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from blocksieve._abi import header
from blocksieve._abi.errors import UnsupportedError
from blocksieve.arrays.kind import SEED_END, Array, Kind, pack_tensor, unknown_dtype
from blocksieve.arrays.torch_memory import check_plain, held_address, held_bytes
from blocksieve.arrays.torch_private import stream_finder

_DTYPES = {getattr(torch, name): code for name, code in header.DTYPES.items()}
_TENSOR = torch.Tensor
_CUDA_IS_NVIDIA = torch.version.hip is None  # ROCm's tensors call themselves CUDA too
_current_stream = stream_finder()


class TorchKind(Kind):
    def describe(self, array: Array, name: str) -> bytes:
        dtype = _DTYPES.get(array.dtype)
        if dtype is None:
            raise unknown_dtype(name, array.dtype)
        # check_plain is called only once it may have something to say: all its questions for each tensor would show.
        if type(array) is not _TENSOR or array.is_nested or array.is_neg() or array.layout is not torch.strided:
            array = check_plain(array, name)
        if not ((array.is_cuda and _CUDA_IS_NVIDIA) or array.is_cpu):
            _refuse_device(array, name)
        address = held_address(array, held_bytes(array))
        if not address:
            check_plain(array, name)
        return pack_tensor(address, dtype, array.get_device() + 1, array.shape, array.stride())

    def describe_new(self, array: Array) -> bytes:
        return pack_tensor(array.data_ptr(), _DTYPES[array.dtype], array.get_device() + 1, array.shape, array.stride())

    def locate(self, array: Array) -> tuple[int, int]:
        if not ((array.is_cuda and _CUDA_IS_NVIDIA) or array.is_cpu):
            _refuse_device(array, "mask")
        address = type(array) is _TENSOR and held_address(array, 4 * array.numel())  # a mask's words are contiguous
        return address or check_plain(array, "mask").data_ptr(), array.get_device() + 1

    def empty(self, like: Array, shape: Sequence[int], dtype: str) -> Array:
        return like.new_empty(size=shape, dtype=getattr(torch, dtype))  # By name it is parsed a third faster.

    def empty_like(self, like: Array) -> Array:
        return torch.empty_like(like)

    def from_numpy(self, like: Array, values: NDArray[Any]) -> Array:
        # CUDA stages pageable memory before it returns. Apple's GPUs would read it later, once it has been freed.
        return torch.from_numpy(values).to(like.device, non_blocking=like.is_cuda)

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(check_plain(array, "a mask or a length").numpy(force=True))

    def given_seed(self, like: Array, seed: int) -> Array:
        return like.new_full((1,), seed, dtype=torch.int64)  # A graph can hold this, and not a copy from the host.

    @staticmethod
    def random_seed(like: Array) -> Array:
        return torch.randint(SEED_END, (1,), device=like.device)

    def queue(self, like: Array) -> tuple[int, int]:
        if like.is_cuda:
            return _current_stream(like.get_device()), 0
        return 0, torch.get_num_threads()

    def is_capturing(self, like: Array) -> bool:
        return bool(like.is_cuda) and torch.cuda.is_current_stream_capturing()

    def needs_torch(self, array: Array) -> bool:
        return not (array.is_cpu or (array.is_cuda and _CUDA_IS_NVIDIA))

    def workspace(self, like: Array, size: int) -> tuple[int, Array]:
        # A microsecond quicker than a tensor.
        storage = torch.UntypedStorage(size, device=like.device)  # type: ignore[no-untyped-call]
        return storage.data_ptr(), storage


def check_device(tensor: Array, name: str, other: Array, other_name: str) -> None:
    if tensor.device != other.device:
        check_plain(tensor, name)
        raise ValueError(f"{name} is on {tensor.device}, expected {other.device} like {other_name}")


def _refuse_device(tensor: Array, name: str) -> NoReturn:
    check_plain(tensor, name)
    device = "a ROCm GPU" if tensor.is_cuda else f"the device '{tensor.device.type}'"
    raise UnsupportedError(f"{name} is on {device}, and native code needs the CPU or an NVIDIA GPU")
