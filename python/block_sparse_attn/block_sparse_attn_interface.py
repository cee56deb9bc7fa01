"""Attention on packed sequences, with dense, block-mask and streaming heads."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from block_sparse_attn import _heads, _listed, _rules
from block_sparse_attn._calls import attend, attend_with_extras
from block_sparse_attn._errors import Rejecting
from block_sparse_attn._heads import replace_ones_with_count
from block_sparse_attn._index_lists import (
    convert_blockmask,
    convert_blockmask_col_reverse,
    convert_blockmask_row_reverse,
)
from block_sparse_attn._packing import NAMES, checked_packing
from block_sparse_attn._s_dmask import _get_block_size, round_multiple

__all__ = [
    "_block_sparse_attn_forward",
    "_get_block_size",
    "_wrapped_block_sparse_attn_forward",
    "block_sparse_attn_func",
    "block_streaming_attn_func",
    "convert_blockmask",
    "convert_blockmask_col_reverse",
    "convert_blockmask_row_reverse",
    "maybe_contiguous",
    "replace_ones_with_count",
    "round_multiple",
    "token_streaming_attn_func",
]


def block_sparse_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    head_mask_type: Tensor,
    streaming_info: Tensor | None,
    base_blockmask: Tensor | None,
    max_seqlen_q_: int,
    max_seqlen_k_: int,
    p_dropout: float = 0.0,
    deterministic: bool = False,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    exact_streaming: bool = False,
    return_attn_probs: bool = False,
    m_block_dim: int = 128,
    n_block_dim: int = 128,
) -> Any:
    """Attention within each of several sequences that lie end to end, with a rule for each head.

    Args:
        q: [total_q, heads, dim], float16 or bfloat16.
        k, v: [total_k, kv_heads, dim]. kv_heads divides heads.
        cu_seqlens_q, cu_seqlens_k: int32 [batch + 1]: where each sequence starts, and where the last ends.
        head_mask_type: int32 [heads]. 0 is a dense head, and a negative type a streaming one. The 1s take the mask's
            planes in turn, and a type t above 1 shares plane t - 1.
        streaming_info: int32 [2 * heads]: each head's sink and local, in key blocks.
        base_blockmask: [batch, the 1s in head_mask_type, blocks of max_seqlen_q_, blocks of max_seqlen_k_], of any
            dtype. A block is on if it is not zero.
        max_seqlen_q_, max_seqlen_k_: upper bounds on the lengths.
        p_dropout: applies whenever it is above 0, and draws on torch's default generator.
        deterministic: makes gradients repeatable bit for bit.
        softmax_scale: 1 / sqrt(dim) by default.
        is_causal: aligned to the end of each sequence.
        exact_streaming: sink and local count tokens. Needs is_causal.
        m_block_dim, n_block_dim: the queries and the keys in a block, multiples of 64.

    Returns:
        out, laid out like q; with return_attn_probs, (out, softmax_lse, S_dmask). softmax_lse is float32
        [batch, heads, max_seqlen_q_]. A query that sees no key gets zeros and +inf. S_dmask is empty without dropout.
    """
    with Rejecting(RuntimeError, NAMES):
        if exact_streaming:
            _heads.check_exact_streaming(is_causal, streaming_info)
        block = _rules.checked_block(m_block_dim, n_block_dim)
        packing = checked_packing(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q_, max_seqlen_k_)
        _heads.check_head_lists(head_mask_type, streaming_info, q)
        if base_blockmask is not None:
            _heads.check_mask(base_blockmask, "base_blockmask", cu_seqlens_q.shape[0] - 1, packing.longest(), block, q)
        unit = None if exact_streaming else block
        blocks, streaming = _heads.head_rules(head_mask_type, streaming_info, base_blockmask, unit)
        scale, dropout = _rules.checked_scale(softmax_scale), _rules.new_dropout(p_dropout, q)
        rules = _rules.Rules(bool(is_causal), None, scale, bool(deterministic), dropout, blocks, block, streaming)
        return (attend_with_extras if return_attn_probs else attend)(q, k, v, packing, rules)


def block_streaming_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    head_mask_type: Tensor,
    streaming_info: Tensor | None,
    max_seqlen_q_: int,
    max_seqlen_k_: int,
    p_dropout: float = 0.0,
    deterministic: bool = False,
    softmax_scale: float | None = None,
    is_causal: bool = True,
    return_attn_probs: bool = False,
) -> Any:
    """`block_sparse_attn_func` with no mask, and causal by default."""
    inputs = q, k, v, cu_seqlens_q, cu_seqlens_k, head_mask_type, streaming_info, None, max_seqlen_q_, max_seqlen_k_
    return block_sparse_attn_func(*inputs, p_dropout, deterministic, softmax_scale, is_causal, False, return_attn_probs)


def token_streaming_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    head_mask_type: Tensor,
    streaming_info: Tensor | None,
    max_seqlen_q_: int,
    max_seqlen_k_: int,
    deterministic: bool = False,
    softmax_scale: float | None = None,
    return_attn_probs: bool = False,
) -> Any:
    """Causal `block_sparse_attn_func` with no mask and no dropout, where sink and local count tokens."""
    inputs = q, k, v, cu_seqlens_q, cu_seqlens_k, head_mask_type, streaming_info, None, max_seqlen_q_, max_seqlen_k_
    return block_sparse_attn_func(*inputs, 0.0, deterministic, softmax_scale, True, True, return_attn_probs)


def _block_sparse_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    m_block_dim: int,
    n_block_dim: int,
    head_mask_type: Tensor,
    streaming_info: Tensor | None,
    row_blockmask: Tensor | None,
    max_seqlen_q_: int,
    max_seqlen_k_: int,
    p_dropout: float,
    softmax_scale: float | None,
    is_causal: bool,
    exact_streaming: bool,
    return_softmax: bool,
    window_size_left: int,
    window_size_right: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """`block_sparse_attn_func` without autograd, and with a window.

    Every positive head type t takes plane t - 1, and the mask is as `convert_blockmask_row_reverse` gives it.

    Returns:
        (out, softmax_lse, S_dmask, rng_state). rng_state is int64 [2]: the seed of the dropout or 0, and then 0.
    """
    call = _listed.ListedCall(
        q=q,
        k=k,
        v=v,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        m_block_dim=m_block_dim,
        n_block_dim=n_block_dim,
        head_mask_type=head_mask_type,
        streaming_info=streaming_info,
        blockmask=row_blockmask,
        max_seqlen_q_=max_seqlen_q_,
        max_seqlen_k_=max_seqlen_k_,
        p_dropout=p_dropout,
        softmax_scale=softmax_scale,
        is_causal=is_causal,
        window_size_left=window_size_left,
        window_size_right=window_size_right,
        exact_streaming=exact_streaming,
    )
    return _listed.forward(call, return_softmax)


_wrapped_block_sparse_attn_forward = _block_sparse_attn_forward


def maybe_contiguous(x: Tensor | None) -> Tensor | None:
    """A copy, if the last axis is not contiguous."""
    return x if x is None or x.stride(-1) == 1 else x.contiguous()
