"""Options as the flat arguments of an operator, which can be only tensors, numbers, strings and lists of numbers."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor

from blocksieve._arguments.options import checked_backend
from blocksieve._arguments.scalars import is_array
from blocksieve._torch_ops.common import check_tensor, either, join_mask, split_lengths
from blocksieve._types.options import SEED, DropoutOptions, Modifiers, Options, Packing, Streaming

SCHEMA = (
    "Tensor? bits, Tensor? key_lengths, Tensor? head_sinks, Tensor? head_locals, Tensor? cu_seqlens_q,"
    " Tensor? cu_seqlens_k, Tensor? seed, Tensor? alibi_slopes,"
    " SymInt kv_blocks, int[]? block, bool causal, float? scale, SymInt[]? length_list,"
    " SymInt? left, SymInt? right, SymInt? sink, SymInt? local, SymInt[]? sink_list, SymInt[]? local_list,"
    " int[]? streaming_block, SymInt max_seqlen_q, SymInt max_seqlen_k, bool deterministic, str? backend,"
    " float dropout, SymInt? seed_number, float? factor, bool align_to_lengths, bool eight_bit, bool is_differentiated"
)
TENSORS = SCHEMA.count("Tensor")  # They come first, because autograd saves them apart from the rest.


class Flat(NamedTuple):
    """The arguments of SCHEMA."""

    bits: Tensor | None
    key_lengths: Tensor | None
    head_sinks: Tensor | None
    head_locals: Tensor | None
    cu_seqlens_q: Tensor | None
    cu_seqlens_k: Tensor | None
    seed: Tensor | None
    alibi_slopes: Tensor | None
    kv_blocks: int
    block: Any
    causal: bool
    scale: float | None
    length_list: list[int] | None
    left: int | None
    right: int | None
    sink: int | None
    local: int | None
    sink_list: list[int] | None
    local_list: list[int] | None
    streaming_block: Any
    max_seqlen_q: int
    max_seqlen_k: int
    deterministic: bool
    backend: str | None
    dropout: float
    seed_number: int | None
    factor: float | None
    align_to_lengths: bool
    eight_bit: bool
    is_differentiated: bool  # A compiled graph's kernels cannot tell: their tensors never require a gradient.


def flatten(options: Options, q: Tensor, k: Tensor, is_differentiated: bool) -> Flat:
    mask, streaming, packing = options.mask, options.streaming, options.packing
    key_lengths, length_list = split_lengths(options.key_lengths, q, k)
    head_sinks, sink_list, sink = _split_forms(None if streaming is None else streaming.sink, "sink", q)
    head_locals, local_list, local = _split_forms(None if streaming is None else streaming.local, "local", q)
    dropout, slopes, aligns = (None, None, False) if options.modifiers is None else options.modifiers
    seed, _, seed_number = _split_forms(None if dropout is None else dropout.seed, SEED, q)
    return Flat(
        bits=None if mask is None else check_tensor(mask._bits, "mask", q),
        key_lengths=key_lengths,
        head_sinks=head_sinks,
        head_locals=head_locals,
        cu_seqlens_q=None if packing is None else check_tensor(packing.cu_seqlens_q, "cu_seqlens_q", q),
        cu_seqlens_k=None if packing is None else check_tensor(packing.cu_seqlens_k, "cu_seqlens_k", q),
        seed=seed,
        alibi_slopes=None if slopes is None else check_tensor(slopes, "alibi_slopes", q),
        kv_blocks=0 if mask is None else mask.shape[3],
        block=None if mask is None else mask.block,
        causal=options.causal,
        scale=options.scale,
        length_list=length_list,
        left=None if options.window is None else options.window[0],
        right=None if options.window is None else options.window[1],
        sink=sink,
        local=local,
        sink_list=sink_list,
        local_list=local_list,
        streaming_block=None if streaming is None else streaming.block,
        max_seqlen_q=0 if packing is None else packing.max_seqlen_q,
        max_seqlen_k=0 if packing is None else packing.max_seqlen_k,
        deterministic=options.deterministic,
        backend=options.backend,
        dropout=0.0 if dropout is None else dropout.probability,
        seed_number=seed_number,
        factor=None if dropout is None else dropout.factor,
        align_to_lengths=aligns,
        eight_bit=options.eight_bit,
        is_differentiated=is_differentiated,
    )


def unflatten(flat: Flat) -> Options:
    sink = either(flat.head_sinks, flat.sink_list, flat.sink)
    local = either(flat.head_locals, flat.local_list, flat.local)
    streaming_block = None if flat.streaming_block is None else tuple(flat.streaming_block)
    packing = Packing(flat.cu_seqlens_q, flat.cu_seqlens_k, flat.max_seqlen_q, flat.max_seqlen_k)
    dropout = DropoutOptions(flat.dropout, either(flat.seed, flat.seed_number), flat.factor) if flat.dropout else None
    is_modified = dropout is not None or flat.alibi_slopes is not None or flat.align_to_lengths
    return Options(
        mask=None if flat.bits is None else join_mask(flat.bits, flat.kv_blocks, flat.block),
        causal=flat.causal,
        scale=flat.scale,
        key_lengths=either(flat.key_lengths, flat.length_list),
        backend=None if flat.backend is None else checked_backend(flat.backend),  # Another build may have traced it.
        window=(flat.left, flat.right),
        streaming=None if sink is None else Streaming(sink, local, streaming_block),
        deterministic=flat.deterministic,
        packing=None if flat.cu_seqlens_q is None else packing,
        modifiers=Modifiers(dropout, flat.alibi_slopes, flat.align_to_lengths) if is_modified else None,
        eight_bit=flat.eight_bit and not flat.is_differentiated,
    )


def _split_forms(value: Any, name: str, q: Tensor) -> tuple[Tensor | None, list[int] | None, int | None]:
    if isinstance(value, list):
        return None, value, None
    return (check_tensor(value, name, q), None, None) if is_array(value) else (None, None, value)
