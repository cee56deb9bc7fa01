"""Sequences that lie end to end."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from block_sparse_attn._checks import PACKED_AXES, check_list, check_qkv, count

# What the functions with a block mask call the arguments that Blocksieve's errors name.
NAMES = {"max_seqlen_q": "max_seqlen_q_", "max_seqlen_k": "max_seqlen_k_", "scale": "softmax_scale"}


class Packing(NamedTuple):
    """The arguments of blocksieve.varlen_attention that follow q, k and v."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    max_seqlen_k: int

    def longest(self) -> tuple[int, int]:
        """Not a slice, which torch 2.6 cannot trace."""
        return self.max_seqlen_q, self.max_seqlen_k


def checked_packing(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int
) -> Packing:
    check_qkv(q, k, v, PACKED_AXES)
    check_list(cu_seqlens_q, "cu_seqlens_q", None, "batch + 1", q)
    entries = cu_seqlens_q.shape[0]
    if entries < 2:
        raise ValueError(f"cu_seqlens_q has shape [{entries}], expected at least 2 entries (batch + 1)")
    check_list(cu_seqlens_k, "cu_seqlens_k", entries, "batch + 1", q)
    return Packing(
        cu_seqlens_q, cu_seqlens_k, _longest(max_seqlen_q, "max_seqlen_q"), _longest(max_seqlen_k, "max_seqlen_k")
    )


def _longest(value: int, name: str) -> int:
    tokens = count(value, name)
    if tokens < 0:
        raise ValueError(f"{name} is {tokens}, expected 0 or more")
    return tokens


def spread(rows: Tensor, cu_seqlens: Tensor, longest: int, fill: float) -> tuple[Tensor, Tensor]:
    """[total, ...] as [batch, longest, ...], and each sequence's length. It clamps `cu_seqlens` as the kernels do."""
    total = rows.shape[0]
    starts = cu_seqlens.long().clamp(0, total)
    lengths = (starts[1:] - starts[:-1]).clamp(0, longest)
    tokens = torch.arange(longest, device=rows.device)
    sources = (starts[:-1, None] + tokens).masked_fill(tokens >= lengths[:, None], total)
    return torch.cat([rows, rows.new_full((1, *rows.shape[1:]), fill)])[sources], lengths


def pack(rows: Tensor, cu_seqlens: Tensor, total: int) -> Tensor:
    """The inverse of `spread`. A token of no sequence gets any row."""
    batch, longest = rows.shape[:2]
    if longest == 0:
        return rows.new_zeros(total, *rows.shape[2:])
    starts, tokens = cu_seqlens.long(), torch.arange(total, device=rows.device)
    sequences = (torch.searchsorted(starts, tokens, right=True) - 1).clamp(0, batch - 1)
    return rows[sequences, (tokens - starts[sequences]).clamp(0, longest - 1)]
