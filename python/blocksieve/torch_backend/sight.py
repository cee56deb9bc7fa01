"""The rules that need no memory: lengths, causality, window, sink and local. They match src/core/range.hpp."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from blocksieve.torch_backend.problem import Problem

# Farther than any two tokens of a sequence lie apart, and small enough that a few such terms add up in 32 bits.
UNBOUNDED = 1 << 26


class Sight(NamedTuple):
    """A query sees the keys in [begin, end), but for those in [gap_begin, gap_end).

    Each is int32 [tiles, queries], or [tiles, 1] where a tile's queries agree, or None where no rule sets it.
    """

    begin: Tensor | None
    end: Tensor
    gap_begin: Tensor | None
    gap_end: Tensor | None

    def of_tiles(self, tiles: slice) -> Sight:
        begin, gap_begin, gap_end = (
            None if bound is None else bound[tiles] for bound in (self.begin, self.gap_begin, self.gap_end)
        )
        return Sight(begin, self.end[tiles], gap_begin, gap_end)

    def sees(self, keys: Tensor) -> Tensor:
        """From keys [tiles, keys], bool [tiles, queries or 1, keys]."""
        keys = keys[:, None]
        visible = keys < self.end[..., None]
        if self.begin is not None:
            visible = visible & (keys >= self.begin[..., None])
        if self.gap_begin is not None and self.gap_end is not None:
            visible = visible & ((keys < self.gap_begin[..., None]) | (keys >= self.gap_end[..., None]))
        return visible


def sight_of(problem: Problem, heads: Tensor, tiles: Tensor, rows: Tensor) -> Sight:
    """Of these rows of each tile. A row past the end of its sequence sees what the last query does."""
    rules = problem.rules
    sequences = problem.queries.sequences[tiles, None]
    q_tokens, length = problem.queries.tokens[sequences], problem.keys.lengths[sequences]
    shift = problem.shifts[sequences]
    queries = (problem.queries.first_tokens[tiles, None] + rows).minimum(q_tokens - 1)
    left, right = rules.window[0], 0 if rules.causal else rules.window[1]
    begin = None if left is None else (queries + shift - min(left, UNBOUNDED)).clamp(min=0).int()
    end = (length if right is None else (queries + shift + (min(right, UNBOUNDED) + 1)).minimum(length)).int()
    if rules.sink is None or rules.local is None:
        return Sight(begin, end, None, None)

    if rules.streaming_block is None:
        unit, local_end = 1, queries + shift + 1
    else:
        block_queries, unit = rules.streaming_block
        past_diagonal = (queries[:, :1] // block_queries + 1) * block_queries + shift
        local_end = ((past_diagonal.clamp(min=0) if rules.causal else length) + (unit - 1)) // unit * unit
    sink, local = (_tokens(reach, heads, unit) for reach in (rules.sink, rules.local))
    return Sight(begin, end, sink.int(), (local_end - local).int())


def _tokens(reach: Tensor | int, heads: Tensor, unit: int) -> Tensor:
    units = reach[heads].long() if isinstance(reach, Tensor) else torch.full_like(heads, min(reach, UNBOUNDED))
    return (units.clamp(0, UNBOUNDED) * unit).clamp(max=UNBOUNDED)[:, None]
