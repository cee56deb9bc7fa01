"""The forward pass on [batch, heads, tokens, dim] tensors, with any block size and a window."""

from __future__ import annotations

import torch
from torch import Tensor

from block_sparse_attn import _checks, _heads, _rules
from block_sparse_attn._calls import attend
from block_sparse_attn._errors import Rejecting

_AXES = ("batch", "heads", "tokens", "dim")
_DIMS = (32, 64, 128)
_NAMES = {"scale": "softmax_scale"}


def block_sparse_attn_func_bnsh(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    head_mask_type: Tensor,
    base_blockmask: Tensor | None = None,
    streaming_info: Tensor | None = None,
    max_seqlen_q_: int | None = None,
    max_seqlen_k_: int | None = None,
    p_dropout: float = 0.0,
    deterministic: bool = False,
    softmax_scale: float | None = None,
    is_causal: bool = False,
    exact_streaming: bool = False,
    return_attn_probs: bool = False,
    m_block_dim: int = 64,
    n_block_dim: int = 64,
    window_size_left: int = -1,
    window_size_right: int = -1,
) -> Tensor:
    """`block_sparse_attn_func` on a batch, with no gradients, no dropout and no result but out.

    Args:
        q: [batch, heads, q_tokens, dim], where dim is 32, 64 or 128.
        k, v: [batch, kv_heads, kv_tokens, dim].
        head_mask_type, streaming_info: of any dtype.
        max_seqlen_q_, max_seqlen_k_: the tokens that the mask has blocks for; by default those of q and k.
        window_size_left, window_size_right: how far from its own position a query of any head sees. A negative side
            is unbounded.
    """
    _refuse_unimplemented(q, k, v, p_dropout, return_attn_probs)
    with Rejecting(AssertionError, _NAMES):
        _checks.check_qkv(q, k, v, _AXES)
        if q.shape[3] not in _DIMS:
            raise ValueError(f"q has head size {q.shape[3]}, expected 32, 64 or 128")
        _checks.check_same_batch(q, k)
        _checks.check_axes(head_mask_type, "head_mask_type", ("heads",))
        _checks.check_shape(head_mask_type, "head_mask_type", (q.shape[1],), ("heads",))
        block = _rules.checked_block(m_block_dim, n_block_dim)
        if exact_streaming:
            _heads.check_exact_streaming(is_causal, streaming_info)
    with Rejecting(RuntimeError, _NAMES):
        _checks.check_has_batch(q)
        head_mask_type = head_mask_type.int().contiguous()
        if isinstance(streaming_info, Tensor):
            streaming_info = streaming_info.int().contiguous()
        _heads.check_head_lists(head_mask_type, streaming_info, q)
        bounds = _bound(max_seqlen_q_, "max_seqlen_q_", q.shape[2]), _bound(max_seqlen_k_, "max_seqlen_k_", k.shape[2])
        if base_blockmask is not None:
            _heads.check_mask(base_blockmask, "base_blockmask", q.shape[0], bounds, block, q)
            if bounds != (q.shape[2], k.shape[2]):
                base_blockmask = base_blockmask[:, :, : -(-q.shape[2] // block[0]), : -(-k.shape[2] // block[1])]
        unit = None if exact_streaming else block
        blocks, streaming = _heads.head_rules(head_mask_type, streaming_info, base_blockmask, unit)
        causal, window = _rules.causality_and_window(is_causal, (window_size_left, window_size_right))
        scale = _rules.checked_scale(softmax_scale)
        out: Tensor = attend(q, k, v, None, _rules.Rules(causal, window, scale, False, None, blocks, block, streaming))
        return out


def _refuse_unimplemented(q: Tensor, k: Tensor, v: Tensor, p_dropout: float, return_attn_probs: bool) -> None:
    for tensor, name in (q, "q"), (k, "k"), (v, "v"):
        if torch.is_grad_enabled() and getattr(tensor, "requires_grad", False):
            raise NotImplementedError(f"{name} requires grad, expected none: block_sparse_attn_func has gradients")
    if p_dropout != 0:
        raise NotImplementedError(f"p_dropout is {p_dropout}, expected 0: block_sparse_attn_func has dropout")
    if return_attn_probs:
        raise NotImplementedError("return_attn_probs is set, expected False: block_sparse_attn_func has that option")


def _bound(value: int | None, name: str, tokens: int) -> int:
    bound = tokens if value is None else _checks.count(value, name)
    if bound < tokens:
        raise ValueError(f"{name} is {bound}, expected at least the {tokens} tokens that are given")
    return bound
