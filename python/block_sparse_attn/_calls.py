"""The one call to Blocksieve, and its results in this interface's form.

With a packing, tensors are [total, heads, dim]. Without, they are [batch, heads, tokens, dim].
"""

from __future__ import annotations

import math
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

import blocksieve as bs
from block_sparse_attn._packing import Packing, spread
from block_sparse_attn._rules import Rules
from block_sparse_attn._s_dmask import make_s_dmask
from blocksieve.arrays import may_autocast


def without_autocast(q: Tensor) -> Any:
    """A context. Blocksieve and torch's own operators follow autocast, and this interface does not."""
    if may_autocast(q):
        return torch.autocast(q.device.type, enabled=False)
    return nullcontext()


def options_of(rules: Rules) -> dict[str, Any]:
    """As keywords of blocksieve.attention. Those at their defaults are left out, since passing each takes time."""
    options: dict[str, Any] = {}
    if rules.blocks is not None:
        options["mask"] = bs.BlockMask.from_dense(rules.blocks, rules.block)
    if rules.causal:
        options["causal"] = True
    if rules.scale is not None:
        options["scale"] = rules.scale
    if rules.window is not None:
        options["window"] = rules.window
    if rules.streaming is not None:
        options["streaming"] = rules.streaming
    if rules.deterministic:
        options["deterministic"] = True
    if rules.dropout is not None:
        options["dropout"] = rules.dropout
    if rules.alibi_slopes is not None:
        options["alibi_slopes"] = rules.alibi_slopes
    if rules.cache_lengths is not None:
        options.update(key_lengths=rules.cache_lengths, align_to_lengths=True)
    return options


def attend(q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, rules: Rules, with_lse: bool = False) -> Any:
    if may_autocast(q):  # Even an empty context shows in the host time.
        with without_autocast(q):
            return _attend(q, k, v, packing, rules, with_lse)
    return _attend(q, k, v, packing, rules, with_lse)


def _attend(q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, rules: Rules, with_lse: bool) -> Any:
    options = options_of(rules)
    if with_lse:
        options["return_lse"] = True
    if packing is None:
        return bs.attention(q, k, v, **options)
    return bs.varlen_attention(q, k, v, *packing, **options)


def attend_with_extras(
    q: Tensor, k: Tensor, v: Tensor, packing: Packing | None, rules: Rules, with_s_dmask: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """(out, softmax_lse, S_dmask)"""
    out, lse = attend(q, k, v, packing, rules, with_lse=True)
    lse = lse.detach()
    if packing is not None:
        lse = spread(lse.T, packing.cu_seqlens_q, packing.max_seqlen_q, math.inf)[0].transpose(1, 2)
    lse = lse.masked_fill(lse == -math.inf, math.inf).contiguous()
    s_dmask = q.new_empty(0)
    if with_s_dmask and rules.dropout is not None:
        with without_autocast(q):
            s_dmask = make_s_dmask(q.detach(), k.detach(), packing, rules, rules.dropout)
    if out.requires_grad:
        # Autograd accepts gradients for these two, and passes them to none of out's elements.
        nothing = out[:0].sum()
        lse += nothing
        s_dmask += nothing
    return out, lse, s_dmask
