"""Scores blocks by the rules of src/select/rules.hpp, which explains them. Waits for no device."""

from __future__ import annotations

import torch
from torch import Tensor

from blocksieve._abi.header import BLOCK_UNIT, WORD_BITS
from blocksieve._backends.torch.attention.rules import Rules
from blocksieve._backends.torch.common.arithmetic import plain_arithmetic
from blocksieve._backends.torch.common.bits import pack_blocks
from blocksieve._backends.torch.common.tiling import Tiling, ceil_div, row_slices
from blocksieve._backends.torch.select.ranking import Ranking, marked
from blocksieve._backends.torch.select.strays import find_strays
from blocksieve._types.options import SelectOptions
from blocksieve._types.tuning import Tuning


def select(q: Tensor, k: Tensor, selection: SelectOptions, rules: Rules, tuning: Tuning) -> Tensor:
    """The words of a mask [batch, heads, q_blocks, kv_blocks], from checked arguments."""
    budget, by_top_p, spread, block, sink, local, dense_queries = selection
    (batch, heads, q_tokens, _), kv_tokens, causal = q.shape, k.shape[2], rules.causal
    q_blocks, kv_blocks = ceil_div(q_tokens, block[0]), ceil_div(kv_tokens, block[1])
    bits = q.new_empty((batch, heads, q_blocks, ceil_div(kv_blocks, WORD_BITS)), dtype=torch.int32)
    if bits.numel() == 0:
        return bits
    with plain_arithmetic(q.device):
        q_means = _query_means(q, block[0])
        k_means, keys = _key_means(k, block[1], rules.key_lengths)
        k_means = k_means.repeat_interleave(heads // k.shape[1], 1)
        short_blocks = (keys.float() / block[1]).log()[:, None, None]
        first_keys = torch.arange(kv_blocks, device=q.device) * block[1]
        length = keys.sum(1).view(batch, 1, 1, 1)
        is_sink = first_keys < (causal if sink is None else sink)
        before_length = length - (kv_tokens - q_tokens)
        real_queries = before_length.masked_fill((before_length <= 0) | (not causal), q_tokens)
        for rows in row_slices(q_blocks, batch * heads * kv_blocks):
            first_queries = torch.arange(rows.start, rows.stop, device=q.device)[:, None] * block[0]
            first_end = (first_queries + (kv_tokens - q_tokens + 1)).minimum(length)
            is_candidate = first_keys < ((first_end + (block[0] - 1)).minimum(length) if causal else length)
            first_dense = first_queries.maximum(real_queries - dense_queries)
            is_dense = first_dense < real_queries.minimum(first_queries + block[0])
            is_pinned = is_candidate & (is_sink | is_dense | (first_keys + block[1] >= first_end) & causal)
            is_local = is_candidate & ~is_pinned & (first_keys + block[1] >= first_end - local) & causal
            products = q_means[:, :, rows] @ k_means.mT
            scores = marked(products * rules.scale + short_blocks)
            ranking = Ranking(
                scores, is_candidate, is_pinned | is_local, budget, by_top_p, is_local.sum(3, keepdim=True)
            )
            is_kept = ranking.best(scores)
            if spread and not by_top_p:
                is_own = (first_keys + block[1] > first_queries) & (first_keys < first_queries + block[0])
                bonus = ranking.bonus(
                    scores, is_kept, is_own & (q_tokens == kv_tokens), first_queries // block[0], tuning
                )
                is_kept = ranking.best(scores + bonus)
            bits[:, :, rows] = pack_blocks(is_kept)
    return bits


def _query_means(q: Tensor, size: int) -> Tensor:
    """float32 [batch, heads, blocks, dim], without strays."""
    batch, heads, tokens, dim = q.shape
    tiling = Tiling(q, min(size, ceil_div(tokens, BLOCK_UNIT) * BLOCK_UNIT))
    tiles = tiling.cut(q)
    is_stray = find_strays(tiles)
    counts = (tokens - tiling.first_tokens).clamp(max=size).repeat(heads)[:, None] - is_stray.sum(1)
    sums = tiles.masked_fill_(is_stray, 0).sum(1, dtype=torch.float32)
    return (sums / counts.clamp(min=1)).view(heads, batch, -1, dim).transpose(0, 1)


def _key_means(tensor: Tensor, size: int, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """[batch, heads, blocks, dim], and how many tokens each block [batch, blocks] has."""
    batch, heads, tokens, dim = tensor.shape
    tiling = Tiling(tensor, min(size, tokens), lengths)
    counts = (tiling.lengths[tiling.sequences] - tiling.first_tokens).clamp(0, size).view(batch, -1)
    sums = tiling.cut(tensor).sum(1, dtype=torch.float32).view(heads, batch, -1, dim)
    return (sums / counts.clamp(min=1)[..., None]).transpose(0, 1), counts
