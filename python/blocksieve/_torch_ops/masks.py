"""The operators that make and read masks. A mask passes through them as its bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from blocksieve import _dispatch
from blocksieve._arguments import scalars
from blocksieve._torch_ops.common import check_tensors, define, either, follow_autocast, join_mask, split_lengths
from blocksieve._types.mask import MaskBits
from blocksieve._types.options import Options, SelectOptions
from blocksieve._types.shapes import BLOCK_AXES, KV_AXES, LIST_AXES, Q_AXES, ROW_AXES, bits_shape, mask_shape


def select(q: Tensor, k: Tensor, selection: SelectOptions, options: Options) -> MaskBits:
    check_tensors((q, "q", Q_AXES), (k, "k", KV_AXES))
    lengths = split_lengths(options.key_lengths, q, k)
    bits = torch.ops.blocksieve.select(q.detach(), k.detach(), *selection, options.causal, options.scale, *lengths)
    return MaskBits(bits, mask_shape(q, k, selection.block)[3], selection.block)


def mask_from_dense(blocks: Tensor, block: tuple[int, int]) -> MaskBits:
    check_tensors((blocks, "blocks", BLOCK_AXES))
    return MaskBits(torch.ops.blocksieve.mask_from_dense(blocks, block), blocks.shape[3], block)


def mask_from_indices(indices: Tensor, counts: Tensor, kv_blocks: int, block: tuple[int, int]) -> MaskBits:
    check_tensors((indices, "indices", LIST_AXES), (counts, "counts", ROW_AXES))
    if not isinstance(kv_blocks, (torch.SymInt, Tensor)):  # A traced size, which the kernel checks.
        kv_blocks = scalars.block_count(kv_blocks)
    return MaskBits(torch.ops.blocksieve.mask_from_indices(indices, counts, kv_blocks, block), kv_blocks, block)


def mask_to_dense(mask: MaskBits) -> Any:
    check_tensors((mask._bits, "mask", BLOCK_AXES))
    return torch.ops.blocksieve.mask_to_dense(mask._bits, mask.shape[3], mask.block)


def count_pairs(mask: MaskBits, q_tokens: int, kv_tokens: int, options: Options) -> Any:
    arguments = mask._bits, mask.shape[3], mask.block, q_tokens, kv_tokens, options.causal, options.key_lengths
    return torch.ops.blocksieve.count_pairs(*arguments)


def _run_count(bits: Tensor, kv_blocks: int, block: list[int], q_tokens: int, kv_tokens: int, *rules: Any) -> Any:
    causal, key_lengths = rules
    options = Options(causal=causal, key_lengths=key_lengths)
    return _dispatch.count_pairs(join_mask(bits, kv_blocks, block), q_tokens, kv_tokens, options)


def _run_select(q: Tensor, k: Tensor, budget: float, by_top_p: bool, spread: bool, block: list[int], *rest: Any) -> Any:
    sink, local, dense_queries, causal, scale, *lengths = rest
    selection = SelectOptions(budget, by_top_p, spread, scalars.block_size(block), sink, local, dense_queries)
    return _dispatch.select(q, k, selection, Options(None, causal, scale, either(*lengths)))._bits


def _run_from_indices(indices: Tensor, counts: Tensor, kv_blocks: int, block: list[int]) -> Any:
    return _dispatch.mask_from_indices(indices, counts, scalars.block_count(kv_blocks), scalars.block_size(block))._bits


def _fake_bits(like: Tensor, shape: Sequence[int]) -> Tensor:
    return like.new_empty(bits_shape(shape), dtype=torch.int32)


define(
    "select",
    "(Tensor q, Tensor k, float budget, bool by_top_p, bool spread, int[] block, SymInt? sink, SymInt local,"
    " SymInt dense_queries, bool causal, float? scale, Tensor? key_lengths, SymInt[]? length_list) -> Tensor",
    _run_select,
    lambda q, k, budget, by_top_p, spread, block, *rest: _fake_bits(q, mask_shape(q, k, block)),
)
follow_autocast("select")
define(
    "mask_from_dense",
    "(Tensor blocks, int[] block) -> Tensor",
    lambda blocks, block: _dispatch.mask_from_dense(blocks, scalars.block_size(block))._bits,
    lambda blocks, block: _fake_bits(blocks, blocks.shape),
)
define(
    "mask_from_indices",
    "(Tensor indices, Tensor counts, SymInt kv_blocks, int[] block) -> Tensor",
    _run_from_indices,
    lambda indices, counts, kv_blocks, block: _fake_bits(indices, (*indices.shape[:3], kv_blocks)),
)
define(
    "mask_to_dense",
    "(Tensor bits, SymInt kv_blocks, int[] block) -> Tensor",
    lambda bits, kv_blocks, block: _dispatch.mask_to_dense(join_mask(bits, kv_blocks, block)).contiguous(),
    lambda bits, kv_blocks, block: bits.new_empty((*bits.shape[:3], kv_blocks), dtype=torch.bool),
)
define(
    "count_pairs",
    "(Tensor bits, SymInt kv_blocks, int[] block, SymInt q_tokens, SymInt kv_tokens, bool causal, Tensor? key_lengths)"
    " -> Tensor",
    _run_count,
    lambda bits, *rest: bits.new_empty((*bits.shape[:2], 2), dtype=torch.int64),
)
