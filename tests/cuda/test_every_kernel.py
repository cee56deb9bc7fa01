"""One small, checked call for each path through the GPU kernels. tools/test-compute-sanitizer runs these."""

import math

import pytest
import torch

import blocksieve as bs
from blocksieve._api import stages
from formulas import eight_bit as eight_bit_reference
from formulas.eight_bit import on_each_kernel
from formulas.video import relative_error
from formulas.video_statistics import assert_moments
from support.backend_table import BACKENDS, Backend
from support.problems import (
    add_to_scores,
    assert_same,
    check_attention,
    check_gradients,
    each_of,
    each_tile_height,
    random_blocks,
    random_packed,
    random_qkv,
    random_slopes,
)
from support.video_problems import GRID, check_video, check_video_gradients, clustered_qkv, correlated_qkv, tokens_of

pytestmark = pytest.mark.gpu
# The last has the card's own shared memory, and its widest atomics.
NATIVE = [one for one in BACKENDS if one.name.startswith("sm")] + [Backend("sm80", "cuda", (torch.bfloat16,))]
on_each_backend = each_of(NATIVE)


@each_of(NATIVE[:3])
@pytest.mark.parametrize(
    ("dim", "block"), [(128, (128, 128)), (128, (64, 64)), (64, (128, 64)), (20, (64, 128))], ids=str
)
@pytest.mark.parametrize("deterministic", [False, True])
def test_both_passes(backend, dim, block, deterministic):
    keys = 700 if backend.name == "sm90" else 270  # enough to go round each one's ring of buffers
    q, k, v = random_qkv("cuda", backend.dtype(deterministic), kv_heads=1, queries=200, keys=keys, dim=dim)
    blocks = random_blocks(q, k, block, 0.8)
    check_gradients(backend, q, k, v, blocks, block, deterministic=deterministic, causal=True)


@on_each_backend
@pytest.mark.parametrize(("queries", "keys"), [(200, 2100), (2100, 100)], ids=["sums of dq", "sums of dk and dv"])
def test_gradients_that_one_kernel_sums_and_another_rounds(backend, queries, keys):
    check_gradients(backend, *random_qkv("cuda", heads=1, queries=queries, keys=keys, dim=128))


@each_of(NATIVE[:1])
@each_tile_height
def test_more_tiles_than_multiprocessors(backend, block):
    q, k, v = random_qkv("cuda", heads=150, queries=128, keys=260)
    check_gradients(backend, q, k, v, random_blocks(q, k, block, 0.7), block)


@each_of(NATIVE[:1])
@each_tile_height
def test_scores_that_climb(backend, block):
    q, k, v = random_qkv("cuda", heads=1, queries=130, keys=400)
    add_to_scores(q, k, torch.linspace(0, 300, 400))
    check_attention(backend, q, k, v, random_blocks(q, k, block, 1), block)


@each_of(NATIVE[:2])
def test_packed_sequences(backend):
    *inputs, packing = random_packed("cuda", torch.float16, [70, 0, 261], margins=(3, 5))
    check_gradients(backend, *inputs, packing=packing, causal=True)


@each_of(NATIVE[:1])
def test_wide_heads_on_hopper(backend):
    q, k, v = random_qkv("cuda", heads=70, queries=200, keys=450, dim=256)
    check_gradients(backend, q, k, v, random_blocks(q, k, (128, 64), 0.8), (128, 64), causal=True)


@each_of(NATIVE[:1])
@pytest.mark.parametrize("dim", [64, 128])
def test_dropout_on_hopper(backend, dim):
    q, k, v = random_qkv("cuda", kv_heads=1, queries=200, keys=700, dim=dim)
    check_gradients(backend, q, k, v, random_blocks(q, k, (128, 64), 0.8), (128, 64), dropout=bs.Dropout(0.2, 1))


@each_of(NATIVE[:1])
@pytest.mark.parametrize(("dim", "keys"), [(64, 66_000), (136, 17_000)])
def test_a_row_of_two_segments(backend, dim, keys):
    check_attention(backend, *random_qkv("cuda", torch.float16, heads=1, queries=20, keys=keys, dim=dim))


