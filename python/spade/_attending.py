"""One attention call for the heads of all groups, and its result back in the caller's order."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

import blocksieve as bs
from blocksieve import _stages
from spade._blocking import Blocked
from spade._groups import Group


def attend_dense(q: Tensor, k: Tensor, v: Tensor, key_lengths: Tensor | None = None) -> Tensor:
    """On [batch, tokens, heads, dim]."""
    for tensor, name in (q, "q"), (k, "k"), (v, "v"):
        if tensor.dim() != 4:
            raise ValueError(f"{name} has shape {list(tensor.shape)}, expected [batch, tokens, heads, dim]")
    with torch.autocast(q.device.type, enabled=False):  # The table chooses the dtype.
        out: Tensor = bs.attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), key_lengths=key_lengths)
    return out.transpose(1, 2).contiguous()


def attend_blocks(blocked: Blocked, groups: Sequence[Group], masks: Sequence[Tensor]) -> Tensor:
    """The result in the queries' slots."""
    volumes = [(group.scheme.queries.tiling.volume, group.scheme.keys.tiling.volume) for group in groups]
    block = [math.gcd(*side) for side in zip(*volumes)]
    _, heads, q_slots, _ = blocked.q.shape
    joined = masks[0].new_zeros((1, heads, q_slots // block[0], blocked.k.shape[2] // block[1]))
    for group, blocks, own_block in zip(groups, masks, volumes):
        for axis, own, common in zip((2, 3), own_block, block):
            blocks = blocks if own == common else blocks.repeat_interleave(own // common, axis)
        joined[:, :, : blocks.shape[2], : blocks.shape[3]].index_copy_(1, group.heads, blocks)
    mask = bs.BlockMask.from_dense(joined, block)
    out: Tensor = _stages.attention(blocked.q, blocked.k, blocked.v, mask, blocked.chunk_lengths)
    return out


def unblock(slots: Tensor, order: Tensor, tokens: int) -> Tensor:
    """To [1, tokens, heads, dim]. The order holds the prompt's padding too, so every token is written."""
    out = slots.new_empty((1, tokens, slots.shape[1], slots.shape[3]))
    _stages.scatter(slots, order, out.transpose(1, 2))
    return out
