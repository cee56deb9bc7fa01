"""The backward pass: the weights again, then the gradients, all in float32."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from blocksieve._backends.torch.attention import formula
from blocksieve._backends.torch.attention.batch import Batch
from blocksieve._backends.torch.attention.problem import Problem
from blocksieve._backends.torch.attention.rules import Rules
from blocksieve._backends.torch.attention.walk import batches
from blocksieve._backends.torch.common.arithmetic import plain_arithmetic


class _Rows(NamedTuple):
    """Tiles of what belongs to the queries."""

    q: Tensor
    out: Tensor
    d_out: Tensor
    lse: Tensor
    d_lse: Tensor


class _Columns(NamedTuple):
    """Chunks of what belongs to the keys. The gradients are sums in float32, dk's still without the scale."""

    k: Tensor
    v: Tensor
    dk: Tensor
    dv: Tensor


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, rules: Rules
) -> tuple[Tensor, Tensor, Tensor]:
    """(dq, dk, dv), from the arguments and the results of `forward`."""
    with plain_arithmetic(q.device):
        problem = Problem(q, k, rules)
        dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        by_query = _Rows(q, out, d_out, lse[..., None], (torch.zeros_like(lse) if d_lse is None else d_lse)[..., None])
        for heads, kv_heads in problem.parts():
            rows = _Rows(*(problem.queries.cut(tensor[:, heads]) for tensor in by_query))
            # A row with no key adds nothing, whatever it holds.
            is_empty = rows.lse == -math.inf
            for tiles in rows:
                tiles.masked_fill_(is_empty, 0)
            inputs = [problem.keys.cut(tensor[:, kv_heads]) for tensor in (k, v)]
            columns = _Columns(*inputs, *(torch.zeros_like(chunks, dtype=torch.float32) for chunks in inputs))
            dq_tiles = torch.zeros_like(rows.q)
            for batch in batches(problem, heads):
                for step in formula.steps(problem, batch):
                    dq_tiles[step.tiles] = _differentiate(step, rows, columns, rules).to(q.dtype)
            problem.queries.join(dq_tiles, dq[:, heads])
            problem.keys.join(columns.dk.mul_(rules.scale), dk[:, kv_heads])
            problem.keys.join(columns.dv, dv[:, kv_heads])
    return dq, dk, dv


def _differentiate(batch: Batch, rows: _Rows, columns: _Columns, rules: Rules) -> Tensor:
    """Adds the batch's share to dk and dv, and gives its dq."""
    queries, out, d_out, lse, d_lse = (tiles.index_select(0, batch.tiles).float() for tiles in rows)
    dq = torch.zeros_like(queries)
    d_kept = d_out if batch.lots is None else d_out * rules.kept_factor  # of the sum over the weights that are kept
    for piece in batch.pieces(formula.PIECE_KEYS):
        keys, visible = piece.gather(columns.k).float(), piece.visible()
        weights = formula.scores_of(piece, queries, keys, visible, rules.scale)
        d_weights = d_kept @ piece.gather(columns.v).float().mT
        if (kept := piece.kept()) is not None:
            d_weights.mul_(kept)
        if piece.keys == batch.keys:
            # A whole row needs neither out nor lse, whose rounding shows where one key has nearly all the weight.
            weights = weights.softmax(2) if visible is None else weights.softmax(2).masked_fill_(~visible, 0)
            delta = (weights * d_weights).sum(2, keepdim=True)
        else:
            # A huge score that is rounded otherwise than in the forward pass must not give an infinite weight.
            weights.sub_(lse).clamp_(max=0).exp_()
            delta = (d_out * out).sum(2, keepdim=True)
        d_scores = d_weights.sub_(delta - d_lse).mul_(weights)
        _add(columns.dv, piece, (weights if kept is None else weights.mul_(kept)).mT @ d_kept, rules.deterministic)
        _add(columns.dk, piece, d_scores.mT @ queries, rules.deterministic)
        dq += d_scores @ keys
    return dq.mul_(rules.scale)


def _add(sums: Tensor, piece: Batch, shares: Tensor, deterministic: bool) -> None:
    """The reverse of `Batch.gather`."""
    sums, shares = sums.flatten(1), shares.view(*piece.chunks.shape, -1)
    if not deterministic:
        sums.index_add_(0, piece.chunks.flatten(), shares.flatten(0, 1))
        return
    # A GPU adds to a repeated index in any order. Within one tile only padding repeats, and it adds zeros.
    for chunks, share in zip(piece.chunks, shares):
        sums.index_add_(0, chunks, share)
