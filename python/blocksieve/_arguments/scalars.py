"""Python values that several functions take, checked for their kind. The native core checks the rest."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np

from blocksieve._abi import header
from blocksieve.arrays import Array, is_symbolic, is_tensor

UNBOUNDED = 4 * header.MAX_TOKENS  # farther than any query stands from a key


def real(value: object, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, numbers.Real)):
        raise TypeError(f"{name} is {value!r}, expected a number")
    try:
        return float(value)
    except OverflowError:
        raise ValueError(f"{name} is beyond the range of a float, expected a finite number") from None


def any_integer(value: Any, name: str, wanted: str = "an integer") -> int:
    if type(value) is int:
        return value
    if isinstance(value, (int, numbers.Integral)) and not isinstance(value, bool):
        return int(value)
    if is_symbolic(value):
        return value  # type: ignore[no-any-return]  # int() would freeze it
    raise TypeError(f"{name} is {value!r}, expected {wanted}")


def integer(value: object, name: str, lowest: int, highest: int) -> int:
    number = any_integer(value, name)
    if not lowest <= number <= highest:
        raise ValueError(f"{name} is {number}, expected {lowest} to {highest}")
    return number


def reach(value: object, name: str, other_choices: str = "") -> int:
    """A number of tokens or blocks that may exceed the sequence by any amount."""
    number = any_integer(value, name, f"an integer{other_choices}")
    if number < 0:
        raise ValueError(f"{name} is {number}, expected 0 or more{other_choices}")
    return min(number, UNBOUNDED)


def flag(value: object, name: str) -> bool:
    if not isinstance(value, (int, np.bool_)):
        raise TypeError(f"{name} is {value!r}, expected True or False")
    return bool(value)


def is_array(value: object) -> bool:
    # torch.compile cannot look for an attribute of a symbolic integer, nor in torch 2.4 for one of a tensor.
    return not isinstance(value, (int, np.generic)) and (is_tensor(value) or hasattr(value, "shape"))


def block_size(block: Sequence[int], name: str = "block") -> tuple[int, int]:
    if not isinstance(block, (tuple, list)) or len(block) != 2:
        raise TypeError(f"{name} is {block!r}, expected a pair (queries, keys)")
    (queries, keys), least, most = block, header.BLOCK_UNIT, header.MAX_TOKENS
    if type(queries) is type(keys) is int and least <= queries <= most and least <= keys <= most:
        return queries, keys  # Hosts make a mask in every layer, and the calls below would show.
    name = f"a side of {name}"
    return integer(queries, name, least, most), integer(keys, name, least, most)


def block_count(kv_blocks: object) -> int:
    return integer(kv_blocks, "kv_blocks", 0, header.MAX_TOKENS // header.BLOCK_UNIT)


def check_tokens(array: Array, name: str, most: int = header.MAX_TOKENS) -> None:
    """The core checks this too, but only after a result of that size has been allocated."""
    if array.shape[2] > most:
        raise ValueError(f"{name} has {array.shape[2]} tokens, expected at most {most}")


def length_list(key_lengths: Sequence[int], k: Array) -> list[int]:
    return [integer(length, f"key_lengths[{i}]", 0, k.shape[2]) for i, length in enumerate(key_lengths)]
