"""A batch by the formula, in float32: for any device, any values and rows of any length."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from blocksieve._backends.torch.attention.batch import Batch
from blocksieve._backends.torch.attention.problem import Problem
from blocksieve._backends.torch.attention.rules import Rules

# A row is taken in pieces, which bounds its memory and the rounding error of its sums.
PIECE_KEYS = 2048
# A product may add its terms one by one, and a float32 result shows the error of that. So there the runs are shorter.
FLOAT32_RUN = 128


def steps(problem: Problem, batch: Batch) -> Iterator[Batch]:
    """Parts of the batch that fit in memory, forward or backward."""
    queries, dim = problem.queries.size, problem.dim
    pair_floats = 5 if problem.rules.changes_weights else 3
    piece_floats = min(batch.keys, PIECE_KEYS) * (pair_floats * queries + 4 * dim)
    result_floats = (2 * batch.keys // PIECE_KEYS + 4) * queries * dim
    return batch.split(problem.step_bytes // (4 * (piece_floats + result_floats)))


def scores_of(piece: Batch, queries: Tensor, keys: Tensor, visible: Tensor | None, scale: float) -> Tensor:
    """[tiles, queries, keys], and -inf where a query does not see a key."""
    scores = (queries @ keys.mT).mul_(scale)
    if piece.bias is not None:
        piece.bias.add_to(scores, piece.key_indices())
    return scores if visible is None else scores.masked_fill_(~visible, -math.inf)


def weigh(weights: Tensor, values: Tensor) -> Tensor:
    if values.dtype != torch.float32:
        return weights @ values.float()
    products = map(torch.bmm, torch.split(weights, FLOAT32_RUN, 2), torch.split(values, FLOAT32_RUN, 1))
    return functools.reduce(Tensor.add_, products)


def attend(batch: Batch, q: Tensor, k: Tensor, v: Tensor | None, rules: Rules) -> tuple[Tensor | None, Tensor]:
    """From tiles of q and chunks of k and v, the batch's out (if v is given) and lse [tiles, queries, 1]."""
    queries = q.index_select(0, batch.tiles).float()
    peaks, totals, outs = [], [], []
    for piece in batch.pieces(PIECE_KEYS):
        scores = scores_of(piece, queries, piece.gather(k).float(), piece.visible(), rules.scale)
        peaks.append(scores.amax(2, keepdim=True).clamp_(min=torch.finfo(torch.float32).min))
        weights = scores.sub_(peaks[-1]).exp_()
        totals.append(weights.sum(2, keepdim=True))
        if v is not None:
            if (kept := piece.kept()) is not None:
                weights.mul_(kept)
            # A power of two keeps huge values from overflowing their sum, and rounds nothing.
            sums = weigh(weights.div_(PIECE_KEYS), piece.gather(v))
            outs.append(sums.div_(totals[-1].clamp(min=1) / PIECE_KEYS))  # only an empty row's total is below 1
            if kept is not None:
                outs[-1].mul_(rules.kept_factor)
    if len(peaks) == 1:
        return outs[0] if outs else None, peaks[0] + totals[0].log()

    peak = torch.stack(peaks).amax(0)
    shares = torch.stack(totals) * (torch.stack(peaks) - peak).exp()
    total = shares.sum(0)
    return torch.stack(outs).mul_(shares / total.clamp(min=1)).sum(0) if outs else None, peak + total.log()
