"""torch tensors, on the CPU or a CUDA GPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.autograd import forward_ad

from blocksieve import _native
from blocksieve.arrays.kind import Array, Kind, pack_tensor, unknown_dtype

NO_BACKWARD = "attention has no backward pass: call it under torch.no_grad(), or detach q, k and v"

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
        if array.is_neg():
            raise ValueError(f"{name} has its negative bit set, expected a plain tensor: pass {name}.resolve_neg()")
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

    def check_constant(self, array: Array, name: str) -> None:
        if array.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(NO_BACKWARD)
        # The level is asked first because it costs next to nothing. torch.no_grad() does not stop a tangent.
        if forward_ad._current_level >= 0 and _has_tangent(array):
            raise NotImplementedError(f"attention has no forward-mode derivative, and {name} has a tangent: detach it")

    def workspace(self, like: Array, size: int) -> tuple[int, Array]:
        array = like.new_empty(size, dtype=torch.uint8)  # torch parses a bare size a microsecond faster than a tuple
        return array.data_ptr(), array


def _has_tangent(tensor: Array) -> bool:
    if torch.compiler.is_dynamo_compiling():  # Its tensors have none. The operator's kernel asks again.
        return False
    # Unpacking makes a view, and fails without this key, which torch turns off below a dispatch mode.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return forward_ad.unpack_dual(tensor).tangent is not None  # type: ignore[no-untyped-call]


def is_intercepted(array_types: Sequence[type[Any]]) -> bool:
    """Whether an operator on such arrays would reach a tracer or a dispatch mode. None does from inside a kernel."""
    if not any(issubclass(array_type, torch.Tensor) for array_type in array_types):
        return False
    state, keys = torch._C, torch._C.DispatchKey
    if state._are_functorch_transforms_active():
        raise NotImplementedError(
            "blocksieve does not run under torch.vmap or another torch.func transform: "
            "call it outside, with any mapped axis folded into the batch"
        )
    return bool(
        (hasattr(state, "_is_tracing") and state._is_tracing())
        or (state._len_torch_dispatch_stack() and not state._dispatch_tls_is_dispatch_key_excluded(keys.Python))
        or state._dispatch_tls_is_dispatch_key_included(keys.PreDispatch)
    )
