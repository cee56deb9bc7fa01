"""Chooses the blocks of a video by the rules of src/select/rules.hpp."""

from __future__ import annotations

import torch
from torch import Tensor

from blocksieve._native import WORD_BITS
from blocksieve._video_options import BLOCK
from blocksieve.torch_backend.bits import pack_blocks
from blocksieve.torch_backend.selection import _LARGEST_SCORE, _block_means, _Choice
from blocksieve.torch_backend.tiling import ceil_div, row_slices

BLOCK_QUERIES, BLOCK_KEYS = BLOCK


def choose_blocks(
    q: Tensor, k: Tensor, grid: range, key_lengths: Tensor | None, scale: float, share: float | Tensor, by_top_p: bool
) -> Tensor:
    """The words of a mask [batch, heads, q_blocks, kv_blocks], from q and k in their orders."""
    batch, heads, tokens, _ = q.shape
    q_blocks, kv_blocks = ceil_div(tokens, BLOCK_QUERIES), ceil_div(tokens, BLOCK_KEYS)
    bits = q.new_empty((batch, heads, q_blocks, ceil_div(kv_blocks, WORD_BITS)), dtype=torch.int32)
    if bits.numel() == 0:
        return bits
    (q_means, _), (k_means, keys) = _block_means(q, BLOCK_QUERIES, None), _block_means(k, BLOCK_KEYS, key_lengths)
    q_means, k_means, keys = q_means.to(q.dtype).float(), k_means.to(q.dtype).float(), keys[:, None, None]
    is_rival = _is_in_grid(grid, BLOCK_KEYS, q) & (keys == BLOCK_KEYS)
    may_skip = _is_in_grid(grid, BLOCK_QUERIES, q)[:, None]
    short_blocks = (keys.float() / BLOCK_KEYS).log()
    # This back end waits for the device in any case.
    shares = share.nan_to_num(0).clamp(0, 1).tolist() if isinstance(share, Tensor) else [share] * heads
    for head, head_share in enumerate(shares):
        its_keys = k_means[:, head // (heads // k.shape[1]), None]
        for rows in row_slices(q_blocks, batch * kv_blocks):
            scores = (q_means[:, head, None, rows] @ its_keys.mT) * scale + short_blocks
            scores = scores.nan_to_num(-_LARGEST_SCORE).clamp(-_LARGEST_SCORE, _LARGEST_SCORE)
            is_pinned = (keys > 0) & ~(is_rival & may_skip[rows])
            is_kept = _Choice(scores, keys > 0, is_pinned, head_share, by_top_p).best(scores)
            bits[:, head, rows] = pack_blocks(is_kept[:, 0])
    return bits


def _is_in_grid(grid: range, size: int, q: Tensor) -> Tensor:
    """Which blocks of this size hold no other token."""
    firsts = torch.arange(0, q.shape[2], size, device=q.device)
    return (firsts >= grid.start) & ((firsts + size).clamp(max=q.shape[2]) <= grid.stop)
