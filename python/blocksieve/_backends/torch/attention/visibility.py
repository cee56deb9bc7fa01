"""Every rule but the mask: lengths, causality, window, sink and local. They match src/core/range.hpp."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from blocksieve._backends.torch.attention.problem import CHUNK, Problem

# Farther than any two tokens of a sequence lie apart, and small enough that a few such terms add up in 32 bits.
UNBOUNDED = 1 << 26


class Visibility(NamedTuple):
    """A query sees the keys in [begin, end), but for those in [gap_begin, gap_end).

    Each is int32 [tiles, queries], or [tiles, 1] where a tile's queries agree, or None where no rule sets it.
    """

    begin: Tensor | None
    end: Tensor
    gap_begin: Tensor | None
    gap_end: Tensor | None
    chunk_lengths: Tensor | None  # [tiles, 1, chunks]: of each chunk, only the first so many keys are seen

    def of_tiles(self, tiles: slice) -> Visibility:
        begin, _, gap_begin, gap_end, chunk_lengths = (None if bound is None else bound[tiles] for bound in self)
        return Visibility(begin, self.end[tiles], gap_begin, gap_end, chunk_lengths)

    def sees(self, keys: Tensor) -> Tensor:
        """From keys [tiles, keys], bool [tiles, queries or 1, keys]."""
        keys = keys[:, None]
        visible = keys < self.end[..., None]
        if self.begin is not None:
            visible = visible & (keys >= self.begin[..., None])
        if self.gap_begin is not None and self.gap_end is not None:
            visible = visible & ((keys < self.gap_begin[..., None]) | (keys >= self.gap_end[..., None]))
        if self.chunk_lengths is not None:
            visible = visible & (keys % CHUNK < lengths_at(self.chunk_lengths, keys))
        return visible


def lengths_at(chunk_lengths: Tensor, keys: Tensor) -> Tensor:
    """Of the chunks that hold keys [tiles or 1, 1, keys]. A key past the end, which no query sees, gets the last's."""
    chunks = (keys // CHUNK).clamp(max=chunk_lengths.shape[2] - 1).long()
    return chunk_lengths.gather(2, chunks.expand(len(chunk_lengths), -1, -1))


def visibility_of(problem: Problem, heads: Tensor, tiles: Tensor, rows: Tensor) -> Visibility:
    """Of these rows of each tile. A row past the end of its sequence sees what the last query does."""
    rules = problem.rules
    sequences = problem.queries.sequences[tiles, None]
    q_tokens, length = problem.queries.tokens[sequences], problem.keys.lengths[sequences]
    shift = problem.shifts[sequences]
    queries = (problem.queries.first_tokens[tiles, None] + rows).minimum(q_tokens - 1)
    left, right = rules.window[0], 0 if rules.causal else rules.window[1]
    begin = None if left is None else (queries + shift - min(left, UNBOUNDED)).clamp(min=0).int()
    end = (length if right is None else (queries + shift + (min(right, UNBOUNDED) + 1)).minimum(length)).int()
    chunk_lengths = rules.chunk_lengths
    if chunk_lengths is not None:
        kv_heads = heads[:, None] // problem.group
        chunk_lengths = chunk_lengths[sequences % chunk_lengths.shape[0], kv_heads % chunk_lengths.shape[1]]
    if rules.sink is None or rules.local is None:
        return Visibility(begin, end, None, None, chunk_lengths)

    if rules.streaming_block is None:
        unit, local_end = 1, queries + shift + 1
    else:
        block_queries, unit = rules.streaming_block
        past_diagonal = (queries[:, :1] // block_queries + 1) * block_queries + shift
        local_end = ((past_diagonal.clamp(min=0) if rules.causal else length) + (unit - 1)) // unit * unit
    sink, local = (_tokens(reach, heads, unit) for reach in (rules.sink, rules.local))
    return Visibility(begin, end, sink.int(), (local_end - local).int(), chunk_lengths)


def _tokens(reach: Tensor | int, heads: Tensor, unit: int) -> Tensor:
    units = reach[heads].long() if isinstance(reach, Tensor) else torch.full_like(heads, min(reach, UNBOUNDED))
    return (units.clamp(0, UNBOUNDED) * unit).clamp(max=UNBOUNDED)[:, None]
