"""Chooses blocks by the rules of src/select/rules.hpp and spread.hpp, which explain them. Waits for no device."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from blocksieve._native import WORD_BITS
from blocksieve.torch_backend.bits import pack_blocks
from blocksieve.torch_backend.problem import plain_arithmetic
from blocksieve.torch_backend.tiling import Tiling, ceil_div, row_slices

_LARGEST_SCORE = 1e38
_ATTENTION_OF_BEST = 2.0**31
_BONUS = 64
_STANDS_OUT = 64
_FAINT = 0.15
_COLUMN_STEP = 0x9E3779B9
_ROW_STEP = 0xC13FA9A9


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
        q_means, _ = _block_means(q, block[0], None)
        k_means, keys = _block_means(k, block[1], key_lengths)
        k_means = k_means.repeat_interleave(heads // k.shape[1], 1)
        short_blocks = (keys.float() / block[1]).log()[:, None, None]
        first_keys = torch.arange(kv_blocks, device=q.device) * block[1]
        length = keys.sum(1).view(batch, 1, 1, 1)
        for rows in row_slices(q_blocks, batch * heads * kv_blocks):
            first_queries = torch.arange(rows.start, rows.stop, device=q.device)[:, None] * block[0]
            first_end = (first_queries + (kv_tokens - q_tokens + 1)).minimum(length)
            is_candidate = first_keys < ((first_end + (block[0] - 1)).minimum(length) if causal else length)
            is_pinned = is_candidate & (first_keys + block[1] >= first_end) if causal else is_candidate & False
            scores = (q_means[:, :, rows] @ k_means.mT) * (dim**-0.5 if scale is None else scale) + short_blocks
            scores = scores.nan_to_num(-_LARGEST_SCORE).clamp(-_LARGEST_SCORE, _LARGEST_SCORE)
            choice = _Choice(scores, is_candidate, is_pinned, budget, by_top_p)
            is_kept = choice.best(scores)
            if spread and not by_top_p:
                is_own = (first_keys + block[1] > first_queries) & (first_keys < first_queries + block[0])
                bonus = choice.bonus(scores, is_kept, is_own & (q_tokens == kv_tokens), first_queries // block[0])
                is_kept = choice.best(scores + bonus)
            bits[:, :, rows] = pack_blocks(is_kept)
    return bits


def _block_means(tensor: Tensor, size: int, lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    """[batch, heads, blocks, dim], and how many tokens each block [batch, blocks] has."""
    batch, heads, tokens, dim = tensor.shape
    tiling = Tiling(tensor, min(size, tokens), lengths)
    counts = (tiling.lengths[tiling.sequences] - tiling.first_tokens).clamp(0, size).view(batch, -1)
    sums = tiling.cut(tensor).sum(1, dtype=torch.float32).view(heads, batch, -1, dim)
    return (sums / counts.clamp(min=1)[..., None]).transpose(0, 1), counts


class _Choice:
    """Of some rows of a mask. Scores are [batch, heads, rows, kv_blocks], and flags broadcast to that."""

    def __init__(self, scores: Tensor, is_candidate: Tensor, is_pinned: Tensor, budget: float, by_top_p: bool) -> None:
        self._is_candidate, self._is_pinned = is_candidate.expand_as(scores), is_pinned
        self._is_free = self._is_candidate & ~is_pinned
        self._best_score = scores.masked_fill(~is_candidate, -_LARGEST_SCORE).amax(3, keepdim=True)
        relative = (scores - self._best_score).clamp(max=0).exp()
        self._attention = (1 + (relative * _ATTENTION_OF_BEST).long()) * is_candidate
        self._weights = self._attention if by_top_p else self._is_candidate.long()
        total = _row_sums(self._weights)
        # Other devices may have no float64, and may then round a share that ends in a half the other way.
        share = total.to(torch.float64 if total.is_cpu or total.is_cuda else torch.float32) * budget
        target = total if budget == 1 else (share.ceil() if by_top_p else (share + 0.5).floor()).long().clamp(min=1)
        self._wanted = target - _row_sums(self._weights * is_pinned)

    def best(self, scores: Tensor) -> Tensor:
        """The pinned blocks, and the fewest best others that meet the target."""
        order = scores.masked_fill(~self._is_free, -math.inf).argsort(dim=3, descending=True, stable=True)
        weights = (self._weights * self._is_free).gather(3, order)
        is_taken = (weights.cumsum(3) - weights < self._wanted) & (weights > 0)
        return torch.zeros_like(is_taken).scatter_(3, order, is_taken) | self._is_pinned

    def bonus(self, scores: Tensor, is_kept: Tensor, is_own: Tensor, q_blocks: Tensor) -> Tensor:
        """What spreads a density, given the best blocks."""
        is_skipped = self._is_candidate & ~is_kept
        blocks, attention = _row_sums(self._is_candidate), _row_sums(self._attention).float()
        skipped = _row_sums(is_skipped).float()
        background = _row_sums(self._attention * is_skipped) / skipped
        large_share = 4 / (blocks - skipped).clamp(min=64)
        standing_out = (_STANDS_OUT * background).minimum(large_share * attention)
        stands_out = scores > self._best_score + (standing_out / _ATTENTION_OF_BEST).log()
        is_faint = scores < self._best_score + (_FAINT * background / _ATTENTION_OF_BEST).log()
        phases = (q_blocks * _ROW_STEP + torch.arange(scores.shape[3], device=scores.device) * _COLUMN_STEP) % 2**32
        shares = (phases.float() * 2.0**-32 * ~is_faint).masked_fill(stands_out | is_own, 1)
        return (_BONUS * background / (attention / blocks) * blocks / skipped).masked_fill(skipped == 0, 0) * shares


def _row_sums(values: Tensor) -> Tensor:
    return values.sum(3, keepdim=True)
