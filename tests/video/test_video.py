"""video_attention gives its formula on the choice that it reports, and that choice obeys its rules."""

import math

import pytest
import torch

import blocksieve as bs
from formulas import attention as reference
from formulas.video import (
    BLOCK_KEYS,
    BLOCK_QUERIES,
    assert_accurate,
    block_keys,
    lengths_of,
    relative_error,
    rival_blocks,
)
from formulas.video_statistics import assert_best, assert_moments
from support.backend_table import BACKENDS
from support.layouts import DENSE_LAYOUTS, LAYOUTS
from support.problems import assert_same, each_of, each_tuned_dim, hide_past, random_values, soil_free_memory
from support.video_problems import GRID, arrays_of, check_video, clustered_qkv, correlated_qkv, tokens_of


def attend(backend, *arguments, **options):
    return bs.video_attention(*arguments, **options, backend=backend.name)


@each_tuned_dim
def test_the_formula(backend, dtype, dim):
    check_video(backend, *clustered_qkv(backend.device, dtype, dim=dim))


def test_without_the_tail_skipped_blocks_are_dropped(backend):
    inputs = clustered_qkv(backend.device)
    out, choice = check_video(backend, *inputs, tail=False)
    with pytest.raises(AssertionError, match="out is off"):
        assert_accurate(out, *inputs, choice, tail=True)


@pytest.mark.parametrize("budget", ["density", "top_p"])
def test_a_whole_budget_is_dense_attention(backend, budget):
    q, k, v = clustered_qkv(backend.device, batch=2)
    out, choice = attend(backend, q, k, v, GRID, key_lengths=[663, 400], return_choice=True, **{budget: 1})
    reference.assert_accurate(out, q, k, v, key_lengths=[663, 400])
    assert choice.density() == 1


@pytest.mark.parametrize(
    "grid", [(1, 1, 1), (1, 5, 7), (1, 8, 8), (65, 1, 1), (2, 8, 8), (1, 1, 129), (1, 24, 32), (5, 7, 11)], ids=str
)
def test_grids(backend, grid):
    check_video(backend, *clustered_qkv(backend.device, backend.dtype(sum(grid)), tokens=tokens_of(grid)), grid)


@pytest.mark.parametrize(("grid", "dim"), [((4, 32, 32), 64), ((5, 29, 29), 128), ((9, 31, 31), 16)], ids=str)
def test_a_tail_of_many_blocks(backend, grid, dim):
    """64, 66 and 136 blocks: a kernel takes the tail 64 at a time."""
    tokens = tokens_of(grid)
    inputs = clustered_qkv(backend.device, backend.dtype(grid[0]), tokens=tokens, heads=1, dim=dim)
    check_video(backend, *inputs, grid, 0.05, rows=range(0, tokens, 43))


