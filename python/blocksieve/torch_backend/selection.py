"""Scores blocks by the rules of src/select/rules.hpp, which explains them. Waits for no device."""

from __future__ import annotations

import torch
from torch import Tensor

from blocksieve._native import WORD_BITS
from blocksieve.torch_backend.bits import pack_blocks
from blocksieve.torch_backend.problem import plain_arithmetic
from blocksieve.torch_backend.ranking import Ranking, finite
from blocksieve.torch_backend.tiling import Tiling, ceil_div, row_slices


def select(
    q: Tensor,
    k: Tensor,
    budget: float,
    by_top_p: bool,
    spread: bool,
    block: tuple[int, int],
    causal: bool,
    scale: float | None,
    key_lengths: Tensor | None,
) -> Tensor:
    """The words of a mask [batch, heads, q_blocks, kv_blocks], from checked arguments."""
    batch, heads, q_tokens, dim = q.shape
    kv_tokens = k.shape[2]
    q_blocks, kv_blocks = ceil_div(q_tokens, block[0]), ceil_div(kv_tokens, block[1])
    bits = q.new_empty((batch, heads, q_blocks, ceil_div(kv_blocks, WORD_BITS)), dtype=torch.int32)
    if bits.numel() == 0:
        return bits
    with plain_arithmetic(q.device):
        q_means, _ = block_means(q, block[0], None)
        k_means, keys = block_means(k, block[1], key_lengths)
        k_means = k_means.repeat_interleave(heads // k.shape[1], 1)
        short_blocks = (keys.float() / block[1]).log()[:, None, None]
        first_keys = torch.arange(kv_blocks, device=q.device) * block[1]
        length = keys.sum(1).view(batch, 1, 1, 1)
        for rows in row_slices(q_blocks, batch * heads * kv_blocks):
            first_queries = torch.arange(rows.start, rows.stop, device=q.device)[:, None] * block[0]
            first_end = (first_queries + (kv_tokens - q_tokens + 1)).minimum(length)
            is_candidate = first_keys < ((first_end + (block[0] - 1)).minimum(length) if causal else length)
            is_pinned = is_candidate & (first_keys + block[1] >= first_end) if causal else is_candidate & False
            products = q_means[:, :, rows] @ k_means.mT
            scores = finite(products * (dim**-0.5 if scale is None else scale) + short_blocks)
            ranking = Ranking(scores, is_candidate, is_pinned, budget, by_top_p)
            is_kept = ranking.best(scores)
            if spread and not by_top_p:
                is_own = (first_keys + block[1] > first_queries) & (first_keys < first_queries + block[0])
                bonus = ranking.bonus(scores, is_kept, is_own & (q_tokens == kv_tokens), first_queries // block[0])
                is_kept = ranking.best(scores + bonus)
            bits[:, :, rows] = pack_blocks(is_kept)
    return bits


def block_means(tensor: Tensor, size: int, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """[batch, heads, blocks, dim], and how many tokens each block [batch, blocks] has."""
    batch, heads, tokens, dim = tensor.shape
    tiling = Tiling(tensor, min(size, tokens), lengths)
    counts = (tiling.lengths[tiling.sequences] - tiling.first_tokens).clamp(0, size).view(batch, -1)
    sums = tiling.cut(tensor).sum(1, dtype=torch.float32).view(heads, batch, -1, dim)
    return (sums / counts.clamp(min=1)[..., None]).transpose(0, 1), counts
