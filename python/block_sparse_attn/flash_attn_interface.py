"""Dense attention, with the interface of FlashAttention 2.4."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from block_sparse_attn import _checks, _kv_cache, _rules
from block_sparse_attn._calls import attend, attend_with_extras, without_autocast
from block_sparse_attn._checks import BATCHED_AXES, PACKED_AXES
from block_sparse_attn._errors import Rejecting
from block_sparse_attn._packing import checked_packing
from block_sparse_attn._rules import NO_WINDOW
from block_sparse_attn._s_dmask import _get_block_size

__all__ = [
    "_get_block_size",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

_NAMES = {
    "p_dropout": "dropout_p",
    "scale": "softmax_scale",
    "window_size_left": "window_size[0]",
    "window_size_right": "window_size[1]",
}
_KV_NAMES = {**_NAMES, "k": "kv", "v": "kv"}
_QKV_NAMES = {
    **_NAMES,
    **dict.fromkeys(("q", "k", "v"), "qkv"),
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), "cu_seqlens"),
    **dict.fromkeys(("max_seqlen_q", "max_seqlen_k"), "max_seqlen"),
}
_CACHE_NAMES = {**_NAMES, "k": "k_cache", "v": "v_cache"}


class _Options(NamedTuple):
    """The arguments that end six of the signatures."""

    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: Sequence[int]
    alibi_slopes: Tensor | None
    deterministic: bool
    return_attn_probs: bool


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q [batch, q_tokens, heads, dim] over k and v [batch, kv_tokens, kv_heads, dim].

    Query i stands at key p = i + kv_tokens - q_tokens. The other arguments and the results are those of
    `block_sparse_attn_func`.

    Args:
        window_size: (left, right): it sees key j if p - left <= j <= p + right. A negative side is unbounded.
        alibi_slopes: float32 [heads] or [batch, heads]. Adds -slope * |p - j| to the score, and gets no gradient.
    """
    options = _Options(dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic, return_attn_probs)
    with Rejecting(RuntimeError, _NAMES):
        return _attend_batch(q, k, v, options)


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for kv [batch, kv_tokens, 2, kv_heads, dim]."""
    options = _Options(dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic, return_attn_probs)
    with Rejecting(RuntimeError, _KV_NAMES):
        k, v = _unstack(kv, "kv", 2, BATCHED_AXES)
        return _attend_batch(q, k, v, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for qkv [batch, tokens, 3, heads, dim]."""
    options = _Options(dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic, return_attn_probs)
    with Rejecting(RuntimeError, _QKV_NAMES):
        q, k, v = _unstack(qkv, "qkv", 3, BATCHED_AXES)
        return _attend_batch(q, k, v, options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` within each of several sequences, which lie end to end as for `block_sparse_attn_func`."""
    options = _Options(dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic, return_attn_probs)
    with Rejecting(RuntimeError, _NAMES):
        return _attend_packed(q, k, v, (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), options)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for kv [total_k, 2, kv_heads, dim]."""
    options = _Options(dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic, return_attn_probs)
    with Rejecting(RuntimeError, _KV_NAMES):
        k, v = _unstack(kv, "kv", 2, PACKED_AXES)
        return _attend_packed(q, k, v, (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k), options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for qkv [total, 3, heads, dim]."""
    options = _Options(dropout_p, softmax_scale, causal, window_size, alibi_slopes, deterministic, return_attn_probs)
    with Rejecting(RuntimeError, _QKV_NAMES):
        q, k, v = _unstack(qkv, "qkv", 3, PACKED_AXES)
        return _attend_packed(q, k, v, (cu_seqlens, cu_seqlens, max_seqlen, max_seqlen), options)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = NO_WINDOW,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
) -> Tensor:
    """Appends k and v to the caches in place, then gives `flash_attn_func` over their filled part, without autograd.

    Args:
        k_cache, v_cache: [slots, capacity, kv_heads, dim]. What is not filled may hold NaN.
        k, v: [batch, new tokens, kv_heads, dim]. They need cache_seqlens.
        rotary_cos, rotary_sin: [at least capacity, rotary_dim / 2], of q's dtype. They need k and v, and turn q and k
            by the positions from cache_seqlens on. With neither causality nor a window, all queries have the first.
        cache_seqlens: an integer or int32 [batch]: the tokens that are already there. By default the caches are full.
        cache_batch_idx: int32 [batch]: each sequence's slot. By default they have the first slots, in order.
        rotary_interleaved: a pair is two neighbouring channels, and not two that are rotary_dim / 2 apart.
        num_splits: has no effect.
    """
    with Rejecting(RuntimeError, _CACHE_NAMES), torch.set_grad_enabled(False):  # half the time of torch.no_grad()
        scale = _rules.checked_scale(softmax_scale)
        batch, capacity, added = _checked_cache_sizes(
            q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_batch_idx, scale, cache_seqlens is not None
        )
        causal, window = _rules.causality_and_window(causal, window_size)
        slopes = _rules.checked_slopes(alibi_slopes, batch, q)
        slots = None if cache_batch_idx is None else _kv_cache.checked_slots(cache_batch_idx, k_cache)
        lengths = None if cache_seqlens is None else _kv_cache.checked_lengths(cache_seqlens, capacity - added, q)
        if k is not None and v is not None and lengths is not None:
            if rotary_cos is not None and rotary_sin is not None:
                steps = q.shape[1] if causal or window is not None else 1
                with without_autocast(q):
                    q, k = _kv_cache.rotate_both(q, k, lengths, steps, (rotary_cos, rotary_sin), rotary_interleaved)
            _kv_cache.write((k_cache, v_cache), slots, lengths, k, v)
            lengths = lengths + added
        filled, each = (None, lengths) if isinstance(lengths, Tensor) else (lengths, None)
        k, v = _kv_cache.read(k_cache, slots, batch, filled), _kv_cache.read(v_cache, slots, batch, filled)
        rules = _rules.Rules(causal, window, scale, alibi_slopes=slopes, cache_lengths=each)
        out: Tensor = attend(q.transpose(1, 2), k, v, None, rules)
        return out.transpose(1, 2)


def _checked_cache_sizes(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
    cache_batch_idx: Tensor | None,
    scale: float | None,
    has_lengths: bool,
) -> tuple[int, int, int]:
    """The batch, the tokens that a cache has room for, and the new tokens."""
    _checks.check_qkv(q, k_cache, v_cache, BATCHED_AXES)
    _checks.check_has_batch(q)
    _kv_cache.check_attendable(q, k_cache, scale)
    with Rejecting(RuntimeError, _NAMES):  # From here on, k and v are the new tokens.
        _kv_cache.check_slot_list(cache_batch_idx, q, k_cache)
        _kv_cache.check_new_tokens(k, v, q, k_cache)
        _kv_cache.check_tables(rotary_cos, rotary_sin, q, k_cache)
        if k is not None and not has_lengths:
            raise ValueError("cache_seqlens is None, expected the places at which to append k and v")
        if k is None and rotary_cos is not None:
            raise ValueError("rotary_cos is given without k and v, expected new tokens to turn")
    return q.shape[0], k_cache.shape[1], 0 if k is None else k.shape[1]


def _unstack(stacked: Tensor, name: str, parts: int, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    axes = (*axes[:-2], str(parts), *axes[-2:])
    _checks.check_axes(stacked, name, axes)
    _checks.check_shape(stacked, name, (*stacked.shape[:-3], parts, *stacked.shape[-2:]), axes)
    return stacked.unbind(-3)


def _dense_rules(options: _Options, batch: int, q: Tensor) -> _rules.Rules:
    causal, window = _rules.causality_and_window(options.causal, options.window_size)
    scale, slopes = _rules.checked_scale(options.softmax_scale), _rules.checked_slopes(options.alibi_slopes, batch, q)
    dropout = _rules.new_dropout(options.dropout_p, q)
    return _rules.Rules(causal, window, scale, bool(options.deterministic), dropout, alibi_slopes=slopes)


def _attend_batch(q: Tensor, k: Tensor, v: Tensor, options: _Options) -> Any:
    _checks.check_qkv(q, k, v, BATCHED_AXES)
    _checks.check_has_batch(q)
    _checks.check_same_batch(q, k)
    inputs = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), None, _dense_rules(options, q.shape[0], q)
    if not options.return_attn_probs:
        return attend(*inputs).transpose(1, 2)
    out, lse, s_dmask = attend_with_extras(*inputs)
    return out.transpose(1, 2), lse, s_dmask


def _attend_packed(
    q: Tensor, k: Tensor, v: Tensor, sequences: tuple[Tensor, Tensor, int, int], options: _Options
) -> Any:
    packing = checked_packing(q, k, v, *sequences)
    rules = _dense_rules(options, packing.cu_seqlens_q.shape[0] - 1, q)
    return (attend_with_extras if options.return_attn_probs else attend)(q, k, v, packing, rules)