@pytest.mark.parametrize("dim", [1, 20, 33, 96, 160, 256])
def test_head_sizes(backend, dim):
    check_video(backend, *clustered_qkv(backend.device, backend.dtype(dim // 32), dim=dim))


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_grouped_heads(backend, kv_heads):
    _, choice = check_video(backend, *clustered_qkv(backend.device, batch=2, heads=4, kv_heads=kv_heads))
    assert (choice.q_order.shape, choice.k_order.shape) == ((2, 4, 663), (2, kv_heads, 663))
    assert choice.mask.shape == (2, 4, 6, 11)


@pytest.mark.parametrize("scale", [-0.2, 0.0, 0.5])
def test_scales(backend, scale):
    check_video(backend, *clustered_qkv(backend.device, torch.float16), scale=scale)


@pytest.mark.parametrize("density", [1e-6, 0.5, 0.9])
def test_counts(backend, density):
    check_video(backend, *clustered_qkv(backend.device, tokens=704), (4, 11, 16), density)


def test_the_default_density(backend):
    q, k, v = clustered_qkv(backend.device, tokens=8192, heads=1, dim=16)
    _, choice = attend(backend, q[:, :, -640:], k, v, return_choice=True)
    assert choice.density() == 0.15


@pytest.mark.parametrize("tokens", [256, 4608, 8191])
def test_with_no_budget_a_short_sequence_is_exact(backend, tokens):
    q, k, v = clustered_qkv(backend.device, tokens=tokens, heads=1, dim=16)
    q = q[:, :, -256:]
    out, choice = attend(backend, q, k, v, return_choice=True)
    assert_same((out, attend(backend, q, k, v)), [backend.attention(q, k, v)] * 2)
    assert choice.density() == 1
    assert attend(backend, q, k, v, None, 0.25, return_choice=True)[1].density() < 0.3


def test_a_density_for_each_head(backend):
    inputs, densities = clustered_qkv(backend.device, batch=2, heads=4, kv_heads=2), [0.125, 1.0, 0.5, 0.25]
    expected = arrays_of(*check_video(backend, *inputs, density=densities))
    strided = torch.tensor(densities, device=backend.device).repeat_interleave(2)[::2]
    assert_same(arrays_of(*attend(backend, *inputs, GRID, strided, return_choice=True)), expected)


def banded_qkv(device, **sizes):
    """Neighbours are alike, on both sides. So a row's own keys lie in few blocks, and leave others to be chosen."""
    q, k, v = clustered_qkv("cpu", torch.float32, **sizes)
    drift = torch.linspace(-1, 1, q.shape[2])[:, None] * torch.randn(q.shape[3])
    return [tensor.to(device, torch.float16) for tensor in (0.1 * q + drift, 0.1 * k + drift, v)]


@pytest.mark.parametrize(
    "budget",
    [{"density": 0.2}, {"density": 0.6}, {"density": 0.3, "tail": False}, {"top_p": 0.5}, {"top_p": 0.9}],
    ids=str,
)
def test_the_best_blocks_are_kept(backend, budget):
    """21 rows of blocks make two groups."""
    grid, sizes = (5, 25, 20), {"tokens": 2600, "batch": 2, "kv_heads": 1}
    for q, k, v in banded_qkv(backend.device, **sizes), clustered_qkv(backend.device, torch.float16, **sizes):
        _, choice = attend(
            backend, q, k, v, grid, grid_start=40, key_lengths=[2600, 1111], return_choice=True, **budget
        )
        assert_best(choice, q, k, budget.get("tail", True), budget.get("top_p"))
        assert choice.density() < 1


@pytest.mark.parametrize("tail", [True, False])
@pytest.mark.parametrize("score", [5, 85, 400])
def test_voters_whose_exponentials_overflow_still_find_their_keys(backend, score, tail):
    """Each query wants the half of the keys that its own is not in. A float holds exp(85), but not a thousand of it."""
    q, k, v = (random_values((1, 2, 2048, 64), torch.bfloat16, backend.device) for _ in range(3))
    signs = (torch.randperm(2048) % 2 * 2 - 1).to(q)
    q *= 0.1
    q[..., 0], k[..., 0] = -score * signs, 8 * signs
    _, choice = attend(backend, q, k, v, None, 0.25, tail=tail, return_choice=True)
    of_rows = signs[choice.q_order.long()].unflatten(2, (-1, BLOCK_QUERIES)).mean(3)
    of_blocks = signs[choice.k_order.long()].unflatten(2, (-1, BLOCK_KEYS)).mean(3)
    assert ((of_rows[..., None] * of_blocks[..., None, :])[choice.mask.to_dense()] == -1).all()


def test_own_keys_vote_where_they_hold_the_attention(backend):
    _, k, v = clustered_qkv(backend.device, tokens=2000, dim=128)
    q = (0.7 * k + torch.randn_like(k))[:, :, 600:]
    assert_best(check_video(backend, q, k, v, None, 0.3, rows=range(0, 1400, 7))[1], q, k)


@pytest.mark.parametrize(("dim", "tokens"), [(20, 2000), (64, 9000), (128, 3000), (200, 1500)])
def test_the_tail_to_second_order(backend, dim, tokens):
    inputs = correlated_qkv(backend.device, backend.dtype(dim // 64), tokens=tokens, batch=2, kv_heads=1, dim=dim)
    options = {"exact": [(300, 370)], "key_lengths": [tokens, 1300], "rows": range(0, tokens, 31)}
    assert_moments(check_video(backend, *inputs, None, 0.1, **options)[1], *inputs)


def test_a_long_cache_has_some_of_its_blocks_sampled(backend):
    q, k, v = correlated_qkv(backend.device, tokens=66_000, heads=1, dim=16)
    q = q[:, :, -300:]
    _, choice = check_video(backend, q, k, v, None, 0.02, rows=range(0, 300, 9))
    assert_moments(choice, q, k, v)
    assert_best(choice, q, k)


@pytest.mark.gpu
@each_of([one for one in BACKENDS if one.name == "sm90"])
@pytest.mark.parametrize(
    "rules", [{}, {"key_lengths": [61_001], "exact": [(100, 300), (50_000, 50_070)]}], ids=["plain", "rules"]
)
def test_a_head_that_outgrows_the_l2_cache(backend, rules):
    """Tiles start in the middle of their rows, so pooled keys are followed by others."""
    q, k, v = correlated_qkv(backend.device, tokens=66_000, heads=1, dim=128)
    check_video(backend, q[:, :, -17_000:], k, v, None, 0.02, rows=range(0, 17_000, 61), **rules)


def test_the_least_top_p_keeps_a_block_besides_the_pinned_ones(backend):
    check_video(backend, *clustered_qkv(backend.device, tokens=800), top_p=1e-30)


def test_a_top_p_for_each_head(backend):
    inputs = banded_qkv(backend.device)
    low, high = (check_video(backend, *inputs, top_p=top_p)[1].mask.to_dense() for top_p in (0.25, 0.9375))
    assert low.sum() < high.sum() < high.numel()
    mixed = check_video(backend, *inputs, top_p=[0.25, 0.9375])[1].mask.to_dense()
    assert_same(mixed, torch.stack([low[:, 0], high[:, 1]], 1))


def test_the_probe_is_the_scaled_mean_query_of_the_grid(backend):
    q, k, v = clustered_qkv(backend.device, tokens=763, batch=3, heads=4, kv_heads=2)
    means = q[:, :, 0].float().unflatten(1, (2, 2)).mean(2)
    q[:, :, 30:500] = q[:, :, :1]
    q[0, :, 500:693] = q[0, :, :1]
    q[:, :, :30] = 9
    means[2] = 0
    _, choice = attend(backend, q, k, v, GRID, 0.3, 30, [763, 500, 20], scale=-0.25, return_choice=True)
    torch.testing.assert_close(choice.probe, -0.25 * means)


@pytest.mark.parametrize(("before", "after"), [(0, 77), (226, 0), (128, 1), (5, 300)])
def test_text_is_attended_exactly(backend, before, after):
    tokens = tokens_of(GRID, before + after)
    q, k, v = clustered_qkv(backend.device, tokens=tokens)
    out, choice = check_video(backend, q, k, v, density=0.5, grid_start=before)
    assert (choice.grid, choice.grid_start) == (GRID, before)
    assert choice.density() < 1
    reference.assert_accurate(out, q, k, v, rows=[*range(before), *range(tokens - after, tokens)])


@pytest.mark.parametrize("queries", [900, 333], ids=["all queries", "fewer queries"])
@pytest.mark.parametrize(
    ("grid", "exact"),
    [
        (None, [(0, 1)]),
        (None, [(899, 900), (400, 400), (500, 640), (10, 50), (30, 90), (90, 95)]),
        (GRID, [(0, 70), (650, 720), (880, 900)]),
        (None, [(start, start + 1) for start in range(0, 896, 7)]),
        (None, [(0, 900)]),
    ],
    ids=["one token", "overlapping, in any order", "across a grid's edges", "128 ranges", "all"],
)
def test_exact_ranges(backend, grid, exact, queries):
    q, k, v = correlated_qkv(backend.device, tokens=900, batch=2, kv_heads=1)
    q, lengths = q[:, :, -queries:], hide_past([900, 610], k, v)
    out, choice = check_video(backend, q, k, v, grid, 0.2, grid_start=20, exact=exact, key_lengths=lengths)
    rows = sorted({key + queries - 900 for start, stop in exact for key in range(max(start, 900 - queries), stop)})
    if rows:
        reference.assert_accurate(out, q, k, v, key_lengths=lengths, rows=rows)
    exact_keys = len({*range(20), *(key for start, stop in exact for key in range(start, stop))})
    if grid is None:  # They are gathered, so that scattered ones cost few blocks.
        assert rival_blocks(choice)[0].any(1).sum(1).min() >= (900 - exact_keys) // BLOCK_KEYS - 1


def test_no_grid_is_a_grid_of_all_tokens(backend):
    inputs = clustered_qkv(backend.device, tokens=700)
    with_grid, without = (attend(backend, *inputs, grid, 0.3, 37, return_choice=True) for grid in (GRID, None))
    assert_same(arrays_of(*without), arrays_of(*with_grid))


@pytest.mark.parametrize("queries", [1, 128, 221, 700])
def test_fewer_queries_than_keys(backend, queries):
    """The keys are text, the grid and more text."""
    q, k, v = correlated_qkv(backend.device, tokens=750, heads=4, kv_heads=2)
    q = q[:, :, -queries:]
    out, choice = check_video(backend, q, k, v, grid_start=70)
    assert (choice.q_order.shape[2], choice.k_order.shape[2]) == (queries, 750)
    reference.assert_accurate(out, q, k, v, rows=range(max(queries - 17, 0), queries))
    assert (choice.density() < 1) == (queries > 128)


def test_key_lengths(backend):
    """They end in the text after the grid, within the grid, on a block's edge, and in the text before it."""
    lengths = [763, 730, 500, 320, 20, 0]
    q, k, v = clustered_qkv(backend.device, tokens=763, batch=len(lengths), kv_heads=1)
    options = {"density": 0.5, "grid_start": 30}
    clean = attend(backend, q, k, v, GRID, key_lengths=lengths, return_choice=True, **options)
    int32_lengths = hide_past(lengths, k, v)
    hidden = check_video(backend, q, k, v, key_lengths=int32_lengths, **options)
    with_int64 = attend(backend, q, k, v, GRID, key_lengths=int32_lengths.long(), return_choice=True, **options)
    assert_same([arrays_of(*hidden), arrays_of(*with_int64)], [arrays_of(*clean)] * 2)


@pytest.mark.parametrize("factor", [0, 10, math.nan])
def test_padding_queries_do_not_reach_the_real_ones(backend, factor):
    q, k, v = correlated_qkv(backend.device, tokens=2048)
    out, choice = check_video(backend, q, k, v, None, key_lengths=[1000], rows=range(0, 2048, 7))
    q[:, :, 1000:] *= factor
    other_out, other = attend(backend, q, k, v, None, 0.3, key_lengths=[1000], return_choice=True)
    assert_same(other.mask.to_dense()[:, :, :8], choice.mask.to_dense()[:, :, :8])
    torch.testing.assert_close(other_out[:, :, :1000], out[:, :, :1000], rtol=0, atol=2**-5)


def test_constant_keys_have_no_variance_however_large(backend):
    q, k, v = clustered_qkv(backend.device, torch.float16)
    choice = attend(backend, q, torch.full_like(k, 30_000), v, GRID, 0.3, return_choice=True)[1]
    assert choice.variances.max() < 1e-3


def test_each_sequence_has_its_own_choice(backend):
    inputs = clustered_qkv(backend.device, batch=2)
    before = arrays_of(*attend(backend, *inputs, GRID, 0.3, return_choice=True))
    for tensor in inputs:
        tensor[0] = 3 * tensor[0].flip(1)
    after = arrays_of(*check_video(backend, *inputs))
    assert_same([array[1] for array in after[1:]], [array[1] for array in before[1:]])


@pytest.mark.parametrize("layout", ["tokens-before-heads", "tokens-last", "every-third-token", "unaligned"])
def test_layouts(backend, layout):
    inputs = clustered_qkv(backend.device, batch=2)
    views = [LAYOUTS[layout](tensor) for tensor in inputs]
    out, choice = attend(backend, *views, GRID, 0.3, return_choice=True)
    assert_same(arrays_of(out, choice), arrays_of(*attend(backend, *inputs, GRID, 0.3, return_choice=True)))
    assert out.stride() == (views[0] if layout in DENSE_LAYOUTS else inputs[0]).stride()


@pytest.mark.parametrize("budget", [{"density": 0.3}, {"top_p": 0.5}], ids=str)
def test_constant_and_zero_heads(backend, budget):
    q, k, v = clustered_qkv(backend.device, heads=4)
    q[:, 0] = k[:, 0] = v[:, 0] = 0
    q[:, 1] = k[:, 1] = 0.5
    q[:, 2], k[:, 3] = 0, k[:, 3, :1].clone()
    out, _ = check_video(backend, q, k, v, **budget)
    assert (out[:, 0] == 0).all()


@pytest.mark.parametrize("shape", [(0, 2), (2, 0)], ids=["no-sequence", "no-head"])
@pytest.mark.parametrize("density", [None, 0.3])
def test_nothing_to_do(backend, shape, density):
    q = torch.zeros(*shape, 663, 64, dtype=torch.bfloat16, device=backend.device)
    out, choice = attend(backend, q, q, q, GRID, density, return_choice=True)
    assert (out.shape, choice.mask.shape, choice.density()) == (q.shape, (*shape, 6, 11), 0)


def test_every_call_gives_the_same_bits(backend):
    grid = 5, 19, 21
    inputs = clustered_qkv(backend.device, tokens=tokens_of(grid, 40))
    first = arrays_of(*attend(backend, *inputs, grid, 0.15, return_choice=True))
    for _ in range(2):
        assert_same(arrays_of(*attend(backend, *inputs, grid, 0.15, return_choice=True)), first)
        assert_same(attend(backend, *inputs, grid, 0.15), first[0])


@pytest.mark.parametrize("tail", [True, False], ids=["tail", "no tail"])
def test_groups_of_heads_change_no_bit(backend, monkeypatch, tail):
    inputs = correlated_qkv(backend.device, tokens=700, batch=2, heads=6, kv_heads=3)
    arguments = *inputs, GRID, [0.2, 0.3, 0.4, 0.5, 0.6, 0.7], 7, [700, 500]
    whole = arrays_of(*attend(backend, *arguments, tail=tail, return_choice=True))
    monkeypatch.setenv("BLOCKSIEVE_GROUP_MIB", "0")
    soil_free_memory(inputs[0])
    assert_same(arrays_of(*attend(backend, *arguments, tail=tail, return_choice=True)), whole)
    assert_same(attend(backend, *arguments, tail=tail), whole[0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_rows_whose_first_keys_are_far_from_their_best(backend, dtype):
    """Text comes first, and scores far below the video. Hopper's kernel then needs its second pass."""
    q, k, v = correlated_qkv(backend.device, dtype, tokens=tokens_of(GRID, 128), dim=128)
    q[..., 0], k[..., 0], k[:, :, :128, 0] = 32, 0, -64
    check_video(backend, q, k, v, grid_start=128)


@pytest.mark.parametrize("tokens", [200, 2500, 21_000])
def test_tokens_along_a_line_are_sorted_into_blocks(backend, tokens):
    """The longest has runs that fit no GPU's shared memory."""
    places = torch.randperm(tokens) / tokens
    k = (places[:, None] * torch.randn(16)).to(backend.device, torch.float16)[None, None]
    _, choice = attend(backend, k[:, :, -128:], k, k, None, 0.01, return_choice=True)
    order = choice.k_order.flatten().cpu()
    assert order.sort().values.tolist() == list(range(tokens))
    blocks = places[order].split(BLOCK_KEYS)
    # A feature has about 200 values.
    assert max(block.max() - block.min() for block in blocks) < BLOCK_KEYS / tokens + 0.02


def test_the_reported_density_counts_pairs(backend):
    inputs = clustered_qkv(backend.device, tokens=700, batch=3)
    for lengths in None, [700, 333, 0], torch.tensor([1, 690, 450], device=backend.device):
        _, choice = attend(backend, *inputs, GRID, 0.4, 0, lengths, return_choice=True)
        rows = choice.mask.to_dense().repeat_interleave(BLOCK_QUERIES, 2)[:, :, :700]
        exact_pairs, pairs = (rows * block_keys(choice)).sum().item(), 2 * 700 * lengths_of(choice).sum().item()
        assert choice.density() == exact_pairs / pairs


def test_shuffled_clusters_are_found(backend):
    """Synthetic: each query attends to the keys of its own cluster, which lie all over the grid."""
    grid, clusters = (8, 16, 16), 8
    kinds = torch.randperm(tokens_of(grid)) % clusters
    keys, values = torch.randn(2, 1, 2, clusters, 64)[:, :, :, kinds]
    q, k, v = ((x + 0.3 * torch.randn(x.shape)).to(backend.device, torch.bfloat16) for x in (keys, keys, values))
    dense = backend.attention(q, k, v)
    unordered = backend.attention(q, k, v, bs.select(q, k, 0.25, (BLOCK_QUERIES, BLOCK_KEYS)))
    assert relative_error(attend(backend, q, k, v, grid, 0.25), dense) < relative_error(unordered, dense) / 4
