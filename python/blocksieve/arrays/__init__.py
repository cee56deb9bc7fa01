"""The kinds of array that the API takes, behind one interface. A library is imported only once its array is seen."""

from __future__ import annotations

import sys
from typing import Any

from blocksieve.arrays.kind import Array, Kind

__all__ = ["Array", "Kind", "check_axes", "describe", "describe_constant", "is_traced", "kind_of", "type_text"]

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


def describe_constant(array: Array, name: str, axes: tuple[str, ...]) -> bytes:
    """`describe`, for an argument whose derivative the result would have to carry."""
    kind = kind_of(array, name)
    check_axes(array, name, axes)
    kind.check_constant(array, name)
    return kind.describe(array, name)


def check_axes(array: Array, name: str, axes: tuple[str, ...]) -> None:
    if array.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(array.shape)}, expected [{', '.join(axes)}]")


def is_traced(*array_types: type[Any]) -> bool:
    """Whether torch is recording or intercepting operators on such arrays. It would not see a call through ctypes.

    It takes types because torch.compile, having given up on a caller, still traces any callee that is handed an array.
    """
    torch = sys.modules.get("torch")
    if torch is None:
        return False
    try:
        if torch.compiler.is_dynamo_compiling():
            return True
    except AttributeError:  # torch before 2.3
        return False
    state = torch._C  # torch has no public way to ask most of this
    if not (
        state._len_torch_dispatch_stack()
        or state._len_torch_function_stack()
        or (hasattr(state, "_is_tracing") and state._is_tracing())  # torch.jit.trace, which torch is removing
        or state._are_functorch_transforms_active()
    ):
        return False
    from blocksieve.arrays.torch_kind import is_intercepted

    return is_intercepted(array_types)


def type_text(value_type: type[Any]) -> str:
    """Such as "a list" or "an int", for a message."""
    name = value_type.__name__
    return f"an {name}" if name.lower().startswith(("a", "e", "i", "o", "nd")) else f"a {name}"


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
    lists = "a list of integers, " if name == "key_lengths" else ""
    raise TypeError(f"{name} is {type_text(array_type)}, expected {lists}a torch tensor, a NumPy array or a CuPy array")
