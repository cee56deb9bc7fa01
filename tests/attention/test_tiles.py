"""Problems of many uneven tiles, so that each worker of a back end runs several, one after another.

A GPU has over a hundred workers. The CPU has few, and its reference is slow, so it gets fewer heads.
"""

import pytest
import torch

import blocksieve as bs
from formulas.attention import assert_accurate
from support.key_counts import check_each_key_counts_once
from support.problems import (
    add_to_scores,
    assert_same,
    blocks_with_counts,
    check_attention,
    each_tile_height,
    each_tuned_block,
    each_tuned_dim,
    full_and_causal,
    hide_past,
    random_blocks,
    random_qkv,
)


def heads_for(backend, on_gpu):
    return on_gpu if backend.device == "cuda" else 1 + on_gpu // 64


def mixed_blocks(q, k, block):
    return blocks_with_counts(q, k, block, [0, 0, 1, 1, 2, 3, 4, 5, 7, 1000])


@pytest.mark.pairwise
@each_tuned_block
@each_tuned_dim
@full_and_causal
def test_empty_short_odd_and_full_rows(backend, dtype, block, dim, causal):
    heads = heads_for(backend, 100)
    q, k, v = random_qkv(backend.device, dtype, batch=3, heads=heads, queries=450, keys=700, dim=dim)
    options = {"causal": causal, "key_lengths": hide_past([700, 321, 577], k, v)}
    blocks = mixed_blocks(q, k, block)
    check_attention(backend, q, k, v, blocks, block, **options)
    check_each_key_counts_once(backend, q, k, blocks, block, **options)


@each_tile_height
@pytest.mark.parametrize("counts", [[1], [2], [3], [0] * 20 + [1, 4]], ids=["1", "2", "3", "mostly-0"])
def test_thousands_of_short_rows(backend, block, counts):
    q, k, v = random_qkv(backend.device, heads=heads_for(backend, 64), queries=5000, keys=320, dim=128)
    check_attention(backend, q, k, v, blocks_with_counts(q, k, block, counts), block)


@each_tile_height
@pytest.mark.parametrize("tiles", [1, 2, 131, 132, 133, 263, 264, 265, 400])
def test_tile_counts_around_whole_waves(backend, tiles, block):
    """An H100 has 132 multiprocessors. The rows are long, so that the last wave is worth splitting."""
    queries = block[0] * (tiles if backend.device == "cuda" else 1 + tiles % 5)
    q, k, v = random_qkv(backend.device, heads=1, queries=queries, keys=4100)
    blocks = random_blocks(q, k, block, 0.9)
    check_attention(backend, q, k, v, blocks, block)
    check_each_key_counts_once(backend, q, k, blocks, block)


def skewed_problem(backend, dtype, block, dim):
    """A few rows keep every block, and hold most of the work."""
    queries = 4000 if backend.device == "cuda" else 400
    q, k, v = random_qkv(backend.device, dtype, heads=heads_for(backend, 5), queries=queries, keys=8100, dim=dim)
    blocks = blocks_with_counts(q, k, block, [0, 1, 2, 3, 4] * 5 + [33, 1000])
    blocks[:, :, -1] = True
    return q, k, v, blocks


@pytest.mark.pairwise
@each_tuned_block
@each_tuned_dim
@full_and_causal
def test_skewed_masks(backend, dtype, block, dim, causal):
    q, k, v, blocks = skewed_problem(backend, dtype, block, dim)
    check_attention(backend, q, k, v, blocks, block, causal=causal)
    check_each_key_counts_once(backend, q, k, blocks, block, causal=causal)


@pytest.mark.pairwise_on_cpu
@each_tile_height
@pytest.mark.parametrize("shape", ["climb", "fall", "slow", "early", "late", "step"])
def test_long_rows_whose_halves_differ(backend, dtype, shape, block):
    q, k, v, blocks = skewed_problem(backend, dtype, block, 64)
    place = torch.linspace(0, 1, k.shape[2])
    profiles = {
        "climb": 300 * place,
        "fall": -300 * place,
        "slow": 30 * place,
        "early": 200 * ((place - 0.25).abs() < 0.02),
        "late": 200 * ((place - 0.75).abs() < 0.02),
        "step": 200 * (place > 0.4),
    }
    add_to_scores(q, k, profiles[shape])
    check_attention(backend, q, k, v, blocks, block, causal=True)


