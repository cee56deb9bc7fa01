"""attention, varlen_attention and backends."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from blocksieve import _dispatch
from blocksieve._api.dropout import Dropout, checked_modifiers
from blocksieve._api.mask import BlockMask
from blocksieve._arguments import scalars
from blocksieve._arguments.options import checked_options
from blocksieve._types.options import Options, Packing, Streaming
from blocksieve._types.shapes import batch_view
from blocksieve.arrays import (
    Array,
    WrapperError,
    check_axes,
    is_cast_or_differentiated,
    is_flex_mask,
    is_tensor,
    is_traced,
    kind_of,
)

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask as FlexMask

PACKED_Q_AXES = ("total_q", "heads", "dim")
PACKED_KV_AXES = ("total_k", "kv_heads", "dim")
NO_DROPOUT = 0.0


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: BlockMask | FlexMask | None = None,
    causal: bool = False,
    scale: float | None = None,
    key_lengths: Array | Sequence[int] | None = None,
    return_lse: bool = False,
    precision: str = "full",
    backend: str | None = None,
    *,
    window: Sequence[int | None] | None = None,
    streaming: Streaming | None = None,
    deterministic: bool = False,
    dropout: float | Dropout = NO_DROPOUT,
    alibi_slopes: Array | None = None,
    align_to_lengths: bool = False,
) -> Any:
    """softmax(scale * q k^T) v, over the keys that every given rule lets a query see.

    Args:
        q: [batch, heads, q_tokens, dim], with any strides: a torch tensor, a NumPy array or a CuPy array.
        k, v: [batch, kv_heads, kv_tokens, dim], of q's dtype and on its device. kv_heads divides heads.
        mask: None for dense attention. FlexAttention's BlockMask is taken if whole blocks, with or without causality,
            describe it exactly.
        causal: query i sees key j if j <= i + kv_tokens - q_tokens.
        scale: 1 / sqrt(dim) by default.
        key_lengths: integers [batch], as a list or on q's device. Hides the keys from that position on.
        return_lse: also return the logarithm of each softmax's denominator, float32 [batch, heads, q_tokens].
        precision: "full" multiplies in the inputs' dtype or better and sums in float32. "8bit" is faster on a GPU, and
            errs by a few percent. Where it has no kernel, or a gradient is needed, it warns once and acts as "full".
        backend: one of `backends(q)`; by default the first.
        window: (left, right): query i, which stands at key p = i + kv_tokens - q_tokens, sees key j if
            p - left <= j <= p + right. None leaves a side unbounded.
        streaming: each head sees only its first and its latest keys.
        deterministic: makes gradients repeatable bit for bit, as torch.use_deterministic_algorithms(True) does too.
        dropout: the probability that a weight is dropped, or a Dropout, which can also hold a seed. lse ignores it.
        alibi_slopes: float32 [heads] or [batch or 1, heads], on q's device. Adds -slope * |p - j| to the scaled score.
        align_to_lengths: p = i + key_lengths - q_tokens in every rule: the queries are the latest keys of a cache.

    Returns:
        out, of q's kind, dtype and layout; or (out, lse). A query that sees no key gets zeros and -inf.
        Both are differentiable with torch's autograd.
    """
    modifiers = None
    # Identity is the quickest test, and any other zero merely takes the longer way.
    if dropout is not NO_DROPOUT or alibi_slopes is not None or align_to_lengths is not False:
        modifiers = checked_modifiers(dropout, alibi_slopes, align_to_lengths, q)
    is_flex = mask is not None and not isinstance(mask, BlockMask) and is_flex_mask(type(mask))
    own = None if is_flex else mask
    options = checked_options(
        own, causal, scale, key_lengths, precision, backend, window, streaming, deterministic, None, modifiers
    )
    if is_flex:
        from blocksieve._api.flex import with_flex_mask

        k, v, options = with_flex_mask(mask, q, k, v, options)
    return _attend(q, k, v, options, return_lse is not False and scalars.flag(return_lse, "return_lse"))


def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    max_seqlen_q: int,
    max_seqlen_k: int,
    mask: BlockMask | None = None,
    causal: bool = False,
    scale: float | None = None,
    key_lengths: Array | Sequence[int] | None = None,
    return_lse: bool = False,
    precision: str = "full",
    backend: str | None = None,
    *,
    window: Sequence[int | None] | None = None,
    streaming: Streaming | None = None,
    deterministic: bool = False,
    dropout: float | Dropout = NO_DROPOUT,
    alibi_slopes: Array | None = None,
    align_to_lengths: bool = False,
) -> Any:
    """`attention` within each of several sequences that lie end to end. Every rule counts from a sequence's start.

    Args:
        q: [total_q, heads, dim], with any strides.
        k, v: [total_k, kv_heads, dim].
        cu_seqlens_q, cu_seqlens_k: integers [sequences + 1], on q's device: where each sequence starts, and where the
            last ends. Sequences may be empty.
        max_seqlen_q, max_seqlen_k: upper bounds on the lengths.
        mask: [sequences or 1, heads or 1, blocks of max_seqlen_q, blocks of max_seqlen_k].
        key_lengths: one for each sequence.
        alibi_slopes: [heads] or [sequences or 1, heads].

    Returns:
        out, like q; or (out, lse), with lse [heads, total_q]. Tokens of no sequence get zeros and -inf.
    """
    packing = Packing(
        cu_seqlens_q,
        cu_seqlens_k,
        scalars.any_integer(max_seqlen_q, "max_seqlen_q"),
        scalars.any_integer(max_seqlen_k, "max_seqlen_k"),
    )
    return_lse = return_lse is not False and scalars.flag(return_lse, "return_lse")
    _check_packed(q, k, v)
    modifiers = None
    if dropout is not NO_DROPOUT or alibi_slopes is not None or align_to_lengths is not False:
        modifiers = checked_modifiers(dropout, alibi_slopes, align_to_lengths, q)
    options = checked_options(
        mask, causal, scale, key_lengths, precision, backend, window, streaming, deterministic, packing, modifiers
    )
    if not (is_traced(type(q), type(k), type(v)) or is_cast_or_differentiated(q, k, v)):
        try:
            results = _dispatch.packed_attention(q, k, v, options, return_lse)
            return results if return_lse else results[0]
        except WrapperError:
            pass  # The way below calls an operator, or raises it again.
    result = _attend(_batch_view(q, "q"), _batch_view(k, "k"), _batch_view(v, "v"), options, return_lse)
    out = (result[0] if return_lse else result).squeeze(0).swapaxes(0, 1)
    return (out, result[1].squeeze(0)) if return_lse else out


def backends(q: Array) -> list[str]:
    """The names of the back ends that can run here on a tensor of q's device, dtype and head size, best first."""
    return _dispatch.backends(q)


