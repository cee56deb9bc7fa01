"""Python values that several functions take, checked for their kind. The native core checks the rest."""

from __future__ import annotations

import numbers
from collections.abc import Sequence

import numpy as np

from blocksieve import _native
from blocksieve.arrays import Array, Kind, describe

Q_AXES = ("batch", "heads", "q_tokens", "dim")
KV_AXES = ("batch", "kv_heads", "kv_tokens", "dim")


def real(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} is {value!r}, expected a number")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is beyond the range of a float, expected a finite number") from None


def integer(value: object, name: str, lowest: int, highest: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, numbers.Integral)):
        raise TypeError(f"{name} is {value!r}, expected an integer")
    if not lowest <= int(value) <= highest:
        raise ValueError(f"{name} is {value}, expected {lowest} to {highest}")
    return int(value)


def flag(value: object, name: str) -> bool:
    if not isinstance(value, (int, np.bool_)):
        raise TypeError(f"{name} is {value!r}, expected True or False")
    return bool(value)


def block_size(block: Sequence[int]) -> tuple[int, int]:
    if not isinstance(block, (tuple, list)) or len(block) != 2:
        raise TypeError(f"block is {block!r}, expected a pair (queries, keys)")
    queries, keys = (integer(side, "a side of block", _native.BLOCK_UNIT, _native.MAX_TOKENS) for side in block)
    return queries, keys


def block_count(kv_blocks: object) -> int:
    return integer(kv_blocks, "kv_blocks", 0, _native.MAX_TOKENS // _native.BLOCK_UNIT)


def check_tokens(array: Array, name: str) -> None:
    """The core checks this too, but only after a result of that size has been allocated."""
    if array.shape[2] > _native.MAX_TOKENS:
        raise ValueError(f"{name} has {array.shape[2]} tokens, expected at most {_native.MAX_TOKENS}")


def scale_fields(scale: float | None) -> tuple[float, bool]:
    return (0.0, False) if scale is None else (real(scale, "scale"), True)


def length_list(key_lengths: Sequence[int], k: Array) -> list[int]:
    return [integer(length, f"key_lengths[{i}]", 0, k.shape[2]) for i, length in enumerate(key_lengths)]


def key_lengths_field(key_lengths: Array | Sequence[int] | None, kind: Kind, k: Array) -> tuple[bytes, Array]:
    """The lengths as a blocksieve_tensor, and the array that the caller holds until the call has been queued."""
    if key_lengths is None:
        return _native.ABSENT, None
    if isinstance(key_lengths, (list, tuple)):
        if kind.is_capturing(k):  # A replay would copy from host memory that is long gone.
            raise ValueError("key_lengths is a list, expected an array on the GPU while a CUDA graph is captured")
        key_lengths = kind.from_numpy(k, np.array(length_list(key_lengths, k), np.int64))
    return describe(key_lengths, "key_lengths", ("batch",)), key_lengths
