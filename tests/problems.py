"""Random inputs, and one call of a back end checked against the reference.

Values are drawn on the CPU, so that every device is given the same ones, unless there are too many for that.
"""

from __future__ import annotations

import math

import pytest
import torch

import blocksieve as bs
from reference import assert_accurate

TUNED_BLOCKS = [(128, 128), (128, 64), (64, 64)]
LARGEST_CPU_DRAW = 2**20

each_tuned_block = pytest.mark.parametrize("block", TUNED_BLOCKS, ids=str)
each_tile_height = pytest.mark.parametrize("block", [(128, 64), (64, 64)], ids=str)
each_tuned_dim = pytest.mark.parametrize("dim", [64, 128])
full_and_causal = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def random_values(shape, dtype, device):
    return torch.randn(shape, device="cpu" if math.prod(shape) <= LARGEST_CPU_DRAW else device).to(dtype).to(device)


def random_qkv(device, dtype=torch.bfloat16, *, batch=1, heads=2, kv_heads=None, queries=300, keys=None, dim=64):
    kv_shape = (batch, heads if kv_heads is None else kv_heads, queries if keys is None else keys, dim)
    return [random_values(shape, dtype, device) for shape in ((batch, heads, queries, dim), kv_shape, kv_shape)]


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


def add_to_scores(q, k, by_key, by_query=1.0):
    """Overwrites the first channel, so that at the default scale it adds by_query * by_key to each score."""
    q[..., 0] = by_query
    k[..., 0] = (by_key * math.sqrt(q.shape[3])).to(k.device)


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


def assert_same(results, expected):
    """Equal bit for bit: tensors, or sequences of them."""
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
