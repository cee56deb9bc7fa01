"""The forward pass."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from blocksieve._backends.torch.attention import formula, fused
from blocksieve._backends.torch.attention.problem import Problem
from blocksieve._backends.torch.attention.rules import Rules
from blocksieve._backends.torch.attention.walk import batches
from blocksieve._backends.torch.common.arithmetic import plain_arithmetic


def forward(q: Tensor, k: Tensor, v: Tensor, rules: Rules, wants_lse: bool = True) -> tuple[Tensor, Tensor | None]:
    """(out, lse) of checked [batch, heads, tokens, dim] tensors. `wants_lse` does not change the bits of out."""
    with plain_arithmetic(q.device):
        problem = Problem(q, k, rules)
        out = torch.zeros_like(q)
        lse = q.new_full(q.shape[:3], -math.inf, dtype=torch.float32) if wants_lse else None
        for heads, kv_heads in problem.parts():
            its_lse = None if lse is None else lse[:, heads, :, None]
            _attend(problem, heads, q[:, heads], k[:, kv_heads], v[:, kv_heads], out[:, heads], its_lse)
    return out, lse


def _attend(problem: Problem, heads: slice, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor | None) -> None:
    scale = problem.rules.scale
    q, k, v = problem.queries.cut(q), problem.keys.cut(k), problem.keys.cut(v)
    out_tiles = torch.zeros_like(q)
    lse_tiles = q.new_full((*q.shape[:2], 1), -math.inf, dtype=torch.float32)
    # A fused kernel has a dropout pattern of its own, and would round a bias to 16 bits.
    may_fuse = not problem.rules.changes_weights and fused.is_suited(q, k, v, scale)
    # A fused kernel may take a row whose score is not finite for one with no key, and give zeros. The lse tells.
    is_suspect: Tensor | bool = ~(q.sum(dtype=torch.float32) + k.sum(dtype=torch.float32)).isfinite()
    for batch in batches(problem, heads):
        # Not sooner, so that the device has work while the first batch is listed.
        may_fuse, is_suspect = bool(may_fuse), bool(is_suspect)
        is_fused = may_fuse and batch.keys <= fused.MOST_KEYS[q.dtype]
        if is_fused:
            for step in fused.steps(problem, batch):
                out_tiles[step.tiles] = fused.attend(step, q, k, v, scale)
        # The public fused call gives no lse, and the private ones differ between devices in its base and layout.
        if not is_fused or lse is not None or is_suspect:
            for step in formula.steps(problem, batch):
                step_out, lse_tiles[step.tiles] = formula.attend(step, q, k, None if is_fused else v, problem.rules)
                if step_out is not None:
                    out_tiles[step.tiles] = step_out.to(q.dtype)
    if is_suspect:
        out_tiles.masked_fill_(lse_tiles.isnan(), math.nan)
    problem.queries.join(out_tiles, out)
    if lse is not None:
        problem.queries.join(lse_tiles, lse)
