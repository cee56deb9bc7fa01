"""Attention and its backward pass."""

from __future__ import annotations

import ctypes
from typing import Any

from blocksieve._abi import header, library
from blocksieve._abi.header import ABSENT
from blocksieve._abi.library import lib
from blocksieve._arguments import scalars
from blocksieve._arguments.uploads import upload_lists
from blocksieve._backends.native import args_cache
from blocksieve._backends.native.calling import call, describe_inputs, describe_mask
from blocksieve._types.options import SEED, DropoutOptions, Options, Packing, Streaming
from blocksieve._types.shapes import KV_AXES, Q_AXES, batch_view
from blocksieve.arrays import Array, describe, kind_of
from blocksieve.arrays.kind import pack_tensor

LSE_AXES = Q_AXES[:3]
CHUNK_AXES = ("batch or 1", "kv_heads or 1", "chunks")


def forward(q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> tuple[Array, Array]:
    """Each Python call shows in the host time, so a check is called only once it may fail."""
    repeated = args_cache.call_of("with lse" if with_lse else "plain", q, k, v, (), options)
    if repeated is not None and (results := args_cache.repeat_forward(repeated)):
        return results
    inputs = describe(q, "q", Q_AXES), describe(k, "k", KV_AXES), describe(v, "v", KV_AXES)
    if q.shape[2] > header.MAX_TOKENS:
        scalars.check_tokens(q, "q", header.MAX_TOKENS if options.packing is None else header.MAX_PACKED_TOKENS)
    kind, uploaded = kind_of(q, "q"), upload_lists(options, k)
    out = kind.empty_like(q)
    lse = kind.empty(q, q.shape[:3], "float32") if with_lse else None
    args = attention_args(inputs, kind.describe_new(out), kind.describe_new(lse) if with_lse else ABSENT, uploaded)
    workspace_bytes = call(lib.blocksieve_attention, lib.blocksieve_attention_query, args, kind, q)
    if repeated is not None and uploaded is options:
        args_cache.keep_forward(repeated, args, lse, workspace_bytes)
    return out, lse


def packed_forward(q: Array, k: Array, v: Array, options: Options, with_lse: bool) -> tuple[Array, Array]:
    """`forward` on arrays that are known to be [total, heads, dim], whose views would add half to the host time."""
    repeated = args_cache.call_of("packed, with lse" if with_lse else "packed", q, k, v, (), options)
    if repeated is not None and (results := args_cache.repeat_forward(repeated)):
        return results
    kind, (total, heads, _) = kind_of(q, "q"), q.shape
    of_k, of_v = kind_of(k, "k").describe, kind_of(v, "v").describe
    inputs = _as_batch(kind.describe(q, "q")), _as_batch(of_k(k, "k")), _as_batch(of_v(v, "v"))
    if total > header.MAX_PACKED_TOKENS:
        scalars.check_tokens(batch_view(q), "q", header.MAX_PACKED_TOKENS)
    uploaded = options
    if options.key_lengths is not None or options.streaming is not None or options.modifiers is not None:
        uploaded = upload_lists(options, batch_view(k))
    out = kind.empty_like(q)
    lse: Array = kind.empty(q, (1, heads, total), "float32") if with_lse else None
    of_results = _as_batch(kind.describe_new(out)), kind.describe_new(lse) if with_lse else ABSENT
    args = attention_args(inputs, *of_results, uploaded)
    workspace_bytes = call(lib.blocksieve_attention, lib.blocksieve_attention_query, args, kind, q)
    lse = lse[0] if with_lse else None
    if repeated is not None and uploaded is options:
        args_cache.keep_forward(repeated, args, lse, workspace_bytes)
    return out, lse


def backward(
    q: Array, k: Array, v: Array, out: Array, lse: Array, d_out: Array, d_lse: Array | None, options: Options
) -> tuple[Array, Array, Array]:
    others = (d_out, out, lse) if d_lse is None else (d_out, d_lse, out, lse)
    repeated = args_cache.call_of("backward", q, k, v, others, options)
    if repeated is not None and (results := args_cache.repeat_backward(repeated)):
        return results
    inputs = describe_inputs(q, k, v)
    kind, uploaded = kind_of(q, "q"), upload_lists(options, k)
    forward_args = attention_args(inputs, describe(out, "out", Q_AXES), describe(lse, "lse", LSE_AXES), uploaded)
    held_forward_args = ctypes.create_string_buffer(forward_args)
    dq, dk, dv = kind.empty_like(q), kind.empty_like(k), kind.empty_like(v)
    args = header.BACKWARD_ARGS.pack(
        header.BACKWARD_ARGS.size,
        ctypes.addressof(held_forward_args),
        describe(d_out, "d_out", Q_AXES),
        ABSENT if d_lse is None else describe(d_lse, "d_lse", LSE_AXES),
        kind.describe_new(dq),
        kind.describe_new(dk),
        kind.describe_new(dv),
        options.deterministic,
        0,
    )
    workspace_bytes = call(lib.blocksieve_backward, lib.blocksieve_backward_query, args, kind, q)
    if repeated is not None and uploaded is options:
        args_cache.keep_backward(repeated, forward_args, args, workspace_bytes)
    return dq, dk, dv


def attention_args(inputs: tuple[bytes, bytes, bytes], out: bytes, lse: bytes, options: Options) -> bytes:
    """A blocksieve_attention_args. It points into the arrays of `options`, which the caller holds."""
    mask, causal, scale, key_lengths, backend, window, streaming, _, packing, modifiers, chunks, eight_bit = options
    dropout, slopes, aligns = (None, None, False) if modifiers is None else modifiers
    q, k, v = inputs
    return header.ATTENTION_ARGS.pack(
        header.ATTENTION_ARGS.size,
        q,
        k,
        v,
        out,
        lse,
        ABSENT if key_lengths is None else describe(key_lengths, "key_lengths", ("batch",)),
        ABSENT if mask is None else describe_mask(mask),
        0.0 if scale is None else scale,
        scale is not None,
        causal,
        0 if backend is None else ctypes.addressof(library.BACKENDS[backend]),
        ABSENT if window is None else _window(*window),
        ABSENT if streaming is None else _streaming(streaming),
        ABSENT if packing is None else _packing(packing),
        ABSENT if dropout is None else _dropout(dropout),
        ABSENT if slopes is None else _slopes(slopes, q),
        aligns,
        eight_bit,
        ABSENT if chunks is None else describe(chunks, "chunk_lengths", CHUNK_AXES),
    )


def _as_batch(packed: bytes) -> bytes:
    """Describes its `batch_view`."""
    address, dtype, device, total, heads, dim, _, by_token, by_head, by_dim, _ = header.TENSOR.unpack(packed)
    return header.TENSOR.pack(address, dtype, device, 1, heads, total, dim, 0, by_head, by_token, by_dim)


def _window(left: int | None, right: int | None) -> bytes:
    return header.WINDOW.pack(left is not None, right is not None, left or 0, right or 0)


def _streaming(streaming: Streaming) -> bytes:
    def fields(value: Any, name: str) -> tuple[int, bytes]:
        return (value, ABSENT) if isinstance(value, int) else (0, describe(value, name, ("heads",)))

    (sink, head_sinks), (local, head_locals) = fields(streaming.sink, "sink"), fields(streaming.local, "local")
    return header.STREAMING.pack(True, 0, sink, local, head_sinks, head_locals, *(streaming.block or (0, 0)))


def _packing(packing: Packing) -> bytes:
    return header.PACKING.pack(
        describe(packing.cu_seqlens_q, "cu_seqlens_q", ("sequences + 1",)),
        describe(packing.cu_seqlens_k, "cu_seqlens_k", ("sequences + 1",)),
        scalars.integer(packing.max_seqlen_q, "max_seqlen_q", 0, header.MAX_TOKENS),
        scalars.integer(packing.max_seqlen_k, "max_seqlen_k", 0, header.MAX_TOKENS),
    )


def _dropout(dropout: DropoutOptions) -> bytes:
    return header.DROPOUT.pack(dropout.probability, dropout.factor or 0.0, describe(dropout.seed, SEED, ("1",)))


def _slopes(slopes: Array, q: bytes) -> bytes:
    kind, heads = kind_of(slopes, "alibi_slopes"), header.TENSOR.unpack(q)[4]
    if slopes.ndim != 2 and slopes.shape != (heads,):
        raise ValueError(f"alibi_slopes has shape {list(slopes.shape)}, expected [{heads}] or [batch or 1, {heads}]")
    described = kind.describe(slopes, "alibi_slopes")
    if slopes.ndim == 2:
        return described
    address, dtype, device, _, _, _, _, by_head, _, _, _ = header.TENSOR.unpack(described)
    return pack_tensor(address, dtype, device, (1, heads), (0, by_head))
