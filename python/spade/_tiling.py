"""A grid cut into 3D blocks, with its text behind it, as tables of the token in each slot."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from spade._places import CACHED_TABLES, Place

EMPTY = -1


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def block_counts(grid: Sequence[int], block: Sequence[int]) -> list[int]:
    return [ceil_div(size, side) for size, side in zip(grid, block)]


@lru_cache(CACHED_TABLES)  # A call asks dozens of times.
def _total_blocks(grid: tuple[int, ...], block: tuple[int, ...], text: int) -> int:
    return math.prod(block_counts(grid, block)) + ceil_div(text, math.prod(block))


class Tiling(NamedTuple):
    grid: tuple[int, ...]
    block: tuple[int, ...]
    text: int

    @classmethod
    def of(cls, grid: Sequence[int], block: Sequence[int], text: int | None = None) -> Tiling:
        for sizes, name in (grid, "seqlen3d"), (block, "the block shape"):
            if len(sizes) != 3 or min(sizes) < 1:
                raise ValueError(f"{name} is {sizes!r}, expected three positive sizes (frames, height, width)")
        if text is not None and text < 0:
            raise ValueError(f"the text length is {text}, expected 0 or more")
        return cls(tuple(grid), tuple(block), text or 0)

    @property
    def volume(self) -> int:
        return math.prod(self.block)

    @property
    def video_tokens(self) -> int:
        return math.prod(self.grid)

    @property
    def tokens(self) -> int:
        return self.video_tokens + self.text

    @property
    def video_blocks(self) -> int:
        return _total_blocks(self.grid, self.block, 0)

    @property
    def blocks(self) -> int:
        return _total_blocks(self.grid, self.block, self.text)

    def blocks_up_to(self, real_tokens: int) -> int:
        """How many blocks hold the video, and the text that comes before this token."""
        return _total_blocks(self.grid, self.block, real_tokens - self.video_tokens)


def slot_table(tiling: Tiling) -> Tensor:
    """int32 [blocks, volume], on the CPU. A slot outside the grid, or past the text, is EMPTY."""
    tokens = torch.arange(tiling.tokens, dtype=torch.int32, device="cpu")
    counts = block_counts(tiling.grid, tiling.block)
    padded = tokens.new_full([count * side for count, side in zip(counts, tiling.block)], EMPTY)
    padded[tuple(map(slice, tiling.grid))] = tokens[: tiling.video_tokens].view(tiling.grid)
    video = padded.view([size for sizes in zip(counts, tiling.block) for size in sizes]).permute(0, 2, 4, 1, 3, 5)
    past_text = tokens.new_full((-tiling.text % tiling.volume,), EMPTY)
    return torch.cat([video.flatten(), tokens[tiling.video_tokens :], past_text]).view(-1, tiling.volume)


@lru_cache(CACHED_TABLES)
def packed_order(tiling: Tiling, place: Place) -> Tensor:
    """int32 [slots]. Each block's tokens come first and its empty slots last, so that a length hides those."""
    table = slot_table(tiling)
    return table.gather(1, (table == EMPTY).byte().argsort(dim=1, stable=True)).flatten().to(place.device)


def real_slots(order: Tensor, real_tokens: int, block: int) -> Tensor:
    """From [..., slots], int32 [..., blocks]: how many slots of each block hold a token below `real_tokens`."""
    is_real = (order != EMPTY) & (order < real_tokens)
    return torch.unflatten(is_real, -1, (-1, block)).sum(-1, dtype=torch.int32)
