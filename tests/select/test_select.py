"""select, against its rules written out in float64."""

import math

import pytest
import torch

import blocksieve as bs
from support.problems import (
    add_to_scores,
    assert_same,
    each_tuned_block,
    full_and_causal,
    hide_past,
    mask_shape,
    random_qkv,
    select_on,
)

# What float32 sums may move a block's score, or a share of a row's attention, by.
ROUNDING = 1e-4


def with_distinct_blocks(q, k):
    """The means of random tokens are all near zero. This spreads the scores over a few units."""
    for tensor in q, k:
        shifts = torch.randn(*tensor.shape[:2], -(-tensor.shape[2] // 64), tensor.shape[3])
        tensor += shifts.repeat_interleave(64, 2)[:, :, : tensor.shape[2]].to(tensor)
    return q, k


def rows_by_the_rules(q, k, block, causal=False, scale=None, key_lengths=None):
    """For each row: its place, the scores of the blocks that it can see, and which of them are pinned."""
    q, k = q.cpu().double(), k.cpu().double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    scale = q.shape[3] ** -0.5 if scale is None else scale
    for batch in range(q.shape[0]):
        length = k.shape[2] if key_lengths is None else int(key_lengths[batch])
        key_blocks = k[batch, :, :length].split(block[1], 1)
        means = torch.stack([keys.mean(1) for keys in key_blocks], 1)
        sizes = torch.tensor([keys.shape[1] for keys in key_blocks])
        for row, queries in enumerate(q[batch].split(block[0], 1)):
            scores = scale * (means @ queries.mean(1)[..., None])[..., 0] + sizes.double().log()
            first_end = row * block[0] + 1 + k.shape[2] - q.shape[2]
            ends = (first_end, first_end + queries.shape[1] - 1) if causal else (length, length)
            first_end, last_end = (min(max(end, 0), length) for end in ends)
            seen = math.ceil(last_end / block[1])
            is_pinned = torch.arange(seen) >= ((first_end - 1) // block[1] if causal else seen)
            is_pinned[:1] |= causal
            for head in range(q.shape[1]):
                yield (batch, head, row), scores[head, :seen], is_pinned


def check_selection(q, k, block, density=None, top_p=None, **options):
    mask = bs.select(q, k, density=density, top_p=top_p, block=block, spread=False, **options)
    blocks = mask.to_dense()
    assert (mask.block, blocks.shape, blocks.device) == (block, mask_shape(q, k, block), q.device)
    blocks = blocks.cpu()
    for at, scores, is_pinned in rows_by_the_rules(q, k, block, **options):
        kept, unseen = blocks[at][: len(scores)], blocks[at][len(scores) :]
        assert not unseen.any(), at
        assert kept[is_pinned].all(), at
        if len(scores) == 0:
            continue
        chosen, dropped = scores[kept & ~is_pinned], scores[~kept]
        if len(chosen) and len(dropped):
            assert chosen.min() >= dropped.max() - ROUNDING, at
        if top_p is None:
            assert kept.sum() == max(math.floor(density * len(scores) + 0.5), 1, is_pinned.sum()), at
        else:
            shares = scores.softmax(0)
            assert shares[kept].sum() >= top_p - ROUNDING, at
            if len(chosen):
                assert shares[kept].sum() - shares[kept & ~is_pinned].min() < top_p + ROUNDING, at


each_budget = pytest.mark.parametrize("budget", [{"density": 0.3}, {"top_p": 0.8}], ids=["density", "top_p"])


@each_budget
@full_and_causal
@pytest.mark.parametrize("block", [(128, 128), (128, 64), (64, 64), (192, 320)], ids=str)
def test_the_best_blocks_are_kept(device, block, causal, budget):
    q, k, _ = random_qkv(device, heads=4, kv_heads=2, queries=700, keys=2500)
    check_selection(*with_distinct_blocks(q, k), block, causal=causal, **budget)


@pytest.mark.parametrize("dim", [1, 7, 40, 128, 200, 256])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_dtypes_and_head_sizes(device, dtype, dim):
    q, k, _ = random_qkv(device, dtype, keys=1000, dim=dim)
    check_selection(*with_distinct_blocks(q, k), (128, 64), density=0.4)


@each_budget
@full_and_causal
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (1, 700), (700, 1), (700, 300), (640, 640), (130, 20_000)])
def test_token_counts(device, queries, keys, causal, budget):
    q, k, _ = random_qkv(device, queries=queries, keys=keys, dim=32)
    check_selection(*with_distinct_blocks(q, k), (128, 64), causal=causal, **budget)


@each_budget
@full_and_causal
@each_tuned_block
def test_nan_past_a_length_changes_nothing(device, block, causal, budget):
    lengths = [0, 1, 64, 65, 500, 899, 900]
    q, k = with_distinct_blocks(*random_qkv(device, batch=len(lengths), heads=1, keys=900)[:2])
    clean = bs.select(q, k, block=block, causal=causal, key_lengths=lengths, **budget).to_dense()
    options = {"causal": causal, "key_lengths": hide_past(lengths, k), **budget}
    check_selection(q, k, block, **options)
    assert_same(bs.select(q, k, block=block, **options).to_dense(), clean)


@each_budget
@pytest.mark.parametrize("scale", [0.0, -0.2, 3.0])
def test_scales(device, scale, budget):
    q, k, _ = random_qkv(device, keys=1000)
    check_selection(*with_distinct_blocks(q, k), (128, 64), scale=scale, **budget)


@pytest.mark.parametrize(("budget", "kept"), [(1e-9, 1), (1, 20)])
@pytest.mark.parametrize("name", ["density", "top_p"])
def test_the_ends_of_a_budget(device, name, budget, kept):
    q, k = with_distinct_blocks(*random_qkv(device, keys=20 * 64)[:2])
    assert bs.select(q, k, scale=100, **{name: budget}).to_dense().sum(3).unique().tolist() == [kept]


def test_the_defaults(device):
    mask = bs.select(*random_qkv(device, keys=40 * 64)[:2])
    assert (mask.block, mask.density()) == ((128, 64), 0.15)


@pytest.mark.parametrize("name", ["density", "top_p"])
def test_equal_scores_go_to_the_lower_index(device, name):
    q, k, _ = random_qkv(device, keys=80 * 64)
    blocks = bs.select(q, torch.zeros_like(k), spread=False, **{name: 0.5}).to_dense()
    assert (blocks.cpu() == (torch.arange(80) < 40)).all()


@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38])
def test_scores_that_are_not_finite_still_meet_the_density(device, value):
    q, k, _ = random_qkv(device, keys=40 * 64)
    q[:, :, :5], k[:, :, 100:300] = value, value
    assert bs.select(q, k, density=0.25).to_dense().sum(3).unique().tolist() == [10]


