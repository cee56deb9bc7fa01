"""video_attention in 8 bits gives its formula, on the choice that it reports."""

import math

import pytest
import torch

import blocksieve as bs
from blocksieve._api.staged_video import Staged
from formulas.eight_bit import assert_near, no_falling_back, offset_keys, on_each_kernel  # noqa: F401
from formulas.video import Formula, assert_lawful, relative_error
from formulas.video_statistics import assert_best, assert_moments
from support.layouts import LAYOUTS
from support.problems import assert_same, hide_past, soil_free_memory
from support.video_problems import GRID, arrays_of, clustered_qkv, correlated_qkv, tokens_of

pytestmark = [on_each_kernel, pytest.mark.usefixtures("no_falling_back")]


def attend(backend, q, k, v, grid=GRID, density=0.3, precision="8bit", **options):
    options.update(precision=precision, backend=backend.name)
    return bs.video_attention(q, k, v, grid, density, return_choice=True, **options)


def check_video(backend, q, k, v, grid=GRID, density=0.3, *, rows=None, **options):
    soil_free_memory(q)
    out, choice = attend(backend, q, k, v, grid, density, **options)
    assert (out.shape, out.dtype) == (q.shape, q.dtype)
    assert_lawful(choice, [density], options.get("tail", True))
    formula = Formula(q, k, v, choice, options.get("scale"), options.get("tail", True), rows)
    *inputs, bias = formula.exact_inputs()
    assert_near(
        out[:, :, formula.rows], *inputs, formula.visible, formula.scale, bias, added=formula.tilted_part(torch.float64)
    )
    return out, choice


@pytest.mark.parametrize("tail", [True, False], ids=["tail", "no tail"])
@pytest.mark.parametrize("dim", [20, 64, 128])
def test_the_formula(backend, dim, tail):
    q, k, v = clustered_qkv(backend.device, backend.dtype(dim // 64 + tail), dim=dim)
    offset_keys(k)
    check_video(backend, q, k, v + 2, tail=tail)


@pytest.mark.parametrize("dim", [64, 128])
def test_the_tail_to_second_order(backend, dim):
    inputs = correlated_qkv(backend.device, tokens=1500, dim=dim)
    assert_moments(check_video(backend, *inputs, None, 0.1)[1], *inputs)


@pytest.mark.parametrize("octaves", [30, 95, 102, 107, 135, 260])
def test_scores_as_large_as_the_norms_allow(backend, octaves):
    """As for `attention`, with the biases of pooled keys and hidden keys. Each block holds copies of one key."""
    tokens = 66 * 64
    signs = (torch.randperm(tokens) % 2 * 2 - 1)[:, None]
    keys = signs * torch.nn.functional.normalize(torch.randn(128), dim=0) * 8
    k, v = (x.to(backend.device, torch.bfloat16)[None, None] for x in (keys, torch.randn(tokens, 128) + 4 * signs))
    out, _ = attend(backend, k, k, v, None, 0.1, scale=octaves * math.log(2) / 64)
    for side in signs[:, 0] > 0, signs[:, 0] < 0:
        assert relative_error(out[0, 0, side], v[0, 0, side].double().mean(0).expand(tokens // 2, -1)) <= 0.01


def test_exact_ranges_and_fewer_queries(backend):
    q, k, v = correlated_qkv(backend.device, tokens=1500, dim=128)
    check_video(backend, q[:, :, 700:], k, v, None, exact=[(100, 170), (900, 930)])


def test_the_choice_is_as_good_as_in_full_precision_and_the_result_differs(backend):
    q, k, v = clustered_qkv(backend.device, torch.float16)
    v = torch.randn_like(v)
    out, choice = attend(backend, q, k, v)
    full_out, full_choice = attend(backend, q, k, v, precision="full")
    assert_same((choice.q_order, choice.k_order), (full_choice.q_order, full_choice.k_order))
    assert_best(choice, q, k)
    assert relative_error(out, full_out) > 0.003
    assert_same(arrays_of(*attend(backend, q, k, v)), arrays_of(out, choice))


@pytest.mark.parametrize("grid", [(1, 5, 7), (2, 8, 8), (5, 29, 29)], ids=str)
def test_grids(backend, grid):
    """The last has 66 blocks, and so a tail of two chunks."""
    tokens = tokens_of(grid)
    inputs = clustered_qkv(backend.device, tokens=tokens, dim=128)
    check_video(backend, *inputs, grid, 0.05, rows=range(0, tokens, 1 + tokens // 200))


@pytest.mark.parametrize("grid_start", [0, 77])
def test_text_lengths_and_grouped_heads(backend, grid_start):
    q, k, v = clustered_qkv(backend.device, tokens=tokens_of(GRID, 77), batch=4, heads=4, kv_heads=2)
    options = {"grid_start": grid_start, "scale": -0.125}
    lengths = [740, 690, 300, 0]
    expected, _ = attend(backend, q, k, v, key_lengths=lengths, **options)
    assert_same(check_video(backend, q, k, v, key_lengths=hide_past(lengths, k, v), **options)[0], expected)


@pytest.mark.parametrize("layout", ["tokens-before-heads", "unaligned"])
def test_layouts(backend, layout):
    check_video(backend, *map(LAYOUTS[layout], clustered_qkv(backend.device)))


@pytest.mark.parametrize("tail", [True, False], ids=["tail", "no tail"])
@pytest.mark.parametrize("wrong", [math.nan, math.inf])
def test_what_is_not_finite_shows(backend, wrong, tail):
    q, k, v = clustered_qkv(backend.device, heads=3, dim=128)
    q[:, 0, 150, 7] = k[:, 1, 70, 70] = v[:, 2, 300, 33] = wrong
    meets = torch.ones(q.shape[:3], dtype=torch.bool, device=q.device)
    meets[:, 0] = torch.arange(q.shape[2]) == 150
    assert torch.equal(~attend(backend, q, k, v, tail=tail)[0].isfinite().all(3), meets)


def test_large_channels_and_uneven_values(backend):
    q, k, v = clustered_qkv(backend.device, dim=128)
    k[..., 3] *= 50
    q[..., 3] /= 50
    v[:, :, 5::50] *= 100
    check_video(backend, q, k, v)


def test_stages_that_run_apart_give_the_whole_call(backend):
    inputs = clustered_qkv(backend.device)
    staged = Staged(*inputs, GRID, 0.3, backend=backend.name, precision="8bit")
    assert_same(staged.out, attend(backend, *inputs)[0])


def test_groups_of_heads_change_no_bit(backend, monkeypatch):
    inputs = correlated_qkv(backend.device, batch=2, heads=6, kv_heads=3)
    whole = arrays_of(*attend(backend, *inputs))
    monkeypatch.setenv("BLOCKSIEVE_GROUP_MIB", "0")
    soil_free_memory(inputs[0])
    assert_same(arrays_of(*attend(backend, *inputs)), whole)


def test_compiled_calls_give_the_same_bits(backend):
    def both(q, k, v):
        options = {"precision": "8bit", "backend": backend.name}
        return bs.video_attention(q, k, v, GRID, 0.3, **options), bs.attention(q, k, v, **options)

    torch.compiler.reset()
    inputs = clustered_qkv(backend.device)
    assert_same(torch.compile(both, fullgraph=True, backend="aot_eager")(*inputs), both(*inputs))
