"""Sparse causal attention over the sequences of a batch, each without its padding."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Union

import torch

from blocksieve._api.attention import attention
from blocksieve._api.mask import BlockMask, count_pairs
from blocksieve._api.select import select
from blocksieve._types.options import Options

BLOCK = 128, 64

Tokens = Union[slice, torch.Tensor]


class Run(NamedTuple):
    """One sequence, in the rows of the batch that have it in the same place. Its queries are its latest keys."""

    rows: slice
    queries: Tokens
    keys: Tokens
    window: int | None = None


class Settings(NamedTuple):
    density: float
    min_tokens: int
    local: int
    dense_queries: int


class Outcome(NamedTuple):
    out: torch.Tensor  # [batch, tokens, heads, dim], with zeros for padding
    pairs: torch.Tensor | None  # kept and visible, in the runs whose blocks were chosen
    dense_reason: str | None  # if there were none


def attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    runs: Sequence[Run],
    settings: Settings,
    scale: float | None,
    dropout: float,
) -> Outcome:
    value_dim = v.shape[3]
    if value_dim != q.shape[3]:  # as in latent attention
        scale = q.shape[3] ** -0.5 if scale is None else scale
        q, k, v = (_widened(x, max(value_dim, q.shape[3])) for x in (q, k, v))
    results, counts = [], []
    for run in runs:
        queries, keys, values = _take(q, run.rows, run.queries), *(_take(x, run.rows, run.keys) for x in (k, v))
        mask = None
        if run.window is None and keys.shape[2] >= settings.min_tokens:
            mask, kept_and_visible = _choose_blocks(queries, keys, settings, scale)
            counts.append(kept_and_visible)
        window = None if run.window is None else (run.window - 1, 0)
        result = attention(queries, keys, values, mask, causal=True, scale=scale, window=window, dropout=dropout)
        results.append(result.transpose(1, 2)[..., :value_dim])
    out = _joined(results, runs, (q.shape[0], q.shape[2], q.shape[1], value_dim), v)
    if not counts:
        return Outcome(out, None, "sliding window" if any(run.window for run in runs) else "short sequences")
    return Outcome(out, torch.cat(counts), None)


def _widened(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x if x.shape[3] == dim else torch.nn.functional.pad(x, (0, dim - x.shape[3]))


def _take(x: torch.Tensor, rows: slice, tokens: Tokens) -> torch.Tensor:
    return x[rows, :, _on(tokens, x)]


def _on(tokens: Tokens, like: torch.Tensor) -> Tokens:
    """A model's layers may lie on several devices."""
    return tokens if isinstance(tokens, slice) else tokens.to(like.device)


def _joined(results: list[torch.Tensor], runs: Sequence[Run], shape: tuple[int, ...], v: torch.Tensor) -> torch.Tensor:
    if len(results) == 1 and results[0].shape == shape:
        return results[0].contiguous()
    out = (results[0] if results else v).new_zeros(shape)  # Autocast may have changed the dtype.
    for run, result in zip(runs, results):
        out[run.rows, _on(run.queries, out)] = result
    return out


def _choose_blocks(
    q: torch.Tensor, k: torch.Tensor, settings: Settings, scale: float | None
) -> tuple[BlockMask, torch.Tensor]:
    """The mask, and how many pairs are kept and how many are visible.

    Any chunk of a prompt may be the last, so each has dense queries. This attention is too sharp to spread.
    """
    pins = {"local": settings.local, "dense_queries": settings.dense_queries}
    mask = select(q, k, settings.density, BLOCK, causal=True, scale=scale, spread=False, **pins)
    return mask, count_pairs(mask, q.shape[2], k.shape[2], Options(causal=True))
