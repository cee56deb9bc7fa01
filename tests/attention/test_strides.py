"""Any strides give the bits that contiguous tensors give, and offsets do not wrap at 32 bits."""

import pytest
import torch

import blocksieve as bs
from formulas.attention import assert_accurate
from support.layouts import DENSE_LAYOUTS, LAYOUTS
from support.problems import (
    assert_same,
    check_attention,
    each_tile_height,
    need_memory,
    random_blocks,
    random_qkv,
    random_values,
    three_blocks,
)


def results(backend, q, k, v, block):
    mask = bs.select(q, k, density=0.6, block=block)
    return mask.to_dense(), *backend.attention(q, k, v, mask, return_lse=True)


@pytest.mark.pairwise
@each_tile_height
@pytest.mark.parametrize("dim", [20, 64, 128])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(backend, layout, dim, block):
    inputs = random_qkv(backend.device, batch=2, heads=4, kv_heads=2, queries=200, keys=330, dim=dim)
    expected = results(backend, *inputs, block)
    for changed in {0}, {1}, {2}, {0, 1, 2}:
        views = [LAYOUTS[layout](tensor) if index in changed else tensor for index, tensor in enumerate(inputs)]
        assert_same(results(backend, *views, block), expected)


@pytest.mark.parametrize("layout", DENSE_LAYOUTS)
def test_out_is_laid_out_like_q(backend, layout):
    q, k, v = random_qkv(backend.device, batch=2, heads=3)
    q = LAYOUTS[layout](q)
    assert backend.attention(q, k, v).stride() == q.stride()


def test_slices_of_one_projection(backend, dtype):
    q, k, v = random_values((2, 300, 3, 4, 64), dtype, backend.device).permute(2, 0, 3, 1, 4).unbind()
    out, _ = check_attention(backend, q, k, v, causal=True)
    assert out.transpose(1, 2).is_contiguous()


@pytest.mark.parametrize("axis", range(4))
def test_broadcast_inputs(backend, axis):
    inputs = random_qkv(backend.device, batch=2, heads=3)
    for changed in {0}, {1}, {2}, {0, 1, 2}:
        views = [x.narrow(axis, 0, 1).expand_as(x) if index in changed else x for index, x in enumerate(inputs)]
        copies = [view.contiguous() for view in views]
        assert_same(results(backend, *views, (128, 64)), results(backend, *copies, (128, 64)))


def test_an_axis_of_one_may_have_any_stride(backend):
    q, k, v = random_qkv(backend.device, heads=1, queries=1, keys=200)
    views = [x.as_strided(x.shape, (3, 5, 7 if x.shape[2] == 1 else 64, 1)) for x in (q, k, v)]
    assert_same(backend.attention(*views), backend.attention(q, k, v))


@pytest.mark.large
def test_a_row_stride_past_32_bits(backend):
    need_memory(backend.device, 12)
    buffer = torch.empty(1, 1, 4200, 2**19, dtype=torch.bfloat16, device=backend.device)
    inputs = random_qkv(backend.device, heads=1, queries=4200, dim=128)
    q, k, v = (buffer[..., 128 * index : 128 * (index + 1)].copy_(tensor) for index, tensor in enumerate(inputs))
    rows = [0, 2047, 2048, 4095, *range(4096, 4200)]
    for block in (128, 64), (64, 64):
        check_attention(backend, q, k, v, random_blocks(q, k, block), block, rows=rows)
    assert_same(bs.select(q, k).to_dense(), bs.select(*inputs[:2]).to_dense())


@pytest.mark.large
@pytest.mark.parametrize("tokens_first", [False, True], ids=["heads-first", "tokens-first"])
def test_150000_tokens_of_128_heads(backend, tokens_first):
    """The mask joins three blocks of tokens, and only those are filled in, so the answer is their dense attention."""
    if backend.label == "torch-cpu":
        pytest.skip("torch copies the inputs into tiles, which takes the CPU over a minute")
    need_memory(backend.device, 20)
    shape = (1, 150_000, 130, 128) if tokens_first else (1, 130, 150_000, 128)
    buffer = torch.empty(shape, dtype=torch.bfloat16, device=backend.device)
    buffer = buffer.transpose(1, 2) if tokens_first else buffer
    is_used, tokens = three_blocks(150_000, backend.device)
    buffer[:, :, tokens] = random_values((1, 130, len(tokens), 128), buffer.dtype, backend.device)
    q, k, v = (buffer[:, first : first + 128] for first in range(3))
    mask = bs.BlockMask.from_dense((is_used[:, None] & is_used)[None, None])

    out, lse = backend.attention(q, k, v, mask, return_lse=True)

    assert_accurate(*(tensor[:, :, tokens] for tensor in (out, q, k, v)), lse=lse[:, :, tokens])
    assert not out[:, :, 149_000].any()
    assert lse.isneginf().sum() == 128 * (150_000 - len(tokens))


@pytest.mark.parametrize(("batch", "heads"), [(70_000, 1), (1, 70_000)])
def test_more_sequences_or_heads_than_a_grid_axis_holds(backend, batch, heads):
    q, k, v = random_qkv(backend.device, batch=batch, heads=heads, queries=2, keys=3, dim=8)
    check_attention(backend, q, k, v, bs.select(q, k).to_dense(), (128, 64))


@pytest.mark.large
def test_the_longest_sequence(backend):
    q, k, v = random_qkv(backend.device, heads=1, queries=128, keys=192, dim=8)
    long_k, long_v = (tensor.new_empty(1, 1, 2**24, 8) for tensor in (k, v))
    long_k[:, :, -192:], long_v[:, :, -192:] = k, v
    blocks = (torch.arange(2**18, device=backend.device) >= 2**18 - 3).view(1, 1, 1, -1)
    out = backend.attention(q, long_k, long_v, bs.BlockMask.from_dense(blocks, (128, 64)), causal=True)
    assert_accurate(out, q, k, v, causal=True)
