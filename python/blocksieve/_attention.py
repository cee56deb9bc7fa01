"""attention and backends."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any

from blocksieve import _arguments, _native
from blocksieve._arguments import KV_AXES, Q_AXES
from blocksieve._mask import BlockMask
from blocksieve.arrays import Array, describe, describe_constant, is_traced, kind_of, type_text


def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: BlockMask | None = None,
    causal: bool = False,
    scale: float | None = None,
    key_lengths: Array | Sequence[int] | None = None,
    return_lse: bool = False,
    precision: str = "full",
    backend: str | None = None,
) -> Any:
    """softmax(scale * q k^T) v, over the blocks that `mask` keeps.

    Args:
        q: [batch, heads, q_tokens, dim], with any strides: a torch tensor, a NumPy array or a CuPy array.
        k, v: [batch, kv_heads, kv_tokens, dim], of q's dtype and on its device. kv_heads divides heads.
        mask: None for dense attention.
        causal: query i sees key j if j <= i + kv_tokens - q_tokens.
        scale: 1 / sqrt(dim) by default.
        key_lengths: integers [batch], as a list or on q's device. Hides the keys from that position on.
        return_lse: also return the logarithm of each softmax's denominator, float32 [batch, heads, q_tokens].
        precision: "full", which multiplies in the inputs' dtype or better and sums in float32.
        backend: one of `backends(q)`; by default the first.

    Returns:
        out, of q's kind, dtype and layout; or (out, lse). A query that sees no key gets zeros and -inf.
    """
    if precision != "full":
        raise ValueError(f"precision is {precision!r}, expected 'full'")
    if mask is not None and not isinstance(mask, BlockMask):
        raise TypeError(f"mask is {type_text(type(mask))}, expected a BlockMask (see BlockMask.from_dense) or None")
    if backend is not None and not isinstance(backend, str):
        raise TypeError(f"backend is {backend!r}, expected a name or None")
    return_lse = _arguments.flag(return_lse, "return_lse")
    if is_traced(type(q), type(k), type(v)):
        from blocksieve import _torch_ops

        return _torch_ops.attention(q, k, v, mask, causal, scale, key_lengths, return_lse, backend)
    inputs = describe_constant(q, "q", Q_AXES), describe_constant(k, "k", KV_AXES), describe_constant(v, "v", KV_AXES)
    _arguments.check_tokens(q, "q")
    kind = kind_of(q, "q")
    lengths, _held_lengths = _arguments.key_lengths_field(key_lengths, kind, k)
    out = kind.empty_like(q)
    lse = kind.empty(q, q.shape[:3], "float32") if return_lse else None
    name = None if backend is None else ctypes.create_string_buffer(backend.encode())
    args = _native.ATTENTION_ARGS.pack(
        _native.ATTENTION_ARGS.size,
        *inputs,
        kind.describe(out, "out"),
        _native.ABSENT if lse is None else kind.describe(lse, "lse"),
        lengths,
        _native.ABSENT if mask is None else mask._describe(),
        *_arguments.scale_fields(scale),
        _arguments.flag(causal, "causal"),
        0 if name is None else ctypes.addressof(name),
    )
    workspace_bytes = ctypes.c_size_t()
    _native.check(_native.library.blocksieve_attention_query(args, None, workspace_bytes))
    context, _held_workspace = kind.context(q, workspace_bytes.value)
    _native.check(_native.library.blocksieve_attention(args, context))
    return (out, lse) if return_lse else out


def backends(q: Array) -> list[str]:
    """The names of the back ends that can run here on a tensor of q's device, dtype and head size, best first."""
    address, dtype, device, *sizes = _native.TENSOR.unpack(describe(q, "q", Q_AXES))
    no_tokens = _native.TENSOR.pack(address, dtype, device, 1, 1, 0, sizes[3], 0, 0, 0, 1)

    def can_run(backend: str) -> bool:
        name = ctypes.create_string_buffer(backend.encode())
        fields = *[no_tokens] * 4, *[_native.ABSENT] * 3, 0.0, False, False, ctypes.addressof(name)
        args = _native.ATTENTION_ARGS.pack(_native.ATTENTION_ARGS.size, *fields)
        try:
            _native.check(_native.library.blocksieve_attention_query(args, None, None))
        except _native.UnsupportedError:
            return False
        return True

    return [backend for backend in _native.backend_names() if can_run(backend)]
