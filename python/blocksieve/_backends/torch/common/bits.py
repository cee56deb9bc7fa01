"""A mask's words, to and from its other forms. Nothing here waits for the device."""

from __future__ import annotations

import torch
from torch import Tensor

from blocksieve._abi.header import WORD_BITS
from blocksieve._backends.torch.common.tiling import ceil_div, row_slices


def pack_blocks(blocks: Tensor) -> Tensor:
    """bool [..., kv_blocks] to int32 [..., words]."""
    *rows, kv_blocks = blocks.shape
    words = ceil_div(kv_blocks, WORD_BITS)
    if blocks.numel() == 0:
        return blocks.new_zeros((*rows, words), dtype=torch.int32)
    flags = blocks.new_zeros((*rows, words * WORD_BITS), dtype=torch.uint8)
    flags[..., :kv_blocks] = blocks.view(torch.uint8) != 0  # a bool that was viewed from bytes may hold more than 1
    return flags.view(*rows, -1, 8).mul_(_bits_of_a_byte(blocks)).sum(-1, dtype=torch.uint8).view(torch.int32)


def unpack_blocks(bits: Tensor, kv_blocks: int) -> Tensor:
    """int32 [..., words] to bool [..., kv_blocks]."""
    if bits.numel() == 0:
        return bits.new_zeros((*bits.shape[:-1], kv_blocks), dtype=torch.bool)
    flags = bits.view(torch.uint8)[..., None] & _bits_of_a_byte(bits)
    return flags.flatten(-2)[..., :kv_blocks] != 0


def pack_indices(indices: Tensor, counts: Tensor, kv_blocks: int) -> Tensor:
    """Row r keeps the blocks indices[r, :counts[r]]. A count is clamped, and an index out of range is ignored."""
    batch, heads, q_blocks, entries = indices.shape
    bits = indices.new_empty((batch, heads, q_blocks, ceil_div(kv_blocks, WORD_BITS)), dtype=torch.int32)
    places = torch.arange(entries, device=indices.device)
    for rows in row_slices(q_blocks, batch * heads * max(kv_blocks, entries)):
        listed = indices[:, :, rows].long()
        is_ignored = (places >= counts[:, :, rows, None]) | (listed < 0) | (listed >= kv_blocks)
        blocks = listed.new_zeros((*listed.shape[:3], kv_blocks + 1), dtype=torch.bool)
        blocks.scatter_(3, listed.masked_fill(is_ignored, kv_blocks), True)
        bits[:, :, rows] = pack_blocks(blocks[..., :kv_blocks])
    return bits


def _bits_of_a_byte(like: Tensor) -> Tensor:
    return (2 ** torch.arange(8, device=like.device)).to(torch.uint8)
