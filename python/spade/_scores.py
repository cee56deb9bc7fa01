"""Asks the user's estimator for the scores of each group's blocks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from spade._blocking import Blocked, Summaries
from spade._groups import Group, Side
from spade._places import CACHED_TABLES, Place
from spade._tiling import ceil_div

_HEAD_STEP = 64  # Calls with any number of heads up to this share their tables.


def estimate_scores(blocked: Blocked, groups: Sequence[Group]) -> Iterator[Tensor]:
    """[1, heads, query blocks, key blocks] for each group of a batch, made only once the one before has been taken."""
    queries = _parts(blocked.q_summaries, [group.scheme.queries for group in groups], groups, blocked.place)
    keys = _parts(blocked.k_summaries, [group.scheme.keys for group in groups], groups, blocked.place)
    for group, block_q, block_k in zip(groups, queries, keys):
        yield _checked(group.scheme.config.symbol_inter_estimator(block_q, block_k), group, blocked.place.device)


def _checked(scores: Any, group: Group, device: torch.device) -> Tensor:
    shape = 1, len(group.heads), group.scheme.queries.tiling.blocks, group.scheme.keys.tiling.blocks
    if not isinstance(scores, Tensor):
        raise TypeError(f"symbol_inter_estimator returned {type(scores).__name__}, expected a torch tensor")
    if scores.shape != shape or scores.device != device:
        seen, wanted = f"{list(scores.shape)} on {scores.device}", f"{list(shape)} on {device}"
        raise ValueError(f"symbol_inter_estimator returned {seen}, expected {wanted}")
    return scores


def _parts(
    summaries: Summaries, sides: Sequence[Side], groups: Sequence[Group], place: Place
) -> list[dict[str, Tensor]]:
    """Each group's, by label: [1, heads, blocks, dim]. They are contiguous, and an estimator may write to them."""
    labelled = {label: summaries[sides[0].tiling.volume][name] for label, name in sides[0].summaries.items()}
    parts: list[dict[str, Tensor]] = [{} for _ in groups]
    if not labelled:
        return parts
    _, all_heads, all_blocks, dim = next(iter(labelled.values())).shape
    shapes = [(len(group.heads), side.tiling.blocks) for group, side in zip(groups, sides)]
    tables = [_rows(ceil_div(all_heads, _HEAD_STEP) * _HEAD_STEP, all_blocks, blocks, place) for _, blocks in shapes]
    rows = torch.cat([table[head] for table, group in zip(tables, groups) for head in group.heads])
    sizes = [heads * blocks for heads, blocks in shapes]
    for label, summary in labelled.items():
        pieces = summary.flatten(0, 2).index_select(0, rows).split_with_sizes(sizes)
        for part, piece, shape in zip(parts, pieces, shapes):
            part[label] = piece.view(1, *shape, dim)
    return parts


@lru_cache(CACHED_TABLES)
def _rows(heads: int, all_blocks: int, blocks: int, place: Place) -> tuple[Tensor, ...]:
    """Where each head's first `blocks` are, in a flattened [heads, all_blocks]."""
    rows = torch.arange(heads * all_blocks, dtype=torch.int32, device=place.device)
    return rows.view(heads, all_blocks)[:, :blocks].unbind()
