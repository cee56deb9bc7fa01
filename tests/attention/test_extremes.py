"""Finite inputs that strain a softmax, above all one that keeps no running maximum."""

import pytest
import torch

import blocksieve as bs
from support.problems import (
    add_to_scores,
    check_attention,
    each_native_gpu_backend,
    each_tile_height,
    each_tuned_dim,
    full_and_causal,
    random_blocks,
    random_qkv,
)


@pytest.mark.pairwise
@each_tile_height
@each_tuned_dim
@full_and_causal
@pytest.mark.parametrize("climb", [-300, 300])
def test_scores_that_climb_or_fall(backend, dtype, climb, causal, dim, block):
    q, k, v = random_qkv(backend.device, dtype, queries=200, keys=900, dim=dim)
    add_to_scores(q, k, torch.linspace(0, climb, 900))
    check_attention(backend, q, k, v, random_blocks(q, k, block, 0.8), block, causal=causal)


@pytest.mark.pairwise_on_cpu
@each_tile_height
@pytest.mark.parametrize("climb", [4, 8, 12, 20, 40, 80, 90])
def test_scores_that_climb_slowly(backend, dtype, climb, block):
    """Past the range of a float16 weight, e^11, and then of a float32 one, e^88, a little at each block."""
    q, k, v = random_qkv(backend.device, dtype, heads=1, queries=130, keys=4000)
    add_to_scores(q, k, torch.linspace(0, climb, 4000))
    check_attention(backend, q, k, v, random_blocks(q, k, block, 0.9), block)


