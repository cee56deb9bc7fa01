"""Chooses the blocks of a video by the rules of src/select/rules.hpp, which explains them."""

from __future__ import annotations

import torch
from torch import Tensor

from blocksieve._native import WORD_BITS
from blocksieve._video_options import BLOCK
from blocksieve.torch_backend.bits import pack_blocks
from blocksieve.torch_backend.ranking import Ranking, marked
from blocksieve.torch_backend.selection import query_means
from blocksieve.torch_backend.tiling import ceil_div, row_slices
from blocksieve.torch_backend.video_pooling import Pooling

BLOCK_QUERIES, BLOCK_KEYS = BLOCK
_LEAST_SPREAD = 1e-12
_OWN_BONUS = 1024


def own_blocks(q_order: Tensor, k_order: Tensor) -> Tensor:
    """[batch, heads, q_blocks, 128]: the block of the key that is the same token as each query."""
    tokens = q_order.shape[2]
    places = torch.arange(ceil_div(tokens, BLOCK_QUERIES) * BLOCK_QUERIES, device=q_order.device)
    queries = q_order[:, :, places.clamp(max=tokens - 1)].long()
    key_places = k_order.argsort(dim=2).repeat_interleave(q_order.shape[1] // max(k_order.shape[1], 1), 1)
    return torch.unflatten(
        key_places.gather(2, queries) // BLOCK_KEYS, 2, (len(places) // BLOCK_QUERIES, BLOCK_QUERIES)
    )


def choose_blocks(
    q: Tensor,
    pooling: Pooling,
    v: Tensor,
    own: Tensor,
    grid: range,
    scale: float,
    share: float | Tensor,
    by_top_p: bool,
) -> Tensor:
    """The words of a mask [batch, heads, q_blocks, kv_blocks], from q and v in their orders."""
    batch, heads, q_blocks, _ = own.shape
    _, kv_heads, kv_blocks, _ = pooling.keys.shape
    bits = q.new_empty((batch, heads, q_blocks, ceil_div(kv_blocks, WORD_BITS)), dtype=torch.int32)
    if bits.numel() == 0:
        return bits
    q_means = query_means(q, BLOCK_QUERIES).to(q.dtype).float()
    key_counts = pooling.key_counts[:, :, None]
    is_candidate, is_rival = key_counts > 0, (key_counts == BLOCK_KEYS) & _is_in_grid(grid, BLOCK_KEYS, q)
    may_skip = _is_in_grid(grid, BLOCK_QUERIES, q)[:, None]
    spread_bonus = 2 * (pooling.spreads() + _LEAST_SPREAD).log()
    biases = pooling.bias + (0 * pooling.pool(v)).sum(3)  # NaN where a value is not finite
    for head in range(heads):
        head_share = share[head] if isinstance(share, Tensor) else share
        kv_head = head // (heads // kv_heads)
        keys, bias = pooling.keys[:, kv_head, None], biases[:, kv_head, None, None]
        for rows in row_slices(q_blocks, batch * kv_blocks):
            scores = marked((q_means[:, head, None, rows] @ keys.mT) * scale + bias)
            is_own = torch.zeros_like(scores, dtype=torch.bool).scatter_(3, own[:, head, None, rows], True)
            ranking = Ranking(scores, is_candidate, is_candidate & ~(is_rival & may_skip[rows]), head_share, by_top_p)
            if by_top_p:
                is_kept = ranking.best(scores) | (is_own & is_candidate)
            else:
                is_kept = ranking.best(marked(scores + spread_bonus[:, kv_head, None, None] + _OWN_BONUS * is_own))
            bits[:, head, rows] = pack_blocks(is_kept[:, 0])
    return bits


def _is_in_grid(grid: range, size: int, q: Tensor) -> Tensor:
    """Which blocks of this size hold no other token."""
    firsts = torch.arange(0, q.shape[2], size, device=q.device)
    return (firsts >= grid.start) & ((firsts + size).clamp(max=q.shape[2]) <= grid.stop)
