"""Keeps the best blocks of a row, as src/select/rules.hpp and spread.hpp explain. Waits for no device."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from blocksieve._types.tuning import Tuning

_LARGEST_SCORE = 1e38
_NOT_FINITE = 2e38
_ATTENTION_OF_BEST = 2.0**31
_COLUMN_STEP = 0x9E3779B9
_ROW_STEP = 0xC13FA9A9


def finite(scores: Tensor) -> Tensor:
    return scores.nan_to_num(-_LARGEST_SCORE).clamp(-_LARGEST_SCORE, _LARGEST_SCORE)


def marked(scores: Tensor) -> Tensor:
    """Like `finite`, but a Ranking keeps every block whose score was not."""
    return torch.where(scores.isfinite(), scores.clamp(-_LARGEST_SCORE, _LARGEST_SCORE), _NOT_FINITE)


def is_marked(scores: Tensor) -> Tensor:
    return scores > 1.5 * _LARGEST_SCORE


class Ranking:
    """Of some rows of a mask. Scores are finite and [batch, heads, rows, kv_blocks], and the rest broadcasts."""

    def __init__(
        self,
        scores: Tensor,
        is_candidate: Tensor,
        is_pinned: Tensor,
        budget: float | Tensor,
        by_top_p: bool,
        on_top: Tensor | int = 0,
    ) -> None:
        """`on_top` counts the pinned blocks of each row that are no part of a density."""
        self._is_candidate, self._is_pinned = is_candidate.expand_as(scores), is_pinned
        self._is_free = self._is_candidate & ~is_pinned
        self._is_marked = is_candidate & is_marked(scores)
        self._best_score = scores.masked_fill(~is_candidate | self._is_marked, -_LARGEST_SCORE).amax(3, keepdim=True)
        relative = (scores - self._best_score).clamp(max=0).exp().masked_fill(self._is_marked, 0)
        self._attention = (1 + (relative * _ATTENTION_OF_BEST).long()) * is_candidate
        self._weights = self._attention if by_top_p else self._is_candidate.long()
        on_top = 0 if by_top_p else on_top
        total = _row_sums(self._weights) - on_top
        # Other devices may have no float64, and may then round a share that ends in a half the other way.
        exact = torch.float64 if total.is_cpu or total.is_cuda else torch.float32
        share = budget.to(exact) if isinstance(budget, Tensor) else total.new_full((), budget, dtype=exact)
        wanted = total.to(exact) * share.nan_to_num(0).clamp(0, 1)
        target = (wanted.ceil() if by_top_p else (wanted + 0.5).floor()).long().clamp(min=1)
        target = torch.where(share >= 1, total, target)
        self._wanted = target + on_top - _row_sums(self._weights * is_pinned)

    def best(self, scores: Tensor) -> Tensor:
        """The pinned blocks, and the fewest best others that meet the target."""
        order = scores.masked_fill(~self._is_free, -math.inf).argsort(dim=3, descending=True, stable=True)
        weights = (self._weights * self._is_free).gather(3, order)
        is_taken = (weights.cumsum(3) - weights < self._wanted) & (weights > 0)
        return torch.zeros_like(is_taken).scatter_(3, order, is_taken) | self._is_pinned | self._is_marked

    def bonus(self, scores: Tensor, is_kept: Tensor, is_own: Tensor, q_blocks: Tensor, tuning: Tuning) -> Tensor:
        """What spreads a density, given the best blocks."""
        is_skipped = self._is_candidate & ~is_kept
        blocks, attention = _row_sums(self._is_candidate), _row_sums(self._attention).float()
        skipped = _row_sums(is_skipped).float()
        background = _row_sums(self._attention * is_skipped) / skipped
        large_share = 4 / (blocks - skipped).clamp(min=64)
        standing_out = (tuning.stands_out * background).minimum(large_share * attention)
        stands_out = scores > self._best_score + (standing_out / _ATTENTION_OF_BEST).log()
        is_faint = scores < self._best_score + (tuning.faint * background / _ATTENTION_OF_BEST).log()
        phases = (q_blocks * _ROW_STEP + torch.arange(scores.shape[3], device=scores.device) * _COLUMN_STEP) % 2**32
        shares = (phases.float() * 2.0**-32 * ~is_faint).masked_fill(stands_out | is_own, 1)
        return (tuning.bonus * background / (attention / blocks) * blocks / skipped).masked_fill(
            skipped == 0, 0
        ) * shares


def _row_sums(values: Tensor) -> Tensor:
    return values.sum(3, keepdim=True)
