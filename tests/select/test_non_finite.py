"""NaN or infinity in a visible key or value shows under any selection. In a query it leaves the other rows sound."""

import math

import pytest
import torch

import blocksieve as bs
from formulas.attention import assert_accurate
from formulas.video import relative_error
from support.problems import assert_same, full_and_causal, random_blocks, random_qkv, select_on
from support.video_problems import clustered_qkv

GRID, TOKENS = (8, 16, 16), 2048
each_non_finite = pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
# One query of each few would be the rule, and no stray. These fall on the engine's samples too.
STRAYS = list(range(4, TOKENS, 67))


def spoilt_rows(out):
    return ~out.isfinite().all(3)


@each_non_finite
@pytest.mark.parametrize(
    "options",
    [{"density": 0.01}, {"density": 0.2, "spread": False}, {"top_p": 0.3}, {"density": 0.01, "causal": True}],
    ids=str,
)
def test_select_keeps_a_key_that_is_not_finite(backend, options, value):
    q, k, v = clustered_qkv(backend.device, tokens=TOKENS)
    clean = select_on(backend, q, k, **options).to_dense()
    k[0, 0, 700, 3] = k[0, 0, 1500, 9] = value
    mask, causal = select_on(backend, q, k, **options), options.get("causal", False)
    dense = spoilt_rows(backend.attention(q, k, v, causal=causal))
    assert dense.any()
    assert_same(spoilt_rows(backend.attention(q, k, v, mask, causal=causal)), dense)
    assert_same(mask.to_dense()[:, 1], clean[:, 1])


@pytest.mark.pairwise
@each_non_finite
@full_and_causal
def test_attention_shows_a_query_in_its_row_alone(backend, dtype, causal, value):
    q, k, v = random_qkv(backend.device, dtype)
    blocks, others = random_blocks(q, k, (128, 64), 0.7), [*range(200), *range(201, 300)]
    blocks[..., 0], q[:, :, 200, 3] = True, value
    out = backend.attention(q, k, v, bs.BlockMask.from_dense(blocks, (128, 64)), causal=causal)
    assert spoilt_rows(out)[:, :, 200].all()
    assert_accurate(out, q, k, v, rows=others, blocks=blocks, block=(128, 64), causal=causal)


def test_such_a_key_takes_no_share_of_a_top_p(backend):
    q, k, _ = random_qkv(backend.device, keys=41 * 64)
    k.zero_()[:, :, 700] = math.inf
    assert select_on(backend, q, k, top_p=0.49).to_dense().sum(3).unique().tolist() == [21]


@pytest.mark.parametrize("factor", [math.nan, math.inf, 100, 1e30])
@pytest.mark.parametrize("options", [{"density": 0.2}, {"top_p": 0.5, "block": (192, 64)}], ids=str)
def test_a_stray_query_does_not_choose_for_its_block(backend, options, factor):
    """Each block's queries are all the same, so that the mean of the others is the mean of all."""
    rows = options.get("block", (128, 64))[0]
    q, k, _ = random_qkv(backend.device, queries=8, keys=32)
    q, k = q.repeat_interleave(rows, 2)[:, :, :-20].contiguous(), k.repeat_interleave(64, 2)
    clean = select_on(backend, q, k, **options).to_dense()
    q[:, :, 3::29] = factor * torch.randn_like(q[:, :, 3::29])
    q[:, :, 0, 5] = 7 * factor
    assert_same(select_on(backend, q, k, **options).to_dense(), clean)


def test_a_few_queries_among_zeros_are_no_strays(backend):
    q, k, _ = random_qkv(backend.device, queries=128, keys=32)
    q[:, :, 2:], k = 0, k.repeat_interleave(64, 2)
    alone = select_on(backend, q[:, :, :2], k, density=0.2, spread=False).to_dense()
    assert_same(select_on(backend, q, k, density=0.2, spread=False).to_dense(), alone)


@pytest.mark.pairwise
@each_non_finite
@pytest.mark.parametrize("tail", [True, False], ids=["tail", "no tail"])
@pytest.mark.parametrize("budget", [{"density": 0.01}, {"top_p": 0.2}], ids=["density", "top_p"])
@pytest.mark.parametrize("name", ["k", "v"])
def test_video_attention_shows_a_key_or_value(backend, name, budget, tail, value):
    q, k, v = clustered_qkv(backend.device, tokens=TOKENS)
    options = {"tail": tail, "backend": backend.name, **budget}
    clean = bs.video_attention(q, k, v, GRID, **options)
    (k if name == "k" else v)[0, 0, 700, 3] = value
    out, dense = bs.video_attention(q, k, v, GRID, **options), spoilt_rows(backend.attention(q, k, v))
    assert dense.any()
    assert spoilt_rows(out)[dense].all()
    # The back end torch attends tiles of like length together, whichever their heads, and rounds by the company.
    torch.testing.assert_close(out[:, 1], clean[:, 1], rtol=0, atol=2**-5 if backend.name == "torch" else 0)


@pytest.mark.pairwise
@pytest.mark.parametrize("factor", [math.nan, math.inf, 100])
@pytest.mark.parametrize("budget", [{"density": 0.3}, {"top_p": 0.6}], ids=["density", "top_p"])
@pytest.mark.parametrize("kv_heads", [2, 1])
def test_a_stray_query_leaves_the_rest_of_a_video_sound(backend, kv_heads, budget, factor):
    # Any change moves one head's error by a twentieth, either way, so it takes several to show harm.
    q, k, v = clustered_qkv(backend.device, tokens=TOKENS, batch=4, kv_heads=kv_heads)
    is_other = torch.ones(TOKENS, dtype=torch.bool).index_fill(0, torch.tensor(STRAYS), False)
    dense = backend.attention(q, k, v)[:, :, is_other]
    clean = bs.video_attention(q, k, v, GRID, backend=backend.name, **budget)
    q[:, :, STRAYS] *= factor
    out = bs.video_attention(q, k, v, GRID, backend=backend.name, **budget)
    assert relative_error(out[:, :, is_other], dense) < 1.1 * relative_error(clean[:, :, is_other], dense)
    assert (spoilt_rows(out[:, :, STRAYS]) != math.isfinite(factor)).all()
