"""Checks a call as native code would, and hands it to the back end `torch`."""

from __future__ import annotations

import math
from typing import Any

from torch import Tensor

from blocksieve._api.mask import BlockMask, mask_shape
from blocksieve._backends import torch as torch_backend
from blocksieve._backends.native import validation
from blocksieve._types.options import Choice, Options, upload_lists
from blocksieve.arrays.torch_memory import check_plain


def forward(q: Tensor, k: Tensor, v: Tensor, options: Options, with_lse: bool) -> tuple[Tensor, Tensor | None]:
    validation.check_attention(q, k, v, options)
    return torch_backend.forward(q, k, v, _rules(q, k, options), with_lse)


def backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, d_out: Tensor, d_lse: Tensor | None, options: Options
) -> tuple[Tensor, Tensor, Tensor]:
    validation.check_attention(q, k, v, options)
    for tensor, name in (out, "out"), (lse, "lse"), (d_out, "d_out"), (d_lse, "d_lse"):
        if tensor is not None:
            check_plain(tensor, name)
    if options.chunk_lengths is not None:
        raise ValueError("chunk_lengths is given, expected none in a backward pass")
    return torch_backend.backward(q, k, v, out, lse, d_out, d_lse, _rules(q, k, options))


def select(q: Tensor, k: Tensor, choice: Choice, options: Options) -> BlockMask:
    validation.check_select(q, k, choice, options)
    rules = _rules(q, k, options)
    bits = torch_backend.select(q, k, *choice[:4], rules.causal, rules.scale, rules.key_lengths, *choice[4:])
    return _mask(bits, mask_shape(q, k, choice.block)[3], choice.block)


def mask_from_dense(blocks: Tensor, block: tuple[int, int]) -> BlockMask:
    validation.check_blocks(blocks, block)
    return _mask(torch_backend.pack_blocks(blocks), blocks.shape[3], block)


def mask_from_indices(indices: Tensor, counts: Tensor, kv_blocks: int, block: tuple[int, int]) -> BlockMask:
    validation.check_lists(indices, counts, kv_blocks, block)
    return _mask(torch_backend.pack_indices(indices, counts, kv_blocks), kv_blocks, block)


def _mask(bits: Tensor, kv_blocks: int, block: tuple[int, int]) -> BlockMask:
    return BlockMask(bits.contiguous(), kv_blocks, block)


def _rules(q: Tensor, k: Tensor, options: Options) -> torch_backend.Rules:
    options = upload_lists(options, k)
    mask, streaming, packing = options.mask, options.streaming, options.packing
    fields: dict[str, Any] = {} if packing is None else packing._asdict()
    if mask is not None:
        fields.update(bits=mask._bits, kv_blocks=mask.shape[3], block=mask.block)
    if streaming is not None:
        fields.update(sink=streaming.sink, local=streaming.local, streaming_block=streaming.block)
    if options.modifiers is not None:
        dropout, slopes, aligns = options.modifiers
        fields.update(alibi_slopes=slopes, align_to_lengths=aligns)
        if dropout is not None:
            factor = dropout.factor or 1 / (1 - dropout.probability)
            fields.update(dropout=dropout.probability, seed=dropout.seed, kept_factor=factor)
    return torch_backend.Rules(
        causal=options.causal,
        scale=1 / math.sqrt(q.shape[3]) if options.scale is None else options.scale,
        key_lengths=options.key_lengths,  # type: ignore[arg-type]  # no longer a list
        window=options.window or (None, None),
        deterministic=options.deterministic,
        chunk_lengths=options.chunk_lengths,
        **fields,
    )
