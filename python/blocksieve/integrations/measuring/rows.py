"""Estimates a sparse call's error by attending some of its rows exactly."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from blocksieve._api.attention import attention
from blocksieve._arguments.uploads import upload_lists
from blocksieve._types.options import Options
from blocksieve.integrations.sparse_call import SparseCall


def approximated_places(call: SparseCall) -> range:
    """Where `q_order` has the queries that are not exact: at the grid's end, by src/video/stages/layout.hpp."""
    choice, keys = call.choice, call.k.shape[2]
    cached = keys - call.q.shape[2]
    end = keys if choice.grid is None else choice.grid_start + math.prod(choice.grid)
    reached, count = max(choice.grid_start, cached), 0
    for start, stop in (*sorted(map(tuple, choice.exact or ())), (end, end)):
        count += max(min(start, end) - reached, 0)
        reached = max(reached, stop)
    return range(end - cached - count, end - cached)


def sampled_norms(call: SparseCall, places: range, count: int, seed: int) -> Tensor:
    """float32 [2] on the device: the norms of sparse - dense and of dense, over `count` rows of each head."""
    q, k, v, out = (tensor.detach() for tensor in (call.q, call.k, call.v, call.out))
    rows = _drawn(call.choice.q_order, places, min(count, len(places)), seed)
    index = rows[..., None].expand(-1, -1, -1, q.shape[3])
    lengths = upload_lists(Options(key_lengths=call.choice.key_lengths), k).key_lengths
    dense = attention(q.gather(2, index), k, v, scale=call.scale, key_lengths=lengths).float()
    norms = torch.stack([torch.linalg.vector_norm(x, dim=3) for x in (out.gather(2, index) - dense, dense)])
    if isinstance(lengths, Tensor) and q.shape[2] == k.shape[2]:
        norms = norms.masked_fill(rows >= lengths[:, None, None], 0)  # Padding may hold anything, NaN too.
    total: Tensor = torch.linalg.vector_norm(norms.flatten(1), dim=1)
    return total


def relative_error(norms: Tensor) -> float:
    """Waits for the device."""
    miss, size = norms.tolist()
    if not math.isfinite(miss + size):
        return math.nan
    return float(miss / size if size else miss > 0)


def _drawn(order: Tensor, places: range, count: int, seed: int) -> Tensor:
    """[batch, heads, count]: a query from each of `count` equal stretches of the places.

    The order keeps like queries together, and they err alike, so this misses fewer kinds than a draw from all would.
    """
    device, size = order.device, len(places)
    generator = torch.Generator(device).manual_seed(seed)
    offsets = torch.randint(size, (*order.shape[:2], count), generator=generator, device=device)
    starts = torch.arange(places.start * count, places.stop * count, size, device=device)
    return order.gather(2, (starts + offsets) // count).long()
