"""One attention call for the heads of all groups, and its result back in the caller's order."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import blocksieve as bs
from blocksieve._api import stages
from spade._batches import Batch
from spade._blocking import Blocked


def attend_dense(q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None = None) -> Tensor:
    """On [batch, tokens, heads, dim]."""
    for tensor, name in (q, "q"), (k, "k"), (v, "v"):
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, expected [batch, tokens, heads, dim]")
    with torch.autocast(q.device.type, enabled=False):  # The table chooses the dtype.
        out: Tensor = bs.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), key_lengths=key_lengths)
    return out.transpose(1, 2).contiguous()


def attend_blocks(blocked: Blocked, batches: Sequence[Batch], masks: Sequence[bs.BlockMask]) -> Tensor:
    """The result in the queries' slots."""
    block = math.gcd(*(mask.block[0] for mask in masks)), math.gcd(*(mask.block[1] for mask in masks))
    _, heads, q_slots, _ = blocked.q.shape
    shape = 1, heads, q_slots // block[0], blocked.k.shape[2] // block[1]
    joined = blocked.q.new_zeros(stages.words_shape(shape), dtype=torch.int32)
    for batch, own in zip(batches, masks):
        words = stages.words_of(own if own.block == block else _in_smaller_blocks(own, block))
        joined[:, :, : words.shape[2], : words.shape[3]].index_copy_(1, batch.heads, words)
    mask = stages.mask_of(joined, shape[3], block)
    out: Tensor = stages.attention(blocked.q, blocked.k, blocked.v, mask, blocked.chunk_lengths)
    return out


def unblock(slots: Tensor, order: Tensor, tokens: int) -> Tensor:
    """To [1, tokens, heads, dim]. The order holds the prompt's padding too, so every token is written."""
    out = slots.new_empty((1, tokens, slots.shape[1], slots.shape[3]))
    stages.scatter(slots, order, out.transpose(1, 2))
    return out


def _in_smaller_blocks(mask: bs.BlockMask, block: tuple[int, int]) -> bs.BlockMask:
    blocks = mask.to_dense()
    for axis, own, common in zip((2, 3), mask.block, block):
        blocks = blocks.repeat_interleave(own // common, axis)
    return bs.BlockMask.from_dense(blocks, block)
