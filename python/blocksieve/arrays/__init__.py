"""The kinds of array that the API takes, behind one interface. A library is imported only once its array is seen."""

from __future__ import annotations

from typing import Any

from blocksieve.arrays.kind import Array, Kind, WrapperError
from blocksieve.arrays.torch_private import is_cast_or_differentiated, is_traced, may_autocast
from blocksieve.arrays.torch_state import is_symbolic, is_tensor, wants_gradient

__all__ = [
    "Array",
    "Kind",
    "WrapperError",
    "check_axes",
    "describe",
    "is_cast_or_differentiated",
    "is_flex_mask",
    "is_symbolic",
    "is_tensor",
    "is_traced",
    "kind_of",
    "may_autocast",
    "type_text",
    "wants_gradient",
]

_kinds: dict[type, Kind] = {}


def kind_of(array: Array, name: str) -> Kind:
    """The kind of the argument called `name`."""
    kind = _kinds.get(type(array))
    if kind is None:
        kind = _kinds[type(array)] = _find_kind(type(array), name)
    return kind


def describe(array: Array, name: str, axes: tuple[str, ...]) -> bytes:
    """The argument called `name` as a blocksieve_tensor, once it is known to have these axes."""
    kind = _kinds.get(type(array)) or kind_of(array, name)
    if array.ndim != len(axes):  # spares nearly every array a call
        check_axes(array, name, axes)
    return kind.describe(array, name)


def check_axes(array: Array, name: str, axes: tuple[str, ...]) -> None:
    if array.ndim != len(axes):
        raise ValueError(f"{name} has shape {list(array.shape)}, expected [{', '.join(axes)}]")


def is_flex_mask(value_type: type[Any]) -> bool:
    """By name, since importing FlexAttention takes a second."""
    return any(base.__name__ == "BlockMask" and base.__module__.startswith("torch.") for base in value_type.__mro__)


def type_text(value_type: type[Any]) -> str:
    """Such as "a list" or "an int", for a message."""
    name = value_type.__name__
    if name == "BlockMask":  # Several libraries have one.
        return "a FlexAttention BlockMask" if is_flex_mask(value_type) else f"a {value_type.__module__}.{name}"
    return f"an {name}" if name.lower().startswith(("a", "e", "i", "o", "nd")) else f"a {name}"


def _find_kind(array_type: type[Any], name: str) -> Kind:
    bases = {(base.__module__.partition(".")[0], base.__name__) for base in array_type.__mro__}
    if ("torch", "Tensor") in bases:
        from blocksieve.arrays.torch_kind import TorchKind

        return TorchKind()
    if ("numpy", "ndarray") in bases:
        from blocksieve.arrays.numpy_kind import MaskedKind, NumpyKind

        return MaskedKind() if ("numpy", "MaskedArray") in bases else NumpyKind()
    if ("cupy", "ndarray") in bases:
        from blocksieve.arrays.cupy_kind import CupyKind

        return CupyKind()
    if ("blocksieve", "GpuArray") in bases:
        from blocksieve.arrays.gpu_kind import GpuArrayKind

        return GpuArrayKind()
    if ("blocksieve", "Outline") in bases:
        from blocksieve.arrays.outline import OutlineKind

        return OutlineKind()
    lists = "a list of integers, " if name == "key_lengths" else ""
    raise TypeError(f"{name} is {type_text(array_type)}, expected {lists}a torch tensor, a NumPy array or a CuPy array")
