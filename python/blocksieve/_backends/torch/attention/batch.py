"""Tiles that visit about as many chunks, and so form one dense problem."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from blocksieve._backends.torch.attention.modifiers import Bias, Lots
from blocksieve._backends.torch.attention.problem import CHUNK
from blocksieve._backends.torch.attention.visibility import Visibility
from blocksieve._backends.torch.common.tiling import ceil_div, slices

# torch's fused kernels put the batch on an axis of their grid that ends at 65,535.
_MOST_TILES = 1 << 15


@dataclass(frozen=True)
class Batch:
    """A short list is padded with repeats of its last chunk, whose first key is then one that no query sees."""

    tiles: Tensor  # [tiles], into the tiles of q
    chunks: Tensor  # [tiles, width], into the chunks of k and v
    first_keys: Tensor  # int32, like chunks: where each lies in its sequence
    visibility: Visibility | None  # None: every query sees every key
    bias: Bias | None
    lots: Lots | None

    @property
    def keys(self) -> int:
        return self.chunks.shape[1] * CHUNK

    def split(self, most_tiles: int, wave: int = 1) -> Iterator[Batch]:
        """Into parts of about equal size, and of whole waves if there is room for one."""
        count, most_tiles = len(self.tiles), min(max(most_tiles, 1), _MOST_TILES)
        unit = wave if wave <= most_tiles else 1
        parts = ceil_div(count, most_tiles // unit * unit)
        for part in slices(count, ceil_div(count, parts * unit) * unit):
            visibility = None if self.visibility is None else self.visibility.of_tiles(part)
            bias = None if self.bias is None else self.bias.of_tiles(part)
            lots = None if self.lots is None else self.lots.of_tiles(part)
            yield Batch(self.tiles[part], self.chunks[part], self.first_keys[part], visibility, bias, lots)

    def pieces(self, most_keys: int) -> Iterator[Batch]:
        """The same tiles, with a part of their chunks each time."""
        for part in slices(self.chunks.shape[1], most_keys // CHUNK):
            yield replace(self, chunks=self.chunks[:, part], first_keys=self.first_keys[:, part])

    def gather(self, chunks: Tensor) -> Tensor:
        """From the chunks of k or v, [tiles, keys, dim]."""
        return chunks.flatten(1).index_select(0, self.chunks.flatten()).view(len(self.tiles), self.keys, -1)

    def visible(self) -> Tensor | None:
        """bool [tiles, queries or 1, keys], or None if all would be true."""
        return None if self.visibility is None else self.visibility.sees(self.key_indices())

    def kept(self) -> Tensor | None:
        """bool [tiles, queries, keys], or None without dropout."""
        return None if self.lots is None else self.lots.keeps(self.key_indices())

    def key_indices(self) -> Tensor:
        """int32 [tiles, keys]: where each key lies in its sequence."""
        offsets = torch.arange(CHUNK, dtype=torch.int32, device=self.tiles.device)
        return (self.first_keys[..., None] + offsets).flatten(1)