@pytest.mark.pairwise_on_cpu
@each_tile_height
@pytest.mark.parametrize("key", [0, 127, 128, 400, 699])
def test_one_key_far_above_the_rest(backend, dtype, key, block):
    q, k, v = random_qkv(backend.device, dtype, heads=1, queries=130, keys=700)
    for height in 10, 30, 85, 1000:
        add_to_scores(q, k, height * (torch.arange(700) == key))
        # A row that skips the key keeps the rule's bound above zero.
        blocks = random_blocks(q, k, block, 1.0)
        blocks[0, 0, -1, key // block[1]] = False
        check_attention(backend, q, k, v, blocks, block)


def test_many_small_weights_after_a_large_one(backend, dtype):
    """Each is under float16's smallest normal number, and together they outweigh the first key."""
    q, k, v = random_qkv(backend.device, dtype, heads=1, queries=64, keys=40_000)
    q *= 0.25
    add_to_scores(q, k, 10 * (torch.arange(40_000) == 0))
    check_attention(backend, q, k, v + 1)


@pytest.mark.pairwise_on_cpu
@each_tile_height
@pytest.mark.parametrize("offset", [-3000, -200, 200, 3000])
def test_scores_that_are_all_far_from_zero(backend, dtype, offset, block):
    q, k, v = random_qkv(backend.device, dtype)
    add_to_scores(q, k, torch.tensor(offset))
    check_attention(backend, q, k, v, random_blocks(q, k, block, 0.7), block, causal=True)


@pytest.mark.pairwise_on_cpu
@each_tile_height
@pytest.mark.parametrize("sign", [1, -1, None], ids=["positive", "negative", "mixed"])
def test_huge_scores(backend, dtype, sign, block):
    for magnitude in (30, 1e4) if dtype == torch.float16 else (30, 1e4, 1e17):
        q, k, v = random_qkv(backend.device, dtype)
        if sign is not None:
            q, k = q.abs(), sign * k.abs()
        blocks = random_blocks(q, k, block, 0.7)
        check_attention(backend, q * magnitude, k * magnitude, v, blocks, block, causal=True)


@pytest.mark.parametrize("scale", [1e4, -1e4, 1e30])
def test_huge_scales(backend, dtype, scale):
    check_attention(backend, *random_qkv(backend.device, dtype), scale=scale, causal=True)


@each_tile_height
@pytest.mark.parametrize("climb", [0, 60])
def test_values_whose_sum_overflows(backend, dtype, climb, block):
    q, k, v = random_qkv(backend.device, dtype, keys=700)
    add_to_scores(q, k, torch.linspace(0, climb, 700))
    v = v.uniform_(0.5, 0.9) * torch.finfo(dtype).max
    v[..., ::2] *= -1
    check_attention(backend, q, k, v, random_blocks(q, k, block, 0.7), block)


@pytest.mark.parametrize("climb", [-60, 0, 300])
def test_tiny_values(backend, dtype, climb):
    q, k, v = random_qkv(backend.device, dtype, keys=700)
    add_to_scores(q, k, torch.linspace(0, climb, 700))
    check_attention(backend, q, k, v * (1e-4 if dtype == torch.float16 else 1e-25))


@pytest.mark.parametrize("height", [0, 3, 8, 30])
def test_lse_has_the_precision_of_float32_and_leaves_the_output_alone(backend, dtype, height):
    q, k, v = random_qkv(backend.device, dtype, keys=300)
    add_to_scores(q, k, height * (torch.arange(300) == 200))
    out, lse = backend.attention(q, k, v, return_lse=True)
    exact = (q.double() @ k.double().mT * q.shape[3] ** -0.5).logsumexp(3)
    assert (lse - exact).abs().max() < 5e-5
    assert torch.equal(out, backend.attention(q, k, v))


@pytest.mark.pairwise_on_cpu
@pytest.mark.parametrize("step", [0.3, 2, 5.5, 9])
@pytest.mark.parametrize("period", [8, 16, 24])
def test_weights_in_a_regular_pattern_over_values_of_one_sign(backend, dtype, period, step):
    """Rounding errors in the weights or their sum do not average out here."""
    q, k, v = random_qkv(backend.device, dtype, keys=600)
    add_to_scores(q, k, step * (torch.arange(600) // 8 * 8 % period == 0) + 0.7 * (torch.arange(600) >= 128))
    check_attention(backend, q, 0.1 * k + 0.9 * k * (torch.arange(k.shape[3], device=k.device) == 0), v / 8 + 3)


@pytest.mark.parametrize("gaps", [(6.28, 5.5625), (8.33, 7.63)], ids=str)
def test_weights_just_under_half_a_last_place_of_their_neighbours(backend, dtype, gaps):
    """Any sum in 16 bits loses them."""
    q, k, v = random_qkv(backend.device, dtype, heads=1, queries=128, keys=512)
    k.zero_()
    add_to_scores(q, k, -torch.tensor([0, gaps[0], gaps[1], gaps[0]])[torch.arange(512) // 8 % 4])
    check_attention(backend, q, k, v / 50 + 1.9)


@pytest.mark.pairwise_on_cpu
@pytest.mark.large
@each_tile_height
@pytest.mark.parametrize("keys", [2**15 - 1, 2**16, 2**16 + 1, 81_919, 2**17, 2**19, 2**20, 2**22])
def test_very_long_rows_over_values_of_one_sign(backend, dtype, keys, block):
    """A sum that rounds toward zero drifts here. Every other row of blocks is short, so that both kinds meet."""
    if backend.label == "torch-cpu" and keys > 2**20:
        pytest.skip("torch takes the CPU seconds for each such row")
    queries = 3 * block[0] + 20 if backend.device == "cuda" else 2
    q, k, v = random_qkv(backend.device, dtype, heads=1, queries=queries, keys=keys, dim=8)
    v = v / 10 + 1.9
    blocks = random_blocks(q, k, block, 1.0)
    blocks[:, :, 1::2, 100:] = False
    rows = torch.arange(0, queries, 31)
    out, _ = check_attention(backend, q, k, v, blocks, block, rows=rows)
    long_rows = rows[rows // block[0] % 2 == 0]
    exact = (q[:, :, long_rows].double() @ k.double().mT / 8**0.5).softmax(3) @ v.double()
    assert (out[:, :, long_rows] - exact).abs().max() <= torch.finfo(dtype).eps * (8 if dtype == torch.float32 else 1)


@each_native_gpu_backend
@pytest.mark.parametrize("climb", [0, 12])
@pytest.mark.parametrize(
    ("dim", "dropout", "keys"),
    [(8, bs.Dropout(0.0, 0), 140_000), (136, bs.Dropout(0.0, 0), 40_000), (8, bs.Dropout(0.01, 1), 40_000)],
    ids=str,
)
def test_rows_that_are_summed_in_segments(backend, dim, dropout, keys, climb):
    """Climbing scores change the units of the sums from one segment to the next."""
    q, k, v = random_qkv("cuda", torch.float16, heads=1, queries=130, keys=keys, dim=dim)
    add_to_scores(q, k, torch.linspace(0, climb, keys))
    check_attention(backend, q, k, v / 10 + 1.9, dropout=dropout)
