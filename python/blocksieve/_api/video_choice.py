"""VideoChoice: what a call of video_attention chose."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Callable

import numpy as np

from blocksieve._api.mask import BlockMask, public_mask
from blocksieve._types.video import ChoiceArrays, VideoOptions
from blocksieve.arrays import Array, kind_of


@dataclass(frozen=True, eq=False)
class VideoChoice:
    """The orders in which tokens were cut into blocks, and the blocks that were attended exactly.

    Attributes:
        q_order: int32 [batch, heads, q_tokens], of q's kind and on its device: the query at each place.
        k_order: likewise, [batch, kv_heads, kv_tokens].
        probe: float32 [batch, kv_heads, dim]: the scaled mean query, whose softmax over a block's keys pools them.
        variances: float32 [batch, kv_heads, key blocks]: what each pooled key's score gains, besides its entropy.
        slope, reach: of q's dtype [batch, kv_heads, dim, dim], and float32 [batch, kv_heads]. With
            u = (scale * query - probe) @ slope, each pooled value gains reach * u / sqrt(1 + |u|^2).
        mask: [batch, heads, query blocks, key blocks] of 128 x 64 places.
        grid, grid_start, key_lengths, exact: those of the call.
    """

    q_order: Array
    k_order: Array
    probe: Array
    variances: Array
    slope: Array
    reach: Array
    mask: BlockMask
    grid: tuple[int, int, int] | None
    grid_start: int
    key_lengths: Array | Sequence[int] | None = None
    exact: Sequence[Sequence[int]] | None = None

    def density(self) -> float:
        """The share of the pairs of a query and a visible key that were computed exactly. Waits for the GPU."""
        words = kind_of(self.mask._bits, "mask").to_numpy(self.mask._bits)
        batch, heads, q_blocks, kv_blocks = self.mask.shape
        heads_that_keep = np.zeros((batch, q_blocks, kv_blocks), np.int32)
        for sequence, head in np.ndindex(batch, heads):
            heads_that_keep[sequence] += np.unpackbits(words[sequence, head].view(np.uint8), 1, kv_blocks, "little")
        return float(exact_share(self, heads_that_keep, self._host_lengths().astype(np.int64), np.arange))

    def _host_lengths(self) -> Array:
        if self.key_lengths is None:
            return np.full(self.k_order.shape[0], self.k_order.shape[2])
        if isinstance(self.key_lengths, (list, tuple)):
            return np.array(self.key_lengths)
        return kind_of(self.key_lengths, "key_lengths").to_numpy(self.key_lengths)


def public_choice(
    chosen: ChoiceArrays, options: VideoOptions, exact: Sequence[Sequence[int]] | None = None
) -> VideoChoice:
    """`exact` is as the caller wrote it."""
    arrays, mask = chosen[:-1], public_mask(chosen.mask)
    return VideoChoice(*arrays, mask, options.grid, options.grid_start, options.attention.key_lengths, exact)


def exact_share(choice: VideoChoice, heads_that_keep: Array, lengths: Array, arange: Callable[[int], Array]) -> Array:
    """The density, from counts [batch, q_blocks, kv_blocks] and int64 lengths: NumPy's arrays, or else torch's."""
    _, heads, tokens = choice.q_order.shape
    (q_blocks, kv_blocks), (block_queries, block_keys) = choice.mask.shape[2:], choice.mask.block
    lengths = lengths.clip(0, choice.k_order.shape[2])
    queries = (tokens - block_queries * arange(q_blocks)).clip(0, block_queries)
    keys = (lengths[:, None] - block_keys * arange(kv_blocks)).clip(0, block_keys)
    exact_pairs = ((heads_that_keep * keys[:, None]).sum(2) * queries).sum()
    return exact_pairs / (heads * tokens * lengths.sum()).clip(1)
