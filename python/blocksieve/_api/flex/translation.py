"""Finds the whole blocks, and the causal diagonal if any, that let exactly the same pairs see each other."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from blocksieve._abi.header import BLOCK_UNIT as TILE
from blocksieve._api.flex.refusals import refusal
from blocksieve._api.flex.tiles import Tiles
from blocksieve._api.mask import BlockMask
from blocksieve._backends.torch.common.tiling import ceil_div

_BLOCKS = (128, 128), (128, 64), (64, 64)  # fastest first


class Translation(NamedTuple):
    mask: BlockMask
    diagonal: int | None  # Query i sees no key past i + diagonal. The mask has no blocks for keys that none then sees.


def translate(flex_mask: Any, batch: int, heads: int, q_tokens: int, kv_tokens: int) -> Translation:
    tiles = Tiles(flex_mask, batch, heads, q_tokens, kv_tokens)
    # One that hides nothing, ours from the bottom right, and FlexAttention's usual one from the top left.
    on, off_below = _demands(tiles, list(dict.fromkeys((kv_tokens, kv_tokens - q_tokens, 0))))
    for diagonal, off in off_below.items():
        columns = ceil_div(min(kv_tokens, q_tokens + diagonal), TILE)
        for block in _BLOCKS:
            blocks = _in_blocks(on[..., :columns], block)
            if not (blocks & _in_blocks(off[..., :columns], block)).any():
                return Translation(BlockMask.from_dense(blocks, block), None if diagonal == kv_tokens else diagonal)
    raise refusal(
        "that hides part of a block",
        "one that whole blocks of 64 x 64 tokens describe, with or without causality: keep flex_attention for this one",
    )


def _demands(tiles: Tiles, diagonals: list[int]) -> tuple[Tensor, dict[int, Tensor]]:
    """The tiles that have a visible pair; and for each diagonal that hides none, those with a hidden pair below it."""
    (first_query, last_query), (first_key, last_key) = tiles.ends(0), tiles.ends(1)
    on, empty = tiles.whole.clone(), ~(tiles.whole | tiles.mixed)
    off = {diagonal: empty & (first_key <= last_query[:, None] + diagonal) for diagonal in diagonals}
    hides = {diagonal: (on & (last_key > first_query[:, None] + diagonal)).any() for diagonal in diagonals}
    for at, queries, keys, visible in tiles.mixed_pairs():
        on[at] = visible.flatten(1).any(1)
        for diagonal in diagonals:
            below = keys <= queries + diagonal
            off[diagonal][at] = (below & ~visible).flatten(1).any(1)
            hides[diagonal] |= (visible & ~below).any()
    return on, {diagonal: off[diagonal] for diagonal in diagonals if not hides[diagonal]}


def _in_blocks(tiles: Tensor, block: tuple[int, int]) -> Tensor:
    """The blocks that hold any of these tiles."""
    rows, columns = block[0] // TILE, block[1] // TILE
    padded = torch.nn.functional.pad(tiles, (0, -tiles.shape[3] % columns, 0, -tiles.shape[2] % rows))
    batch, heads, height, width = padded.shape
    return padded.reshape(batch, heads, height // rows, rows, width // columns, columns).any(5).any(3)
