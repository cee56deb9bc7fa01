"""The operators that make and read masks. A mask passes through them as its bits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from blocksieve import _dispatch
from blocksieve._api.mask import BLOCK_AXES, LIST_AXES, ROW_AXES, BlockMask, bits_shape, mask_shape
from blocksieve._arguments import scalars
from blocksieve._arguments.scalars import KV_AXES, Q_AXES
from blocksieve._torch_ops.common import check_tensors, define, either, follow_autocast, join_mask, split_lengths
from blocksieve._types.options import Choice, Options


def select(q: Tensor, k: Tensor, choice: Choice, options: Options) -> BlockMask:
    check_tensors((q, "q", Q_AXES), (k, "k", KV_AXES))
    lengths = split_lengths(options.key_lengths, q, k)
    bits = torch.ops.blocksieve.select(q.detach(), k.detach(), *choice, options.causal, options.scale, *lengths)
    return BlockMask(bits, mask_shape(q, k, choice.block)[3], choice.block)


def mask_from_dense(blocks: Tensor, block: tuple[int, int]) -> BlockMask:
    check_tensors((blocks, "blocks", BLOCK_AXES))
    return BlockMask(torch.ops.blocksieve.mask_from_dense(blocks, block), blocks.shape[3], block)


def mask_from_indices(indices: Tensor, counts: Tensor, kv_blocks: int, block: tuple[int, int]) -> BlockMask:
    check_tensors((indices, "indices", LIST_AXES), (counts, "counts", ROW_AXES))
    if not isinstance(kv_blocks, (torch.SymInt, Tensor)):  # A traced size, which the kernel checks.
        kv_blocks = scalars.block_count(kv_blocks)
    return BlockMask(torch.ops.blocksieve.mask_from_indices(indices, counts, kv_blocks, block), kv_blocks, block)


def mask_to_dense(mask: BlockMask) -> Any:
    check_tensors((mask._bits, "mask", BLOCK_AXES))
    return torch.ops.blocksieve.mask_to_dense(mask._bits, mask.shape[3], mask.block)


def _run_select(q: Tensor, k: Tensor, budget: float, by_top_p: bool, spread: bool, block: list[int], *rest: Any) -> Any:
    sink, local, dense_queries, causal, scale, *lengths = rest
    choice = Choice(budget, by_top_p, spread, scalars.block_size(block), sink, local, dense_queries)
    return _dispatch.select(q, k, choice, Options(None, causal, scale, either(*lengths)))._bits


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
    lambda blocks, block: BlockMask.from_dense(blocks, block)._bits,
    lambda blocks, block: _fake_bits(blocks, blocks.shape),
)
define(
    "mask_from_indices",
    "(Tensor indices, Tensor counts, SymInt kv_blocks, int[] block) -> Tensor",
    lambda indices, counts, kv_blocks, block: BlockMask.from_indices(indices, counts, kv_blocks, block)._bits,
    lambda indices, counts, kv_blocks, block: _fake_bits(indices, (*indices.shape[:3], kv_blocks)),
)
define(
    "mask_to_dense",
    "(Tensor bits, SymInt kv_blocks, int[] block) -> Tensor",
    lambda bits, kv_blocks, block: join_mask(bits, kv_blocks, block).to_dense().contiguous(),
    lambda bits, kv_blocks, block: bits.new_empty((*bits.shape[:3], kv_blocks), dtype=torch.bool),
)
