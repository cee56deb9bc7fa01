"""The axes of the arguments, as messages name them, and the shapes that follow from one another."""

from __future__ import annotations

from collections.abc import Sequence

from blocksieve._abi import header
from blocksieve.arrays import Array

Q_AXES = ("batch", "heads", "q_tokens", "dim")
KV_AXES = ("batch", "kv_heads", "kv_tokens", "dim")
ROW_AXES = ("batch or 1", "heads or 1", "q_blocks")
BLOCK_AXES = (*ROW_AXES, "kv_blocks")
LIST_AXES = (*ROW_AXES, "entries")


def bits_shape(mask_shape: Sequence[int]) -> tuple[int, ...]:
    return mask_shape[0], mask_shape[1], mask_shape[2], (mask_shape[3] + header.WORD_BITS - 1) // header.WORD_BITS


def mask_shape(q: Array, k: Array, block: Sequence[int]) -> tuple[int, int, int, int]:
    return q.shape[0], q.shape[1], (q.shape[2] + block[0] - 1) // block[0], (k.shape[2] + block[1] - 1) // block[1]


def batch_view(packed: Array) -> Array:
    """[total, heads, dim] as [1, heads, total, dim]."""
    return packed.swapaxes(0, 1)[None]
