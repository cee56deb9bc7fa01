"""Counts of query-key pairs: the unit of density and of work."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray


def block_pairs(q_tokens: int, kv_tokens: int, block: tuple[int, int], causal: bool) -> NDArray[np.int64]:
    """[q_blocks, kv_blocks]: the visible pairs in each block. Blocks at an end or on the diagonal have fewer."""
    q_edges = np.append(np.arange(0, q_tokens, block[0], dtype=np.int64), q_tokens)
    kv_edges = np.append(np.arange(0, kv_tokens, block[1], dtype=np.int64), kv_tokens)
    if not causal:
        return np.outer(np.diff(q_edges), np.diff(kv_edges))
    # The visible pairs above and to the right of a block's corner form a triangle with this side.
    side = np.maximum(q_edges[:, None] + (kv_tokens - q_tokens) - kv_edges, 0)
    return np.asarray(-np.diff(np.diff(side * (side + 1) // 2, axis=0), axis=1))


def kept_share(blocks: NDArray[np.bool_], pairs: NDArray[np.int64]) -> float:
    """The share of the visible pairs that bool [batch, heads, q_blocks, kv_blocks] keeps."""
    kept = (blocks.sum(axis=(0, 1), dtype=np.int32) * pairs).sum()
    return float(kept / (pairs.sum() * blocks.shape[0] * blocks.shape[1]))


def dense_flops(q_shape: tuple[int, ...], kv_tokens: int, causal: bool) -> int:
    """Of a forward pass with no mask: 4 x dim for each visible pair."""
    batch, heads, q_tokens, dim = q_shape
    return 4 * dim * batch * heads * int(block_pairs(q_tokens, kv_tokens, (q_tokens, kv_tokens), causal).sum())
