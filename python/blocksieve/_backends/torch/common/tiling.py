"""Cuts sequences into tiles of equal size, so that one index names any tile of any head and sequence."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from torch import Tensor

# The most blocks of a mask that are held unpacked at once.
SLICE_BLOCKS = 1 << 22


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


def slices(count: int, size: int) -> Iterator[slice]:
    """Covers range(count) in steps of `size`, or of 1 if that is 0."""
    size = max(size, 1)
    return (slice(first, min(first + size, count)) for first in range(0, count, size))


def row_slices(rows: int, blocks_per_row: int) -> Iterator[slice]:
    return slices(rows, SLICE_BLOCKS // max(blocks_per_row, 1))


class Tiling:
    """The queries or the keys of a problem. Each sequence starts a new tile, and zeros fill its last one.

    Values on the device are clamped as in src/core/sequence.hpp. Only packed sequences wait for the device.
    """

    def __init__(
        self, tensor: Tensor, size: int, lengths: Tensor | None = None, starts: Tensor | None = None, longest: int = 0
    ) -> None:
        batch, _, tokens, _ = tensor.shape
        self.size = size
        self.longest = tokens if starts is None else min(longest, tokens)
        self._starts = None if starts is None else starts.long().clamp(0, tokens)
        self._has_lengths = lengths is not None
        # For each sequence:
        if self._starts is None:
            self.tokens = torch.full((batch,), tokens, device=tensor.device)
        else:
            self.tokens = self._starts.diff().clamp(0, self.longest)
        self.lengths = self.tokens if lengths is None else lengths.long().clamp(min=0).minimum(self.tokens)
        tiles = (self.tokens + (size - 1)) // size
        self.first_tiles = tiles.cumsum(0) - tiles
        self.count = batch * ceil_div(tokens, size) if starts is None else int(tiles.sum())
        # For each tile:
        self.sequences = torch.repeat_interleave(tiles, output_size=self.count) if self.count else tiles[:0]
        self.first_tokens = (torch.arange(self.count, device=tensor.device) - self.first_tiles[self.sequences]) * size

    def cut(self, tensor: Tensor) -> Tensor:
        """[batch, heads, tokens, dim] to a new [heads * count, size, dim]. Tokens past a length become zeros."""
        batch, heads, tokens, dim = tensor.shape
        if self._starts is None:
            # On a GPU this is faster than copying into a slice.
            padding = tensor.new_zeros((heads, batch, -tokens % self.size, dim))
            tiles = torch.cat([tensor.transpose(0, 1), padding], 2).contiguous()
        else:
            tiles = tensor[0].index_select(1, self._places(self._starts).clamp(max=tokens - 1)).contiguous()
        if self._starts is not None or self._has_lengths:
            tiles.view(heads, -1, dim).masked_fill_(~self._is_readable()[:, None], 0)
        return tiles.view(-1, self.size, dim)

    def join(self, tiles: Tensor, tensor: Tensor) -> None:
        """The reverse of `cut`, into `tensor`. Tokens of no sequence are left as they are."""
        batch, heads, tokens, dim = tensor.shape
        by_head = tiles.view(heads, batch, -1, dim)
        if self._starts is None:
            tensor.copy_(by_head[:, :, :tokens].transpose(0, 1))
        else:
            real = self._is_readable().nonzero()[:, 0]
            tensor[0][:, self._places(self._starts)[real]] = by_head[:, 0].index_select(1, real).to(tensor.dtype)

    def _positions(self) -> Tensor:
        return self.first_tokens[:, None] + torch.arange(self.size, device=self.tokens.device)

    def _places(self, starts: Tensor) -> Tensor:
        return (self._positions() + starts[self.sequences, None]).flatten()

    def _is_readable(self) -> Tensor:
        return (self._positions() < self.lengths[self.sequences, None]).flatten()
