"""Random inputs, and one call of a back end checked against the reference.

Values are drawn on the CPU, so that every device is given the same ones.
"""

from __future__ import annotations

import math

import torch

import blocksieve as bs
from reference import assert_accurate


def random_qkv(device, dtype=torch.bfloat16, *, batch=1, heads=2, kv_heads=None, queries=300, keys=None, dim=64):
    kv_shape = (batch, heads if kv_heads is None else kv_heads, queries if keys is None else keys, dim)
    return [torch.randn(shape).to(dtype).to(device) for shape in ((batch, heads, queries, dim), kv_shape, kv_shape)]


def mask_shape(q, k, block):
    return (*q.shape[:2], math.ceil(q.shape[2] / block[0]), math.ceil(k.shape[2] / block[1]))


def random_blocks(q, k, block, density=0.5):
    return (torch.rand(mask_shape(q, k, block)) < density).to(q.device)


def hide_past(key_lengths, *tensors):
    """Fills the keys past each length with NaN, and gives the lengths as a tensor beside them."""
    for tensor in tensors:
        for batch, length in enumerate(key_lengths):
            tensor[batch, :, length:] = math.nan
    return torch.tensor(key_lengths, dtype=torch.int32, device=tensors[0].device)


def soil_free_memory(q):
    """The allocator is likely to hand these bytes out next, so an element that a kernel leaves unwritten is NaN."""
    return torch.full_like(q, math.nan), q.new_full(q.shape[:3], math.nan, dtype=torch.float32)


def check_attention(backend, q, k, v, blocks=None, block=(128, 128), rows=None, **options):
    """Runs the back end, holds out and lse to the accuracy rule, and gives them."""
    mask = None if blocks is None else bs.BlockMask.from_dense(blocks, block)
    soil_free_memory(q)
    out, lse = backend.attention(q, k, v, mask, return_lse=True, **options)
    assert_accurate(out, q, k, v, lse=lse, rows=rows, blocks=blocks, block=block, **options)
    return out, lse
