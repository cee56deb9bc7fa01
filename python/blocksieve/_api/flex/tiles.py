"""What a mask of FlexAttention lets each tile of 64 x 64 tokens see.

As in FlexAttention's kernels, a pair is visible if its block is listed as full, or is listed as partial and mask_mod
allows it. mask_mod is given the true batch and head even where the lists are shared.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_mask, noop_mask

from blocksieve._abi.header import BLOCK_UNIT as TILE
from blocksieve._api.flex.refusals import refusal
from blocksieve._backends.torch.common.bits import pack_indices, unpack_blocks
from blocksieve._backends.torch.common.tiling import ceil_div

_TILES_AT_ONCE = 1024  # 32 MiB for each int64 that mask_mod computes for a pair


class Tiles:
    """`whole` tiles are all visible, and `mixed` ones need a look at their pairs: bool [b, h, rows, columns]."""

    def __init__(self, flex_mask: Any, batch: int, heads: int, q_tokens: int, kv_tokens: int) -> None:
        self._mask_mod, self._block, self._tokens = flex_mask.mask_mod, flex_mask.BLOCK_SIZE, (q_tokens, kv_tokens)
        _check_shape(flex_mask, batch, heads, q_tokens, kv_tokens)
        full, partial = _listed_blocks(flex_mask, ceil_div(kv_tokens, self._block[1]))
        if self._mask_mod is noop_mask:  # from_kv_blocks may list every block as partial
            full, partial = full | partial, torch.zeros_like(partial)
        elif partial.any():
            # vmap expands its result along an axis that the function does not use.
            corner = self._evaluate(self._mask_mod, batch, heads, 1, partial.device)
            planes = [size if corner.stride(axis) else -1 for axis, size in enumerate((batch, heads))]
            full, partial = full.expand(*planes, -1, -1), partial.expand(*planes, -1, -1)
        self._full, self._partial = full, partial
        self.whole = ~self._overlapping(~full)
        self.mixed = self._overlapping(full | partial) & ~self.whole

    def ends(self, side: int) -> tuple[Tensor, Tensor]:
        """The first and the last token of each tile, of the queries (0) or the keys (1)."""
        first = torch.arange(0, self._tokens[side], TILE, device=self._full.device)
        return first, (first + TILE).clamp(max=self._tokens[side]) - 1

    def mixed_pairs(self) -> Iterator[tuple[tuple[Tensor, ...], Tensor, Tensor, Tensor]]:
        """For n mixed tiles at a time: their places, queries [n, 64, 1], keys [n, 1, 64] and visibility [n, 64, 64].

        A tile at the end of a sequence repeats its last token.
        """
        places, steps = self.mixed.nonzero(), torch.arange(TILE, device=self.mixed.device)
        for start in range(0, len(places), _TILES_AT_ONCE):
            b, h, row, column = at = places[start : start + _TILES_AT_ONCE].unbind(1)
            queries = (TILE * row[:, None] + steps).clamp(max=self._tokens[0] - 1)
            keys = (TILE * column[:, None] + steps).clamp(max=self._tokens[1] - 1)
            yield at, queries[:, :, None], keys[:, None], self._visible(b, h, queries, keys)

    def _visible(self, b: Tensor, h: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        def in_tile(tile: Tensor, _: Tensor, row: Tensor, column: Tensor) -> Any:
            return self._mask_mod(b[tile], h[tile], queries[tile, row], keys[tile, column])

        rows, columns = queries[:, :, None] // self._block[0], keys[:, None] // self._block[1]
        if self._block[0] % TILE == self._block[1] % TILE == 0:  # A tile lies in one block.
            rows, columns = rows[:, :1], columns[:, :, :1]
        blocks = b[:, None, None], h[:, None, None], rows, columns
        full, partial = self._full[blocks], self._partial[blocks]
        if not partial.any():
            return full.expand(-1, TILE, TILE)
        return full | (partial & self._evaluate(in_tile, len(b), 1, TILE, b.device)[:, 0].bool())

    def _overlapping(self, blocks: Tensor) -> Tensor:
        """The tiles that share a pair with any of these blocks."""
        for side, size in enumerate(self._block):
            first, last = (token // size for token in self.ends(side))
            tiles = blocks.index_select(2 + side, first)
            for step in range(1, ceil_div(TILE, size) + 1 if size % TILE else 0):
                tiles |= blocks.index_select(2 + side, torch.minimum(first + step, last))
            blocks = tiles
        return blocks

    @staticmethod
    def _evaluate(mask_mod: Any, batch: int, heads: int, side: int, device: Any) -> Tensor:
        try:
            return create_mask(mask_mod, batch, heads, side, side, device)
        except torch.cuda.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError, TypeError, ValueError, AssertionError) as error:
            cause = str(error).partition("\n")[0]
            raise refusal(f"whose mask_mod raises {type(error).__name__} ({cause})", "one that runs") from error


def _check_shape(flex_mask: Any, batch: int, heads: int, *tokens: int) -> None:
    if not hasattr(flex_mask, "seq_lengths"):  # torch 2.5 knows the lengths only in whole blocks
        tokens = tuple(ceil_div(count, size) * size for count, size in zip(tokens, flex_mask.BLOCK_SIZE))
    shape = tuple(flex_mask.shape)
    if shape[2:] != tokens or shape[0] not in (1, batch) or shape[1] not in (1, heads):
        raise refusal(f"of shape {list(shape)}", f"[{batch} or 1, {heads} or 1, {tokens[0]}, {tokens[1]}]")
    rows, wanted = flex_mask.kv_indices.shape[2], ceil_div(tokens[0], flex_mask.BLOCK_SIZE[0])
    if rows != wanted:
        raise refusal(f"with {rows} rows of blocks", f"{wanted} for {tokens[0]} queries")


def _listed_blocks(flex_mask: Any, kv_blocks: int) -> tuple[Tensor, Tensor]:
    """The full and the partial ones."""
    partial = unpack_blocks(pack_indices(flex_mask.kv_indices, flex_mask.kv_num_blocks, kv_blocks), kv_blocks)
    full, entries = torch.zeros_like(partial), flex_mask.kv_num_blocks.sum()
    if flex_mask.full_kv_indices is not None:
        full = unpack_blocks(
            pack_indices(flex_mask.full_kv_indices, flex_mask.full_kv_num_blocks, kv_blocks), kv_blocks
        )
        entries = entries + flex_mask.full_kv_num_blocks.sum()
    if entries != (full | partial).count_nonzero():  # FlexAttention would count a repeated block's keys twice.
        raise refusal("that lists a block twice, or one out of range", f"distinct key blocks below {kv_blocks}")
    return full, partial
