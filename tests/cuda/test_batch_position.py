"""On Hopper, a head's result has the same bits wherever it lies among the heads."""

import pytest
import torch

import blocksieve as bs
from support.problems import assert_same, each_tile_height, random_qkv


@each_tile_height
@pytest.mark.parametrize("backend", [pytest.param("sm90", marks=pytest.mark.gpu)])
def test_a_head_that_outgrows_the_cache_gives_the_same_bits_alone(backend, block):
    """Here tiles start in the middle of their rows."""
    queries, keys = 3072, 65_536
    q, k, v = random_qkv("cuda", batch=1, heads=2, queries=queries, keys=keys, dim=128)
    blocks = torch.rand(1, 2, queries // block[0], keys // block[1], device="cuda") < 0.02

    def attend(heads):
        mask = bs.BlockMask.from_dense(blocks[:, heads], block)
        return bs.attention(q[:, heads], k[:, heads], v[:, heads], mask, backend=backend)

    assert_same(attend(slice(1, 2)), attend(slice(0, 2))[:, 1:])
