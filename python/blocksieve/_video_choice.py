"""VideoChoice: what a call of video_attention chose."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from blocksieve._mask import BlockMask
from blocksieve.arrays import Array, kind_of


@dataclass(frozen=True, eq=False)
class VideoChoice:
    """The orders in which tokens were cut into blocks, and the blocks that were attended exactly.

    Attributes:
        q_order: int32 [batch, heads, tokens], of q's kind and on its device: the query at each place.
        k_order: likewise, [batch, kv_heads, tokens].
        probe: float32 [batch, kv_heads, dim]: the scaled mean query, whose softmax over a block's keys pools them.
        mask: [batch, heads, query blocks, key blocks] of 128 x 64 places.
        grid, grid_start, key_lengths: those of the call.
    """

    q_order: Array
    k_order: Array
    probe: Array
    mask: BlockMask
    grid: tuple[int, int, int]
    grid_start: int
    key_lengths: Array | Sequence[int] | None = None

    def density(self) -> float:
        """The share of the pairs of a query and a visible key that were computed exactly. Waits for the GPU."""
        batch, heads, tokens = self.q_order.shape
        (q_blocks, kv_blocks), (block_queries, block_keys) = self.mask.shape[2:], self.mask.block
        queries = np.minimum(tokens - block_queries * np.arange(q_blocks), block_queries)
        lengths = np.clip(self._host_lengths(), 0, tokens).astype(np.int64)
        keys = np.clip(lengths[:, None] - block_keys * np.arange(kv_blocks), 0, block_keys)
        words = kind_of(self.mask._bits, "mask").to_numpy(self.mask._bits)
        exact_pairs = sum(
            int(queries @ np.unpackbits(words[at].view(np.uint8), 1, kv_blocks, "little") @ keys[at[0]])
            for at in np.ndindex(batch, heads)
        )
        return exact_pairs / max(int(heads * tokens) * int(lengths.sum()), 1)

    def _host_lengths(self) -> Array:
        if self.key_lengths is None:
            return np.full(self.q_order.shape[0], self.q_order.shape[2])
        if isinstance(self.key_lengths, (list, tuple)):
            return np.array(self.key_lengths)
        return kind_of(self.key_lengths, "key_lengths").to_numpy(self.key_lengths)
