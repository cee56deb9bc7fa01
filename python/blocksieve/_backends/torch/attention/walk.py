"""Lists the chunks that each tile visits, and sorts the tiles into batches."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from blocksieve._backends.torch.attention.batch import Batch
from blocksieve._backends.torch.attention.modifiers import modifiers_of
from blocksieve._backends.torch.attention.problem import CHUNK, Problem
from blocksieve._backends.torch.attention.visibility import UNBOUNDED, Visibility, lengths_at, visibility_of
from blocksieve._backends.torch.common.bits import unpack_blocks
from blocksieve._backends.torch.common.tiling import ceil_div, row_slices

# A batch's shortest list is at least this share of its longest, which bounds the work that padding wastes.
_SHORTEST_SHARE = 0.8


class _Lists(NamedTuple):
    first_keys: Tensor  # of the visited chunks, tile after tile
    counts: Tensor
    has_edge: Tensor  # whether any query of the tile may miss any key of those chunks


def batches(problem: Problem, heads: slice) -> Iterator[Batch]:
    """Of all tiles of these heads that visit a chunk. Their indices count from the first of the heads."""
    device, per_head = problem.device, problem.queries.count
    rows = torch.arange(problem.queries.size, device=device)
    for part in row_slices((heads.stop - heads.start) * per_head, ceil_div(problem.keys.longest, CHUNK)):
        flat = torch.arange(part.start, part.stop, device=device)
        own_heads, tiles = flat // per_head, flat % per_head
        all_heads = own_heads + heads.start
        lists = _list_chunks(problem, all_heads, tiles)
        list_starts = lists.counts.cumsum(0) - lists.counts
        first_chunks = own_heads // problem.group * problem.keys.count
        first_chunks += problem.keys.first_tiles[problem.queries.sequences[tiles]]

        counts, has_edge = torch.stack([lists.counts, lists.has_edge.long()]).cpu().numpy()
        order = np.lexsort((-counts, has_edge))
        counts, has_edge, device_order = counts[order], has_edge[order], torch.from_numpy(order).to(device)
        for run in _like_runs(counts, has_edge):
            members, width = device_order[run], int(counts[run.start])
            places, last = torch.arange(width, device=device), lists.counts[members, None] - 1
            first_keys = lists.first_keys[list_starts[members, None] + places.minimum(last)]
            chunks = first_chunks[members, None] + first_keys // CHUNK
            its_heads, its_tiles, visibility = all_heads[members], tiles[members], None
            if has_edge[run.start] or counts[run.stop - 1] < width:
                visibility = visibility_of(problem, its_heads, its_tiles, rows)
                first_keys.masked_fill_(places > last, UNBOUNDED)
            yield Batch(
                members + part.start, chunks, first_keys, visibility, *modifiers_of(problem, its_heads, its_tiles, rows)
            )


def _like_runs(counts: NDArray[np.int64], has_edge: NDArray[np.int64]) -> Iterator[slice]:
    """Tiles with no edge come first, and counts fall within each kind. Empty lists are left out."""
    plain = int(np.count_nonzero(has_edge == 0))
    for first, end in (0, plain), (plain, len(counts)):
        while first < end and counts[first] > 0:
            members = int(np.count_nonzero(counts[first:end] >= _SHORTEST_SHARE * counts[first]))
            yield slice(first, first + members)
            first += members


def _list_chunks(problem: Problem, heads: Tensor, tiles: Tensor) -> _Lists:
    # Every bound rises from query to query, so a tile's first and last tell all.
    visibility = visibility_of(
        problem, heads, tiles, torch.arange(2, device=problem.device) * (problem.queries.size - 1)
    )
    spans = _reached_spans(visibility)
    if problem.rules.bits is None:
        first_keys, is_visited = _enumerate(spans)
    else:
        first_keys = torch.arange(0, problem.keys.longest, CHUNK, dtype=torch.int32, device=problem.device)[None]
        is_reached = reduce(operator.or_, ((first_keys >= begin) & (first_keys < end) for begin, end in spans))
        is_visited = is_reached & _mask_rows(problem, problem.rules.bits, heads, tiles)[:, : first_keys.shape[1]]
    has_edge = (is_visited & _is_edge(visibility, first_keys)).any(1)
    return _Lists(first_keys.expand_as(is_visited)[is_visited], is_visited.sum(1, dtype=torch.int32).long(), has_edge)


def _reached_spans(visibility: Visibility) -> list[tuple[Tensor, Tensor]]:
    """The keys that any query of a tile sees: disjoint spans of whole chunks, before the gap and after it."""
    end = visibility.end[:, -1:]
    begin = torch.zeros_like(end) if visibility.begin is None else visibility.begin[:, :1]
    if visibility.gap_begin is None or visibility.gap_end is None:
        return [_whole_chunks(begin, end)]
    sink = _whole_chunks(begin, end.minimum(visibility.gap_begin))
    return [sink, _whole_chunks(begin.maximum(visibility.gap_end[:, :1]).maximum(sink[1]), end)]


def _whole_chunks(begin: Tensor, end: Tensor) -> tuple[Tensor, Tensor]:
    has_keys = begin < end
    return (begin & -CHUNK) * has_keys, ((end + (CHUNK - 1)) & -CHUNK) * has_keys


def _enumerate(spans: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """The first keys of the spans' chunks, and which of them are real. A window then costs its width alone."""
    first_keys, is_real = [], []
    for begin, end in spans:
        first_keys.append(begin + torch.arange(0, int((end - begin).max()), CHUNK, dtype=end.dtype, device=end.device))
        is_real.append(first_keys[-1] < end)
    return torch.cat(first_keys, 1), torch.cat(is_real, 1)


def _mask_rows(problem: Problem, bits: Tensor, heads: Tensor, tiles: Tensor) -> Tensor:
    """bool [tiles, chunks], for at least as many chunks as the longest sequence has."""
    block_queries, block_keys = problem.rules.block
    sequences, q_blocks = problem.queries.sequences[tiles], problem.queries.first_tokens[tiles] // block_queries
    words = bits[sequences % bits.shape[0], heads % bits.shape[1], q_blocks]
    blocks = unpack_blocks(words, problem.rules.kv_blocks)
    # A block may be far longer than the sequence.
    return blocks[..., None].expand(-1, -1, ceil_div(min(block_keys, problem.keys.longest), CHUNK)).flatten(1)


def _is_edge(visibility: Visibility, first_keys: Tensor) -> Tensor:
    is_edge = first_keys > visibility.end[:, :1] - CHUNK
    if visibility.begin is not None:
        is_edge |= first_keys < visibility.begin[:, -1:]
    if visibility.gap_begin is not None and visibility.gap_end is not None:
        gap_end = visibility.gap_end[:, -1:]
        is_edge |= (
            (first_keys > visibility.gap_begin - CHUNK) & (first_keys < gap_end) & (visibility.gap_begin < gap_end)
        )
    if visibility.chunk_lengths is not None:
        is_edge |= lengths_at(visibility.chunk_lengths, first_keys[:, None])[:, 0] < CHUNK
    return is_edge
