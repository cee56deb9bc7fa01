"""blocksieve_gather, blocksieve_scatter and blocksieve_rank, on checked arguments. Nothing here waits for a device."""

from __future__ import annotations

import math
from collections.abc import Collection

import torch
from torch import Tensor

from blocksieve._abi.header import WORD_BITS
from blocksieve._backends.torch.common.arithmetic import plain_arithmetic
from blocksieve._backends.torch.common.bits import pack_blocks
from blocksieve._backends.torch.common.tiling import ceil_div, row_slices, slices
from blocksieve._backends.torch.select.ranking import Ranking, finite

# The most elements of tokens that are held in float32 at once, unless one head has more.
_SLICE_ELEMENTS = 1 << 25
_NORM_FLOOR = 1e-8


def gather(tokens: Tensor, order: Tensor, block: int, wanted: Collection[str]) -> dict[str, Tensor]:
    (batch, heads, count, dim), slots = tokens.shape, order.shape[2]
    blocks = ceil_div(slots, block)
    shapes = {"slots": (slots, dim), "cosines": (blocks,)}
    dtypes = {"cosines": torch.float32}
    results = {
        name: tokens.new_zeros((batch, heads, *shapes.get(name, (blocks, dim))), dtype=dtypes.get(name))
        for name in wanted
    }
    if tokens.numel() == 0 or slots == 0:
        return results
    block = min(block, slots)
    order = torch.nn.functional.pad(order, (0, blocks * block - slots), value=-1).expand(batch, heads, -1)
    with plain_arithmetic(tokens.device):
        for part in slices(heads, _SLICE_ELEMENTS // (batch * slots * dim)):
            places = order[:, part, :, None].long()
            is_empty = (places < 0) | (places >= count)
            taken = tokens[:, part].gather(2, places.clamp(0, count - 1).expand(-1, -1, -1, dim))
            taken.masked_fill_(is_empty, 0)
            by_block = [torch.unflatten(tensor, 2, (blocks, block)) for tensor in (taken, is_empty)]
            for name, result in results.items():
                result[:, part] = taken[:, :, :slots] if name == "slots" else _summary(name, *by_block)
    return results


def _summary(name: str, values: Tensor, is_empty: Tensor) -> Tensor:
    """Of [batch, heads, blocks, slots, dim], which has zeros in the empty slots."""
    if name == "mean":
        return values.sum(3, dtype=torch.float32) / (~is_empty).sum(3).clamp(min=1)
    if name == "maximum":
        return values.masked_fill(is_empty, -math.inf).amax(3).masked_fill_(is_empty.all(3), 0)
    if name == "minimum":
        return values.masked_fill(is_empty, math.inf).amin(3).masked_fill_(is_empty.all(3), 0)
    units = values.float() * (values.float().square().sum(4, keepdim=True) + _NORM_FLOOR).rsqrt()
    has_no_pair = (~is_empty).sum((3, 4)) < 2
    return (units.sum(3).square().sum(3) - units.square().sum((3, 4))).masked_fill_(has_no_pair, 0)


def scatter(slots: Tensor, order: Tensor, tokens: Tensor) -> None:
    batch, heads, count, dim = tokens.shape
    if tokens.numel() == 0 or slots.numel() == 0:
        return
    # Each token looks up its slot, because a list of the full slots would have a length that only the device knows.
    places = order.long().masked_fill((order < 0) | (order >= count), count)
    numbers = torch.arange(order.shape[2], device=order.device).expand_as(places)
    sources = places.new_full((*order.shape[:2], count + 1), -1).scatter_(2, places, numbers)
    sources = sources[:, :, :count, None].expand(batch, heads, -1, -1)
    for part in slices(heads, _SLICE_ELEMENTS // (batch * count * dim)):
        taken = slots[:, part].gather(2, sources[:, part].clamp(min=0).expand(-1, -1, -1, dim))
        tokens[:, part] = torch.where(sources[:, part] < 0, tokens[:, part], taken)


def rank(scores: Tensor, share: float | Tensor, by_top_p: bool) -> Tensor:
    """The words of the mask, by the rules of src/select/rules.hpp."""
    batch, heads, q_blocks, kv_blocks = scores.shape
    bits = scores.new_empty((batch, heads, q_blocks, ceil_div(kv_blocks, WORD_BITS)), dtype=torch.int32)
    if bits.numel() == 0:
        return bits
    budget = share.view(-1, 1, 1) if isinstance(share, Tensor) else share
    every_block = scores.new_ones(kv_blocks, dtype=torch.bool)
    with plain_arithmetic(scores.device):
        for rows in row_slices(q_blocks, batch * heads * kv_blocks):
            # Adding zero makes the two zeros one value, which a sort by bits would tell apart.
            some = finite(scores[:, :, rows]) + 0.0
            bits[:, :, rows] = pack_blocks(Ranking(some, every_block, ~every_block, budget, by_top_p).best(some))
    return bits
