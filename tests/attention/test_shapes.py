"""Accuracy on a grid of sizes, blocks and options."""

import pytest
import torch

from support.problems import (
    TUNED_BLOCKS,
    check_attention,
    each_tile_height,
    each_tuned_block,
    each_tuned_dim,
    full_and_causal,
    hide_past,
    random_blocks,
    random_qkv,
)

BLOCKS = [*TUNED_BLOCKS, (64, 128), (192, 64), (256, 192), (64, 320), (1024, 1024)]


@pytest.mark.pairwise
@full_and_causal
@each_tuned_dim
@pytest.mark.parametrize("block", [None, *BLOCKS], ids=str)
def test_blocks(backend, dtype, block, dim, causal):
    q, k, v = random_qkv(backend.device, dtype, queries=450, keys=710, dim=dim)
    if block is None:
        check_attention(backend, q, k, v, causal=causal)
    else:
        blocks = random_blocks(q, k, block)
        blocks[0, 0, 0, 0] = True
        check_attention(backend, q, k, v, blocks, block, causal=causal)


@pytest.mark.pairwise
@full_and_causal
@pytest.mark.parametrize("block", [None, (128, 64), (64, 64)], ids=str)
@pytest.mark.parametrize("queries", [0, 1, 63, 64, 65, 127, 129, 300])
def test_token_counts(backend, queries, block, causal):
    for index, keys in enumerate([0, 1, 63, 64, 65, 127, 128, 129, 300]):
        dtype, dim = backend.dtypes[index % len(backend.dtypes)], (64, 128)[index // 2 % 2]
        q, k, v = random_qkv(backend.device, dtype, queries=queries, keys=keys, dim=dim)
        mask = () if block is None else (random_blocks(q, k, block, 0.7), block)
        check_attention(backend, q, k, v, *mask, causal=causal)


@each_tile_height
def test_head_sizes(backend, dtype, block):
    for dim in 1, 2, 7, 8, 24, 32, 40, 63, 65, 72, 80, 96, 100, 120, 127, 129, 160, 192, 255, 256:
        q, k, v = random_qkv(backend.device, dtype, queries=200, keys=330, dim=dim)
        check_attention(backend, q, k, v, random_blocks(q, k, block, 0.7), block)


@pytest.mark.parametrize(("batch", "heads"), [(0, 2), (2, 0)])
def test_no_sequences_or_no_heads(backend, batch, heads):
    q, k, v = random_qkv(backend.device, batch=batch, heads=heads)
    check_attention(backend, q, k, v)
    check_attention(backend, q, k, v, random_blocks(q, k, (128, 128)))


@pytest.mark.pairwise
@each_tuned_block
@pytest.mark.parametrize("kv_heads", [1, 2, 3])
def test_grouped_key_heads(backend, dtype, kv_heads, block):
    q, k, v = random_qkv(backend.device, dtype, batch=2, heads=6, kv_heads=kv_heads, queries=140, keys=270)
    check_attention(backend, q, k, v, random_blocks(q, k, block), block)


@pytest.mark.parametrize("planes", [(1, 1), (1, 3), (2, 1)], ids=str)
@each_tuned_block
def test_a_mask_is_shared_along_its_axes_of_one(backend, planes, block):
    q, k, v = random_qkv(backend.device, batch=2, heads=3)
    check_attention(backend, q, k, v, random_blocks(q, k, block)[: planes[0], : planes[1]], block)


@pytest.mark.pairwise
@full_and_causal
@each_tuned_dim
@pytest.mark.parametrize("block", [None, *TUNED_BLOCKS, (192, 192)], ids=str)
def test_key_lengths_hide_nan(backend, dtype, block, dim, causal):
    lengths = [0, 1, 63, 64, 65, 128, 200, 329, 330]
    q, k, v = random_qkv(backend.device, dtype, batch=len(lengths), heads=2, kv_heads=1, queries=140, keys=330, dim=dim)
    mask = () if block is None else (random_blocks(q, k, block, 0.7), block)
    check_attention(backend, q, k, v, *mask, causal=causal, key_lengths=hide_past(lengths, k, v))


@pytest.mark.pairwise
@pytest.mark.parametrize("scale", [0.0, -0.125, 1e-30, 0.3, 1])
@each_tile_height
def test_scales(backend, dtype, scale, block):
    q, k, v = random_qkv(backend.device, dtype, batch=2)
    lengths = hide_past([300, 170], k, v)
    check_attention(backend, q, k, v, random_blocks(q, k, block), block, scale=scale, causal=True, key_lengths=lengths)


@pytest.mark.parametrize("block", [(128, 64), (64, 64), (64, 192)], ids=str)
def test_rows_of_several_words(backend, block):
    """Kept blocks on both sides of each 32-bit word's edge, with whole empty words between them."""
    q, k, v = random_qkv(backend.device, heads=1, queries=4 * block[0], keys=130 * block[1] - 5)
    blocks = torch.zeros(1, 1, 4, 130, dtype=torch.bool)
    for row, kept in enumerate([[31, 32], [129], [0, 63, 64, 127, 128], [96]]):
        blocks[0, 0, row, kept] = True
    check_attention(backend, q, k, v, blocks.to(backend.device), block)