def with_hot_queries(q, k, share):
    """Makes the scores of a few queries climb by 300 or 30, or fall. Gives the rows left alone in every head."""
    rows = torch.arange(q.shape[2])
    may_be_hot = rows % 37 == 5
    gains = torch.tensor([1, 1, 0.1, -1])[torch.randint(4, q.shape[:3])]
    is_hot = may_be_hot & (torch.rand(q.shape[:3]) < share)
    add_to_scores(q, k, torch.linspace(0, 300, k.shape[2]), (gains * is_hot).to(q.device))
    return rows[~may_be_hot]


@pytest.mark.pairwise
@each_tile_height
@each_tuned_dim
@pytest.mark.parametrize("share", [0.02, 0.3, 1.0])
def test_overflow_in_some_rows_of_some_tiles(backend, dtype, share, dim, block):
    q, k, v = random_qkv(backend.device, dtype, heads=heads_for(backend, 200), queries=450, keys=700, dim=dim)
    calm_rows = with_hot_queries(q, k, share)
    blocks = mixed_blocks(q, k, block)
    out, lse = check_attention(backend, q, k, v, blocks, block, causal=True)
    # The hot rows ruin the unfused formula, and so loosen the rule. Their neighbours must not profit from that.
    assert_accurate(out, q, k, v, lse=lse, rows=calm_rows, blocks=blocks, block=block, causal=True)


@pytest.mark.pairwise
@each_tile_height
@pytest.mark.parametrize("kind", ["mixed", "skewed"])
def test_every_run_gives_the_same_bits(backend, dtype, kind, block):
    if kind == "skewed":
        q, k, v, blocks = skewed_problem(backend, dtype, block, 128)
    else:
        q, k, v = random_qkv(backend.device, dtype, heads=heads_for(backend, 200), queries=450, keys=700, dim=128)
        blocks = mixed_blocks(q, k, block)
    with_hot_queries(q, k, 0.1)
    mask = bs.BlockMask.from_dense(blocks, block)
    first, *others = (backend.attention(q, k, v, mask, return_lse=True) for _ in range(10))
    assert_same(others, [first] * 9)
    assert_same(backend.attention(q, k, v, mask), first[0])


@each_tile_height
def test_heads_that_outgrow_the_cache(backend, block):
    """Here a GPU's tiles start in the middle of their rows, and wrap round."""
    keys, lengths = 70_001, [70_001, 40_000, 30]
    queries = 3000 if backend.device == "cuda" else 130
    q, k, v = random_qkv(backend.device, batch=len(lengths), heads=1, queries=queries, keys=keys, dim=128)
    key_lengths = hide_past(lengths, k, v)
    blocks = blocks_with_counts(q, k, block, [0, 1, 2, 5, 100, 2000])
    check_attention(backend, q, k, v, blocks, block, rows=range(0, queries, 7), key_lengths=key_lengths)
    check_each_key_counts_once(backend, q, k, blocks, block, key_lengths=key_lengths)


@pytest.mark.parametrize("keys", [200, 600], ids=["tiles of 64", "tiles of 128"])
@pytest.mark.parametrize("tiles", [1, 131, 133, 198, 199, 400])
def test_tiles_that_need_no_plan(backend, tiles, keys):
    """With no mask, Hopper's workers find their own jobs, halve a short last round, and still redo hot rows."""
    queries = 128 * (tiles if backend.device == "cuda" else 1 + tiles % 3) - 30
    q, k, v = random_qkv(backend.device, heads=1, queries=queries, keys=keys)
    with_hot_queries(q, k, 0.3)
    check_attention(backend, q, k, v)
