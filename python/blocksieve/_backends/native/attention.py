"""Attention, its backward pass and selection in native code: allocate the results, pack the arguments, call."""

from __future__ import annotations

import ctypes
from typing import Any

from blocksieve._abi import library as _native
from blocksieve._abi.library import ABSENT, check, library
from blocksieve._api.dropout import SEED, Dropout
from blocksieve._api.mask import BlockMask, mask_shape
from blocksieve._arguments import scalars
from blocksieve._arguments.scalars import KV_AXES, Q_AXES
from blocksieve._backends.native import args_cache
from blocksieve._types.options import Choice, Options, Packing, Streaming, upload_lists
from blocksieve.arrays import Array, Kind, describe, kind_of
from blocksieve.arrays.kind import pack_tensor

LSE_AXES = Q_AXES[:3]
CHUNK_AXES = ("batch or 1", "kv_heads or 1", "chunks")


def forward(q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> tuple[Array, Array]:
    """Each Python call shows in the host time, so a check is called only once it may fail."""
    signature = args_cache.signature_of(q, k, v, options, with_lse)
    if signature is not None and (results := args_cache.repeat(signature, q, k, v, options, with_lse)):
        return results
    inputs = describe(q, "q", Q_AXES), describe(k, "k", KV_AXES), describe(v, "v", KV_AXES)
    if q.shape[2] > _native.MAX_TOKENS:
        scalars.check_tokens(q, "q", _native.MAX_TOKENS if options.packing is None else _native.MAX_PACKED_TOKENS)
    kind = kind_of(q, "q")
    if options.key_lengths is not None or options.streaming is not None or options.modifiers is not None:
        options = upload_lists(options, k)
    out = kind.empty_like(q)
    lse = kind.empty(q, q.shape[:3], "float32") if with_lse else None
    args = attention_args(inputs, kind.describe_new(out), kind.describe_new(lse) if with_lse else ABSENT, options)
    workspace_bytes = _attend(args, kind, q)
    if signature is not None:
        args_cache.keep(signature, q, k, v, options, args, workspace_bytes)
    return out, lse


def packed_forward(q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> tuple[Array, Array]:
    """`forward` on arrays that are known to be [total, heads, dim], whose views would add half to the host time."""
    kind, (total, heads, _) = kind_of(q, "q"), q.shape
    of_k, of_v = kind_of(k, "k").describe, kind_of(v, "v").describe
    inputs = _as_batch(kind.describe(q, "q")), _as_batch(of_k(k, "k")), _as_batch(of_v(v, "v"))
    if total > _native.MAX_PACKED_TOKENS:
        scalars.check_tokens(batch_view(q), "q", _native.MAX_PACKED_TOKENS)
    if options.key_lengths is not None or options.streaming is not None or options.modifiers is not None:
        options = upload_lists(options, batch_view(k))
    out = kind.empty_like(q)
    lse: Array = kind.empty(q, (1, heads, total), "float32") if with_lse else None
    results = _as_batch(kind.describe_new(out)), kind.describe_new(lse) if with_lse else ABSENT
    _attend(attention_args(inputs, *results, options), kind, q)
    return out, lse[0] if with_lse else None


def batch_view(packed: Array) -> Array:
    """[total, heads, dim] as [1, heads, total, dim]."""
    return packed.swapaxes(0, 1)[None]


def backward(
    q: Array, k: Array, v: Array, out: Array, lse: Array, d_out: Array, d_lse: Array | None, options: Options
) -> tuple[Array, Array, Array]:
    inputs = describe_inputs(q, k, v)
    kind = kind_of(q, "q")
    options = upload_lists(options, k)
    forward_args = ctypes.create_string_buffer(
        attention_args(inputs, describe(out, "out", Q_AXES), describe(lse, "lse", LSE_AXES), options)
    )
    dq, dk, dv = kind.empty_like(q), kind.empty_like(k), kind.empty_like(v)
    args = _native.BACKWARD_ARGS.pack(
        _native.BACKWARD_ARGS.size,
        ctypes.addressof(forward_args),
        describe(d_out, "d_out", Q_AXES),
        ABSENT if d_lse is None else describe(d_lse, "d_lse", LSE_AXES),
        kind.describe_new(dq),
        kind.describe_new(dk),
        kind.describe_new(dv),
        options.deterministic,
        0,
    )
    workspace_bytes = ctypes.c_size_t()
    check(library.blocksieve_backward_query(args, None, workspace_bytes))
    context, _held_workspace = kind.context(q, workspace_bytes.value)
    check(library.blocksieve_backward(args, context))
    return dq, dk, dv


def select(q: Array, k: Array, choice: Choice, options: Options) -> BlockMask:
    inputs = describe(q, "q", Q_AXES), describe(k, "k", KV_AXES)
    scalars.check_tokens(q, "q")
    scalars.check_tokens(k, "k")
    options = upload_lists(options, k)
    mask = BlockMask._empty(q, mask_shape(q, k, choice.block), choice.block)
    args = select_args(inputs, mask, choice, options)
    workspace_bytes = ctypes.c_size_t()
    check(library.blocksieve_select_query(args, workspace_bytes))
    context, _held_workspace = kind_of(q, "q").context(q, workspace_bytes.value)
    check(library.blocksieve_select(args, context))
    return mask


def describe_inputs(q: Array, k: Array, v: Array) -> tuple[bytes, bytes, bytes]:
    return describe(q, "q", Q_AXES), describe(k, "k", KV_AXES), describe(v, "v", KV_AXES)


def attention_args(inputs: tuple[bytes, bytes, bytes], out: bytes, lse: bytes, options: Options) -> bytes:
    """A blocksieve_attention_args. It points into the arrays of `options`, which the caller holds."""
    mask, causal, scale, key_lengths, backend, window, streaming, _, packing, modifiers, chunks, eight_bit = options
    dropout, slopes, aligns = (None, None, False) if modifiers is None else modifiers
    q, k, v = inputs
    args = _native.ATTENTION_ARGS.pack(
        _native.ATTENTION_ARGS.size,
        q,
        k,
        v,
        out,
        lse,
        ABSENT if key_lengths is None else describe(key_lengths, "key_lengths", ("batch",)),
        ABSENT if mask is None else mask._describe(),
        0.0 if scale is None else scale,
        scale is not None,
        causal,
        0 if backend is None else ctypes.addressof(_native.BACKENDS[backend]),
        ABSENT if window is None else _window(*window),
        ABSENT if streaming is None else _streaming(streaming),
        ABSENT if packing is None else _packing(packing),
        ABSENT if dropout is None else _dropout(dropout),
        ABSENT if slopes is None else _slopes(slopes, q),
        aligns,
        eight_bit,
    )
    return args if chunks is None else _with_chunk_lengths(args, chunks)


def select_args(inputs: tuple[bytes, bytes], result: BlockMask, choice: Choice, options: Options) -> bytes:
    return _native.SELECT_ARGS.pack(
        _native.SELECT_ARGS.size,
        *inputs,
        ABSENT if options.key_lengths is None else describe(options.key_lengths, "key_lengths", ("batch",)),
        result._describe(),
        0.0 if options.scale is None else options.scale,
        options.scale is not None,
        options.causal,
        choice.budget,
        choice.by_top_p,
        not choice.spread,
        choice.sink is not None,
        0,
        choice.sink or 0,
        choice.local,
        choice.dense_queries,
    )


def _attend(args: bytes, kind: Kind, q: Array) -> int:
    """Gives the size of the workspace."""
    workspace_bytes = ctypes.c_size_t()
    if status := library.blocksieve_attention_query(args, None, workspace_bytes):
        check(status)
    context, _held_workspace = kind.context(q, workspace_bytes.value)
    if status := library.blocksieve_attention(args, context):
        check(status)
    return workspace_bytes.value


def _as_batch(packed: bytes) -> bytes:
    """Describes its `batch_view`."""
    address, dtype, device, total, heads, dim, _, by_token, by_head, by_dim, _ = _native.TENSOR.unpack(packed)
    return _native.TENSOR.pack(address, dtype, device, 1, heads, total, dim, 0, by_head, by_token, by_dim)


def _with_chunk_lengths(args: bytes, chunk_lengths: Array) -> bytes:
    _, *fields = _native.ATTENTION_ARGS.unpack(args)
    layout = _native.CHUNKED_ATTENTION_ARGS
    return layout.pack(layout.size, *fields, describe(chunk_lengths, "chunk_lengths", CHUNK_AXES))


def _window(left: int | None, right: int | None) -> bytes:
    return _native.WINDOW.pack(left is not None, right is not None, left or 0, right or 0)


def _streaming(streaming: Streaming) -> bytes:
    def fields(value: Any, name: str) -> tuple[int, bytes]:
        return (value, ABSENT) if isinstance(value, int) else (0, describe(value, name, ("heads",)))

    (sink, head_sinks), (local, head_locals) = fields(streaming.sink, "sink"), fields(streaming.local, "local")
    return _native.STREAMING.pack(True, 0, sink, local, head_sinks, head_locals, *(streaming.block or (0, 0)))


def _packing(packing: Packing) -> bytes:
    return _native.PACKING.pack(
        describe(packing.cu_seqlens_q, "cu_seqlens_q", ("sequences + 1",)),
        describe(packing.cu_seqlens_k, "cu_seqlens_k", ("sequences + 1",)),
        scalars.integer(packing.max_seqlen_q, "max_seqlen_q", 0, _native.MAX_TOKENS),
        scalars.integer(packing.max_seqlen_k, "max_seqlen_k", 0, _native.MAX_TOKENS),
    )


def _dropout(dropout: Dropout) -> bytes:
    return _native.DROPOUT.pack(dropout.probability, dropout.factor or 0.0, describe(dropout.seed, SEED, ("1",)))


def _slopes(slopes: Array, q: bytes) -> bytes:
    kind, heads = kind_of(slopes, "alibi_slopes"), _native.TENSOR.unpack(q)[4]
    if slopes.ndim != 2 and slopes.shape != (heads,):
        raise ValueError(f"alibi_slopes has shape {list(slopes.shape)}, expected [{heads}] or [batch or 1, {heads}]")
    described = kind.describe(slopes, "alibi_slopes")
    if slopes.ndim == 2:
        return described
    address, dtype, device, _, _, _, _, by_head, _, _, _ = _native.TENSOR.unpack(described)
    return pack_tensor(address, dtype, device, (1, heads), (0, by_head))
