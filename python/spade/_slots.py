"""The token in each slot of each head. A call only joins its schemes' tables, which are cached."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, Callable

import torch
from torch import Tensor

from spade._places import CACHED_TABLES, Place
from spade._tiling import EMPTY, Tiling, ceil_div, packed_order, real_slots


class Slots:
    """Of one call's queries, or its keys. Empty slots fill a head up to the size of the largest scheme."""

    def __init__(self, tilings: Sequence[Tiling], choices: Sequence[int], real_tokens: int, place: Place) -> None:
        """`choices` has each head's index into `tilings`."""
        unit = math.lcm(*(tiling.volume for tiling in tilings))
        self._size = ceil_div(max(tiling.blocks * tiling.volume for tiling in tilings), unit) * unit
        self._tilings, self._choices, self._real_tokens, self._place = tilings, choices, real_tokens, place
        self._joined: dict[tuple[Any, ...], Tensor] = {}

    def order(self) -> Tensor:
        """int32 [1, heads, slots]."""
        return self._join(_order)

    def counts(self, volume: int) -> Tensor:
        """int32 [1, heads, blocks]: the real tokens of each."""
        return self._join(_counts, self._real_tokens, volume)

    def bounds(self, volume: int) -> Tensor:
        """[2, heads, blocks, 1]: the maximum and the minimum of each block's empty slots, which hold zeros.

        They are float32, because the CPU's autocast refuses to join 16-bit tensors of another dtype than its own.
        """
        return self._join(_bounds, self._real_tokens, volume)

    def _join(self, table_of: Callable[..., Tensor], *details: Any) -> Tensor:
        if (key := (table_of, *details)) not in self._joined:
            tables = [table_of(tiling, self._size, self._place, *details) for tiling in self._tilings]
            self._joined[key] = torch.cat([tables[choice] for choice in self._choices], 1)
        return self._joined[key]


@lru_cache(CACHED_TABLES)
def _order(tiling: Tiling, slots: int, place: Place) -> Tensor:
    table = packed_order(tiling, place)
    return torch.nn.functional.pad(table, (0, slots - len(table)), value=EMPTY)[None, None]


@lru_cache(CACHED_TABLES)
def _counts(tiling: Tiling, slots: int, place: Place, real_tokens: int, volume: int) -> Tensor:
    return real_slots(_order(tiling, slots, place), real_tokens, volume)


@lru_cache(CACHED_TABLES)
def _bounds(tiling: Tiling, slots: int, place: Place, real_tokens: int, volume: int) -> Tensor:
    is_full = (_counts(tiling, slots, place, real_tokens, volume) == volume)[..., None]
    zeros = torch.zeros_like(is_full, dtype=torch.float32)
    return torch.cat([zeros.masked_fill(is_full, -math.inf), zeros.masked_fill(is_full, math.inf)])