@each_of(NATIVE[1:2])
@pytest.mark.parametrize(("dim", "keys"), [(64, 300), (128, 1100), (256, 600)])
def test_few_queries(backend, dim, keys):
    q, k, v = random_qkv("cuda", heads=6, kv_heads=1, queries=3, keys=keys, dim=dim)
    check_attention(backend, q, k, v, random_blocks(q, k, (64, 64), 0.5), (64, 64), causal=True)


@each_of(NATIVE[:2])
@pytest.mark.parametrize("dim", [20, 128, 256])
def test_video_gradients(backend, dim):
    check_video_gradients(backend, *correlated_qkv("cuda", kv_heads=1, dim=dim), key_lengths=[600])


@each_of(NATIVE[1:2])
def test_wide_heads_and_alibi(backend):
    q, k, v = random_qkv("cuda", queries=130, dim=256)
    check_gradients(backend, q, k, v, alibi_slopes=random_slopes(q, 2))


@on_each_kernel
@pytest.mark.parametrize(("dim", "block"), [(128, (128, 64)), (64, (64, 64))], ids=str)
def test_eight_bits(backend, dim, block):
    q, k, v = random_qkv("cuda", queries=200, keys=900, dim=dim)
    eight_bit_reference.check_attention(backend, q, k, v, random_blocks(q, k, block, 0.8), block, causal=True)


@each_of(NATIVE[:2])
@pytest.mark.parametrize(("dim", "budget"), [(128, {"density": 0.4}), (20, {"top_p": 0.5})], ids=str)
def test_video(backend, dim, budget):
    q, k, v = clustered_qkv("cuda", tokens=tokens_of(GRID, 70), kv_heads=1, dim=dim)
    q[:, :, 100:110] *= 30
    check_video(backend, q, k, v, grid_start=30, key_lengths=[700], **budget)


@each_of(NATIVE[1:2])
@pytest.mark.parametrize(("dim", "dtype"), [(40, torch.float16), (256, torch.bfloat16)], ids=str)
def test_video_over_a_cache_with_exact_ranges(backend, dim, dtype):
    q, k, v = correlated_qkv("cuda", dtype, tokens=1400, heads=1, dim=dim)
    q = q[:, :, 1000:]
    assert_moments(check_video(backend, q, k, v, None, exact=[(5, 50), (1100, 1110)])[1], q, k, v)


@on_each_kernel
def test_video_in_eight_bits(backend):
    inputs = clustered_qkv("cuda", dim=128)
    full, short = (
        bs.video_attention(*inputs, GRID, 0.4, precision=one, backend=backend.name) for one in ("full", "8bit")
    )
    assert 0 < relative_error(short, full) < 0.06


def test_the_order_of_a_long_video():
    grid = 3, 60, 60
    _, choice = bs.video_attention(
        *clustered_qkv("cuda", tokens=math.prod(grid), heads=1), grid, 0.02, return_choice=True
    )
    assert choice.k_order.sort().values.flatten().tolist() == list(range(math.prod(grid)))


@pytest.mark.parametrize("budget", [{"density": 0.3}, {"top_p": 0.7}], ids=str)
def test_select_and_masks(budget):
    q, k, _ = random_qkv("cpu", queries=700)
    q[:, :, 5] = math.nan
    blocks = bs.select(q, k, causal=True, **budget).to_dense()
    assert_same(bs.select(q.cuda(), k.cuda(), causal=True, **budget).to_dense().cpu(), blocks)
    assert bs.BlockMask.from_dense(blocks.cuda()).density() == blocks.sum().item() / blocks.numel()
    lists = blocks.int().argsort(dim=3, descending=True).cuda(), blocks.sum(3).cuda()
    assert_same(bs.BlockMask.from_indices(*lists, blocks.shape[3], (128, 64)).to_dense().cpu(), blocks)


@pytest.mark.parametrize("wanted", [stages.RESULTS, ["cosines"]], ids=["all", "cosines"])
def test_gather(wanted):
    tokens, order = random_qkv("cpu")[0], torch.randperm(320).int()[None, None]
    found = stages.gather(tokens.cuda(), order.cuda(), 64, wanted)
    expected = stages.gather(tokens, order, 64, wanted)
    torch.testing.assert_close(found, expected, rtol=0.01, atol=0.2, check_device=False)
