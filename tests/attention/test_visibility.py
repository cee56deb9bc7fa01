"""Which keys a query sees, and that the others influence nothing."""

import math

import pytest
import torch

import blocksieve as bs
from support.problems import (
    assert_same,
    check_attention,
    checkerboard,
    each_tile_height,
    each_tuned_block,
    each_tuned_dim,
    full_and_causal,
    mask_shape,
    random_blocks,
    random_qkv,
)


@each_tuned_dim
def test_a_checkerboard_of_small_blocks(backend, dtype, dim):
    q, k, v = random_qkv(backend.device, dtype, queries=320, dim=dim)
    check_attention(backend, q, k, v, checkerboard(5, backend.device), (64, 64))


@pytest.mark.parametrize(("side", "block"), [(5, (128, 128)), (3, (64, 64))])
def test_a_mask_for_another_block_size_is_refused(backend, side, block):
    q, k, v = random_qkv(backend.device, queries=320)
    mask = bs.BlockMask.from_dense(checkerboard(side, backend.device), block)
    with pytest.raises(ValueError, match=rf"mask has shape \[1, 1, {side}, {side}\], expected"):
        backend.attention(q, k, v, mask)


@pytest.mark.pairwise
@each_tuned_block
@pytest.mark.parametrize("empty", [0, -1, slice(None)], ids=["first", "last", "all"])
def test_an_empty_row_gives_zeros(backend, dtype, block, empty):
    q, k, v = random_qkv(backend.device, dtype, queries=300)
    blocks = random_blocks(q, k, block, 1.0)
    blocks[:, :, empty] = False
    check_attention(backend, q, k, v, blocks, block)


@pytest.mark.pairwise
@full_and_causal
@pytest.mark.parametrize("dim", [40, 64, 128])
@pytest.mark.parametrize("block", [None, (64, 64)], ids=str)
def test_views_into_buffers_of_nan(backend, dtype, block, dim, causal):
    def surround(tensor):
        buffer = tensor.new_full((1, 4, 512, dim + 128), math.nan)
        return buffer[:, 1:3, 128 : 128 + 129, 64 : 64 + dim].copy_(tensor)

    q, k, v = map(surround, random_qkv(backend.device, dtype, queries=129, dim=dim))
    mask = () if block is None else (random_blocks(q, k, block, 1.0), block)
    check_attention(backend, q, k, v, *mask, causal=causal)


@pytest.mark.pairwise
@each_tuned_block
@each_tuned_dim
def test_nan_in_blocks_that_are_off(backend, dtype, block, dim):
    q, k, v = random_qkv(backend.device, dtype, heads=4, keys=1100, dim=dim)
    columns = torch.rand(1, 4, 1, mask_shape(q, k, block)[3]).to(backend.device) < 0.6
    columns[:, :2, :, 0] = False
    is_off = ~columns.repeat_interleave(block[1], 3)[..., :1100].mT
    k, v = (tensor.masked_fill(is_off, math.nan) for tensor in (k, v))
    check_attention(backend, q, k, v, random_blocks(q, k, block, 0.7) & columns, block)


@each_tuned_block
def test_nan_in_a_block_reaches_only_the_rows_that_keep_it(backend, dtype, block):
    q, k, v = random_qkv(backend.device, dtype, heads=8, queries=512)
    blocks = random_blocks(q, k, block)
    blocks[:, :, :, 1] = False
    blocks[:, :, ::2, 1] = True
    mask = bs.BlockMask.from_dense(blocks, block)
    clean = backend.attention(q, k, v, mask)
    for tensor in k, v:
        tensor[:, :, block[1] : 2 * block[1]] = math.nan
    is_spared = torch.arange(512, device=backend.device) // block[0] % 2 == 1
    assert_same(backend.attention(q, k, v, mask)[:, :, is_spared], clean[:, :, is_spared])


@pytest.mark.parametrize(("queries", "keys"), [(1, 300), (100, 300), (300, 300), (300, 100), (700, 65)])
def test_causality_is_aligned_bottom_right(backend, queries, keys):
    """With equal scores the softmax's denominator counts a query's keys, so this needs no reference."""
    q, k, v = random_qkv(backend.device, queries=queries, keys=keys)
    _, lse = backend.attention(torch.zeros_like(q), k, v, causal=True, return_lse=True)
    assert lse[0, 0].exp().round().tolist() == [max(row + 1 + keys - queries, 0) for row in range(queries)]
    check_attention(backend, q, k, v, causal=True)


@pytest.mark.pairwise
@each_tile_height
@pytest.mark.parametrize("lead", [-100, -64, -1, 0, 1, 37, 64])
def test_causality_hides_the_first_kept_block_from_some_queries(backend, dtype, block, lead):
    q, k, v = random_qkv(backend.device, dtype, heads=3, queries=512, keys=512 + lead)
    _, _, q_blocks, kv_blocks = mask_shape(q, k, block)
    last_visible = (torch.arange(1, q_blocks + 1) * block[0] - 1 + lead) // block[1]
    first_kept = last_visible[:, None] - torch.tensor([-1, 0, 1]).view(1, 3, 1, 1)
    check_attention(backend, q, k, v, (torch.arange(kv_blocks) >= first_kept).to(q.device), block, causal=True)


def test_lengths_may_be_a_list_or_any_integer_tensor(backend):
    q, k, v = random_qkv(backend.device, batch=3)
    lengths = [300, 0, 77]
    expected = check_attention(backend, q, k, v, key_lengths=lengths)
    tensor = torch.tensor(lengths, device=backend.device)
    for form in tuple(lengths), tensor, tensor.int(), tensor.repeat_interleave(3)[::3]:
        assert_same(backend.attention(q, k, v, key_lengths=form, return_lse=True), expected)
