"""What this interface demands of its tensors and numbers. Blocksieve checks the rest."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch import Tensor

from blocksieve.arrays import is_traced

PACKED_AXES = ("tokens", "heads", "dim")
BATCHED_AXES = ("batch", "tokens", "heads", "dim")
_DTYPES = torch.bfloat16, torch.float16


def may_read(tensor: Tensor) -> bool:
    """Whether to check a tensor's values: where that is free or asked for, but never in a trace or a capture."""
    if is_traced(type(tensor)):
        return False
    if tensor.is_cpu:
        return True
    return os.environ.get("BLOCKSIEVE_CHECK") == "1" and not (
        tensor.is_meta or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def check_axes(value: object, name: str, axes: tuple[str, ...]) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is of type {type(value).__name__}, expected a torch tensor")
    if value.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(value.shape)}, expected [{', '.join(axes)}]")


def check_shape(tensor: Tensor, name: str, shape: tuple[int, ...], axes: tuple[str, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected {list(shape)} ({', '.join(axes)})")


def check_beside(tensor: Tensor, name: str, axes: tuple[str, ...], q: Tensor) -> None:
    check_axes(tensor, name, axes)
    if tensor.device != q.device:
        raise ValueError(f"{name} is on {tensor.device}, expected {q.device} like q")


def check_like(tensor: Tensor, name: str, axes: tuple[str, ...], q: Tensor) -> None:
    check_beside(tensor, name, axes, q)
    if tensor.dtype != q.dtype:
        raise TypeError(f"{name} is {tensor.dtype}, expected {q.dtype} like q")


def check_qkv(q: Tensor, k: Tensor, v: Tensor, axes: tuple[str, ...]) -> None:
    """All but how their batches and their heads relate."""
    check_axes(q, "q", axes)
    if q.dtype not in _DTYPES:
        raise TypeError(f"q is {q.dtype}, expected torch.float16 or torch.bfloat16")
    check_like(k, "k", axes, q)
    check_like(v, "v", axes, q)
    shape = k.shape
    if shape[-1] != q.shape[-1]:
        raise ValueError(f"k has head size {shape[-1]}, expected {q.shape[-1]} like q")
    check_shape(v, "v", shape, axes)


def check_has_batch(q: Tensor) -> None:
    if q.shape[0] < 1:
        raise ValueError("q has a batch of 0, expected at least 1")


def check_same_batch(q: Tensor, k: Tensor) -> None:
    if k.shape[0] != q.shape[0]:
        raise ValueError(f"k has a batch of {k.shape[0]}, expected {q.shape[0]} like q")


def check_list(values: Tensor, name: str, size: int | None, axis: str, q: Tensor) -> None:
    """Contiguous int32, of `size` entries if that is given."""
    check_beside(values, name, (axis,), q)
    if values.dtype != torch.int32:
        raise TypeError(f"{name} is {values.dtype}, expected torch.int32")
    if size is not None:
        check_shape(values, name, (size,), (axis,))
    if not values.is_contiguous():
        raise ValueError(f"{name} has stride {values.stride(0)}, expected a contiguous tensor")


def count(value: Any, name: str) -> int:
    """Like a native function's integer argument, it may be a NumPy integer or a tensor of one element."""
    if isinstance(value, (int, torch.SymInt)):
        return value  # type: ignore[return-value]  # int() would freeze a traced size
    try:
        return int(value.__index__())
    except (AttributeError, TypeError):
        raise TypeError(f"{name} is {value!r}, expected an integer") from None


def real(value: Any, name: str) -> float:
    if not isinstance(value, (int, float)) and not hasattr(value, "__float__"):
        raise TypeError(f"{name} is {value!r}, expected a number")
    return float(value)