@pytest.mark.parametrize("sizes", [{"queries": 0, "keys": 300}, {"keys": 0}, {"batch": 0}, {"heads": 0}], ids=str)
def test_nothing_to_choose_from(device, sizes):
    q, k, _ = random_qkv(device, **sizes)
    mask = bs.select(q, k)
    assert mask.to_dense().shape == mask.shape == mask_shape(q, k, (128, 64))
    assert mask.density() == 0


def pinned_blocks(backend, queries, keys, **options):
    """Of the first head of each sequence, at the least density and with scores that would keep the block of key 700."""
    q, k, _ = random_qkv(backend.device, batch=len(options.get("key_lengths", [0])), queries=queries, keys=keys)
    add_to_scores(q, k, 9.0 * (torch.arange(keys) // 64 == 10))
    blocks = select_on(backend, q, k, **{"density": 1e-9, **options}).to_dense()
    return [[row.nonzero()[:, 0].tolist() for row in sequence[0]] for sequence in blocks]


def test_a_causal_row_keeps_the_sink_like_its_diagonal(backend):
    assert pinned_blocks(backend, 256, 1280, causal=True) == [[[0, 16, 17], [0, 18, 19]]]
    assert pinned_blocks(backend, 256, 1280, causal=True, density=0.2) == [[[0, 10, 16, 17], [0, 10, 18, 19]]]
    assert pinned_blocks(backend, 256, 1280, causal=True, sink=0) == [[[16, 17], [18, 19]]]
    assert pinned_blocks(backend, 200, 200, causal=True, sink=10**12) == [[[0, 1], [0, 1, 2, 3]]]


def test_a_sink_without_causality(backend):
    assert pinned_blocks(backend, 100, 1280) == [[[10]]]
    assert pinned_blocks(backend, 100, 1280, sink=65) == [[[0, 1]]]
    assert pinned_blocks(backend, 100, 1280, sink=64, density=None, top_p=0.5) == [[[0, 10]]]


def test_local_keys_come_on_top_of_a_density(backend):
    assert pinned_blocks(backend, 128, 1280, causal=True, local=128) == [[[0, 16, 17, 18, 19]]]
    assert pinned_blocks(backend, 128, 1280, causal=True, local=129, density=0.25) == [[[0, 10, *range(15, 20)]]]
    assert pinned_blocks(backend, 128, 1280, causal=True, local=5000) == [[list(range(20))]]


@pytest.mark.parametrize(("count", "rows"), [(0, []), (1, [3]), (16, [3]), (17, [2, 3]), (10**9, [0, 1, 2, 3])])
@full_and_causal
def test_the_last_queries_keep_all_that_they_see(backend, causal, count, rows):
    (kept,) = pinned_blocks(backend, 400, 1424, causal=causal, dense_queries=count)
    seen = [min(18 + 2 * row, 23) if causal else 23 for row in range(4)]
    assert [row for row in range(4) if kept[row] == list(range(seen[row]))] == rows


def test_padding_is_not_among_the_last_queries(backend):
    lengths = [1280, 900, 700]
    kept = pinned_blocks(backend, 1280, 1280, causal=True, key_lengths=lengths, dense_queries=10)
    assert [[row for row, blocks in enumerate(rows) if len(blocks) > 3] for rows in kept] == [[9], [6, 7], [5]]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"sink": -1}, "sink is -1"),
        ({"dense_queries": 0.5}, "dense_queries is 0.5"),
        ({"local": 64}, "local is 64, expected 0 unless causal"),
    ],
)
def test_bad_pins(backend, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        pinned_blocks(backend, 100, 100, **options)


def spread_scores(scores, is_pinned, kept_count, row, own_blocks):
    shares = scores.softmax(0)
    background = shares[~is_pinned].sort(descending=True).values[kept_count - is_pinned.sum() :].mean()
    blocks = torch.arange(len(scores))
    part = (blocks.double() * (5**0.5 - 1) / 2 + row * 0.7548776662) % 1
    part[shares < 0.15 * background] = 0
    part[(shares > min(64 * background, 4 / max(kept_count, 64))) | torch.isin(blocks, own_blocks)] = 1
    return scores + 64 * background * len(scores) ** 2 / (len(scores) - kept_count) * part


@full_and_causal
@pytest.mark.parametrize("density", [0.1, 0.5])
@pytest.mark.parametrize("queries", [700, 3000])
def test_a_density_goes_to_the_best_spread_scores(device, queries, density, causal):
    q, k = with_distinct_blocks(*random_qkv(device, heads=4, kv_heads=2, queries=queries, keys=3000)[:2])
    blocks = bs.select(q, k, density, causal=causal).to_dense().cpu()
    plain = bs.select(q, k, density, causal=causal, spread=False).to_dense().cpu()
    assert_same(blocks.sum(3), plain.sum(3))
    assert (blocks != plain).any()
    for at, scores, is_pinned in rows_by_the_rules(q, k, (128, 64), causal=causal):
        kept = blocks[at][: len(scores)]
        assert kept[is_pinned].all(), at
        if (kept & ~is_pinned).any() and not kept.all():
            own_blocks = torch.arange(2 if queries == 3000 else 0) + 2 * at[2]
            spread = spread_scores(scores, is_pinned, kept.sum(), at[2], own_blocks)
            assert spread[kept & ~is_pinned].min() >= spread[~kept].max() - 10 * ROUNDING, at


@pytest.mark.parametrize(("count", "height"), [(1, 2.2), (7, 3), (20, 4.5)])
def test_spreading_keeps_every_block_that_stands_out(device, count, height):
    q, k, _ = random_qkv(device, keys=100 * 64)
    stands_out = torch.randperm(100) < count
    add_to_scores(q, k, height * stands_out.repeat_interleave(64))
    assert bs.select(q, k, density=0.2).to_dense().cpu()[..., stands_out].all()


def test_spreading_removes_the_bias_of_diffuse_attention(backend):
    """Scores and values both rise slowly along the keys, so the best fifth of the keys has values far too large."""
    q, k, v = random_qkv(backend.device, keys=200 * 64)
    slope = torch.linspace(0, 1, 200 * 64)
    add_to_scores(q, k, slope)
    v += slope[:, None].to(v)
    dense = backend.attention(q, k, v).float()
    spread, plain = (backend.attention(q, k, v, bs.select(q, k, 0.2, spread=on)) - dense for on in (True, False))
    assert spread.norm() < plain.norm() / 3


def test_selection_finds_the_keys_that_hold_the_attention(backend):
    q, k, v = random_qkv(backend.device, queries=2048)
    topics = 1.2 * torch.randn(1, 2, 16, 64).to(q)
    q += topics.repeat_interleave(128, 2)
    k += topics[:, :, torch.randperm(32) % 16].repeat_interleave(64, 2)
    dense = backend.attention(q, k, v).float()
    sparse = backend.attention(q, k, v, bs.select(q, k, density=0.125)).float()
    assert (sparse - dense).norm() < 0.05 * dense.norm()


@pytest.mark.gpu
@each_budget
@full_and_causal
def test_the_gpu_agrees_with_the_cpu_on_many_rows(causal, budget):
    """Rounding may swap two blocks of nearly equal score, so a few may differ."""
    q, k, _ = random_qkv("cuda", batch=2, heads=48, kv_heads=6, queries=4200, dim=32)
    q, k = with_distinct_blocks(q, k)
    options = {"block": (64, 64), "causal": causal, "key_lengths": [4200, 3001], **budget}
    on_gpu = bs.select(q, k, **options).to_dense()
    assert (on_gpu.cpu() != bs.select(q.cpu(), k.cpu(), **options).to_dense()).sum() <= 6
    assert_same(bs.select(q, k, **options).to_dense(), on_gpu)