def _attend(q: Array, k: Array, v: Array, options: Options, return_lse: bool) -> Any:
    if is_traced(type(q), type(k), type(v)):
        from blocksieve import _torch_ops

        results = _torch_ops.attention(q, k, v, options)
    else:
        try:
            if is_cast_or_differentiated(q, k, v):
                from blocksieve import _torch_ops

                results = _torch_ops.eager_attention(q, k, v, options, return_lse)
            else:
                results = _dispatch.attention(q, k, v, options, return_lse)
        except WrapperError as refusal:
            from blocksieve import _torch_ops

            results = _torch_ops.on_wrappers(refusal, _torch_ops.attention, (q, k, v), options)
    return results if return_lse else results[0]


def _batch_view(packed: Array, name: str) -> Array:
    try:
        return batch_view(packed)
    except RuntimeError:  # torch makes no view of a storage that has been freed, and does not say whose it is.
        kind_of(packed, name).describe(packed, name)
        raise


def _check_packed(q: Array, k: Array, v: Array) -> None:
    """The core would find these faults too, but would show the shapes of the views that it is given."""
    if not (is_tensor(q) and type(q) is type(k) is type(v) and q.ndim == k.ndim == v.ndim == 3):  # spares eight calls
        for array, name, axes in (q, "q", PACKED_Q_AXES), (k, "k", PACKED_KV_AXES), (v, "v", PACKED_KV_AXES):
            if not is_tensor(array):  # torch.compile cannot follow the cache of kinds.
                kind_of(array, name)
            check_axes(array, name, axes)
    k_shape, dim = k.shape, q.shape[2]
    if k_shape[2] != dim or v.shape != k_shape:
        shape, name = (k_shape, "k") if k_shape[2] != dim else (v.shape, "v")
        wanted = [k_shape[0], k_shape[1], dim]
        raise ValueError(f"{name} has shape {list(shape)}, expected {wanted} ({', '.join(PACKED_KV_AXES)})")
