"""The kinds of array that the API takes, behind one interface. A library is imported only once its array is seen."""

from __future__ import annotations

import sys
from typing import Any

from blocksieve.arrays.kind import Array, Kind

__all__ = ["Array", "Kind", "check_axes", "describe", "is_compiling", "kind_of"]

_kinds: dict[type, Kind] = {}


def kind_of(array: Array, name: str) -> Kind:
    """The kind of the argument called `name`."""
    kind = _kinds.get(type(array))
    if kind is None:
        kind = _kinds[type(array)] = _find_kind(type(array), name)
    return kind


def describe(array: Array, name: str, axes: tuple[str, ...]) -> bytes:
    """The argument called `name` as a blocksieve_tensor, once it is known to have these axes."""
    kind = kind_of(array, name)
    check_axes(array, name, axes)
    return kind.describe(array, name)


def check_axes(array: Array, name: str, axes: tuple[str, ...]) -> None:
    if array.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(array.shape)}, expected [{', '.join(axes)}]")


def is_compiling() -> bool:
    """Whether torch.compile is tracing the caller, so that tensors have no data."""
    torch = sys.modules.get("torch")
    try:
        return torch is not None and torch.compiler.is_dynamo_compiling()
    except AttributeError:  # torch before 2.3
        return False


def _find_kind(array_type: type[Any], name: str) -> Kind:
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in array_type.__mro__}
    if ("torch", "Tensor") in bases:
        from blocksieve.arrays.torch_kind import TorchKind

        return TorchKind()
    if ("numpy", "ndarray") in bases:
        from blocksieve.arrays.numpy_kind import NumpyKind

        return NumpyKind()
    if ("cupy", "ndarray") in bases:
        from blocksieve.arrays.cupy_kind import CupyKind

        return CupyKind()
    if ("blocksieve", "GpuArray") in bases:
        from blocksieve.arrays.gpu_array import GpuArrayKind

        return GpuArrayKind()
    raise TypeError(f"{name} is a {array_type.__name__}, expected a torch tensor, a NumPy array or a CuPy array")
