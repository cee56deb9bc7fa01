"""Which keys a query sees, and the form of the results, in the three main functions."""

import math

import numpy as np
import pytest
import torch
from specification import Problem, assert_lse, assert_magnitudes, int32, scores, unscrambled

from block_sparse_attn import _s_dmask, block_sparse_attn_func, block_streaming_attn_func, token_streaming_attn_func
from block_sparse_attn.block_sparse_attn_interface import (
    _block_sparse_attn_forward,
    _get_block_size,
    convert_blockmask_row_reverse,
)

# With the causality, whether streaming is exact, and ranges that hide something. Other heads' pairs are ignored.
each_streaming_kind = pytest.mark.parametrize(
    ("causal", "exact", "ranges"),
    [
        (False, False, [-7] * 6 + [1, 1, -7, -7, 0, 2]),
        (True, False, [-7] * 6 + [1, 1, -7, -7, 0, 2]),
        (True, True, [-7] * 6 + [5, 70, -7, -7, 0, 1]),
    ],
    ids=["last-blocks", "causal-blocks", "tokens"],
)


@each_streaming_kind
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_mixed_heads(device, dtype, causal, exact, ranges):
    problem = Problem(device, ranges=ranges, longest=(300, 520), kv_heads=2, dtype=dtype).requiring_grad()
    arguments = problem.arguments()
    options = {"softmax_scale": 0.2, "is_causal": causal, "exact_streaming": exact, "return_attn_probs": True}
    out, lse, s_dmask = block_sparse_attn_func(**arguments, **options)
    problem.check(out, causal, exact, scale=0.2)
    is_visible = problem.visible(causal=causal, exact=exact)
    assert_lse(lse, problem.q, problem.k, is_visible, problem.q_lengths, 300, scale=0.2)
    assert (s_dmask.shape, s_dmask.dtype, s_dmask.device) == ((0,), dtype, out.device)
    assert arguments["head_mask_type"].tolist() == problem.types
    assert arguments["streaming_info"].tolist() == ranges


def test_the_local_block_of_a_lone_query_is_that_of_its_blocks_last_row(device):
    problem = Problem(device, [-1], [1], [1000], ranges=[1, 1])
    assert problem.visible(causal=True)[0, 0].nonzero().flatten().tolist() == list(range(128))
    problem.check(block_streaming_attn_func(*problem.positional("base_blockmask")), causal=True)


@pytest.mark.parametrize("exact", [False, True])
def test_ranges_of_nothing_and_of_everything(device, exact):
    problem = Problem(device, [-1] * 4, ranges=[0, 0, 2**31 - 1, 0, 0, 2**31 - 1, 300, 300])
    problem.check(block_sparse_attn_func(*problem.positional(), is_causal=True, exact_streaming=exact), True, exact)


@pytest.mark.parametrize(("q_lengths", "k_lengths"), [([0], [0]), ([0, 0], [5, 9]), ([5, 9], [0, 0])])
@pytest.mark.parametrize("p_dropout", [0.0, 0.5])
def test_nothing_but_empty_sequences(device, q_lengths, k_lengths, p_dropout):
    problem = Problem(device, q_lengths=q_lengths, k_lengths=k_lengths)
    out, lse, s_dmask = block_sparse_attn_func(*problem.positional(), p_dropout, return_attn_probs=True)
    assert (out.shape, lse.shape) == (problem.q.shape, (len(q_lengths), 6, max(q_lengths)))
    assert (out.count_nonzero(), (lse != math.inf).sum(), s_dmask.count_nonzero()) == (0, 0, 0)


def test_a_mask_of_no_planes(device):
    problem = Problem(device, [0, -1])
    problem.mask = torch.ones(3, 0, 3, 4, device=device)
    problem.check(block_sparse_attn_func(*problem.positional()))


def test_a_block_that_is_off_may_hold_nan(device):
    problem = Problem(device, [1, 1], [200], [384])
    problem.mask[..., 1] = False
    expected = block_sparse_attn_func(*problem.positional())
    problem.k[128:256] = problem.v[128:256] = math.nan
    assert torch.equal(block_sparse_attn_func(*problem.positional()), expected)


def test_any_strides(device):
    problem = Problem(device, dim=64)
    problem.q, problem.k, problem.v = problem.q[..., ::2], problem.k[..., 1:33], problem.v[..., :32].mT.contiguous().mT
    problem.mask = problem.mask.mT.contiguous().mT
    out = block_sparse_attn_func(*problem.positional())
    assert out.stride() == torch.empty_like(problem.q).stride()
    problem.check(out)


def test_numbers_may_be_numpys_or_tensors():
    arguments = Problem("cpu").positional()
    out = block_sparse_attn_func(*arguments[:8], np.int64(260), torch.tensor(400), 0, 1, np.float32(0.25), np.True_)
    assert torch.equal(out, block_sparse_attn_func(*arguments, softmax_scale=0.25, is_causal=True))


def test_gradients_at_lse_and_s_dmask_are_ignored(device):
    problem = Problem(device).requiring_grad()
    inputs = problem.q, problem.k, problem.v
    results = block_sparse_attn_func(*problem.positional(), 0.2, deterministic=True, return_attn_probs=True)
    d_results = torch.randn_like(results[0]), *(torch.full_like(result, math.nan) for result in results[1:])
    expected = torch.autograd.grad(results[0], inputs, d_results[0], retain_graph=True)
    gradients = torch.autograd.grad(results, inputs, d_results, retain_graph=True)
    torch.testing.assert_close(gradients, expected, rtol=0, atol=0)
    assert not any(gradient.any() for gradient in torch.autograd.grad(results[1], inputs, d_results[1]))


@each_streaming_kind
@pytest.mark.parametrize(("dim", "block"), [(32, (128, 128)), (64, (64, 192)), (128, (128, 128))])
def test_s_dmask_shows_the_dropout_of_both_passes(device, monkeypatch, dim, block, causal, exact, ranges):
    monkeypatch.setattr(_s_dmask, "_SLICE_ELEMENTS", 3 * 6 * 384 * 256)
    lengths = (100, 0, 260), (310, 20, 70)
    problem = Problem(device, (1, 0, 1, -1, 2, -3), *lengths, ranges=ranges, kv_heads=3, dim=dim, block=block)
    arguments = problem.requiring_grad().positional()
    out, lse, s_dmask = block_sparse_attn_func(*arguments, 0.17, False, None, causal, exact, True, *block)
    assert (s_dmask.shape, s_dmask.dtype) == ((3, 6, 384, 384), out.dtype)
    tile, is_visible = _get_block_size(device, dim, True, causal), problem.visible(causal=causal, exact=exact)
    weights = unscrambled(s_dmask, tile, *lengths)
    assert torch.equal(weights != 0, is_visible)
    assert_magnitudes(weights, scores(problem.q, problem.k, is_visible).detach(), tile[1], *lengths, out.dtype)
    problem.check(out, causal, exact, factors=(weights >= 0) / 0.83)
    assert_lse(lse, problem.q, problem.k, is_visible, lengths[0], 260)


@pytest.mark.parametrize(("p", "kept_of_256"), [(1e-20, 256), (1e-4, 255), (0.17, 212), (0.999, 1)])
def test_the_rate_of_dropout_is_in_steps_and_its_factor_is_not(device, p, kept_of_256):
    problem = Problem(device, [0] * 4, [512], [512], dtype=torch.float16)
    problem.q, problem.v = torch.zeros_like(problem.q), torch.ones_like(problem.v)
    out, _, s_dmask = block_sparse_attn_func(*problem.positional(), p, return_attn_probs=True)
    rate, share = kept_of_256 / 256, (s_dmask >= 0).double().mean().item()
    assert share == pytest.approx(rate, abs=5 * math.sqrt(rate * (1 - rate) / s_dmask.numel()))
    assert out.double().mean().item() == pytest.approx(share / (1 - p), rel=2e-3)


def test_a_dropped_weight_that_underflows_is_still_negative(device):
    problem = Problem(device, [0], [128], [128], dtype=torch.float16)
    signs = []
    for scale in 0.01, 100.0:
        torch.manual_seed(1)
        signs.append(block_sparse_attn_func(*problem.positional(), 0.5, False, scale, return_attn_probs=True)[2] < 0)
    assert torch.equal(*signs)


def test_dropout_follows_and_advances_torchs_generator(device):
    arguments = Problem(device).positional()
    torch.manual_seed(1)
    first, second = (block_sparse_attn_func(*arguments, 0.3) for _ in range(2))
    torch.manual_seed(1)
    assert torch.equal(block_sparse_attn_func(*arguments, 0.3, return_attn_probs=True)[0], first)
    assert not torch.equal(first, second)


def test_the_private_forward_function_takes_planes_by_number_and_has_a_window(device):
    problem = Problem(device, [1, 1, 1, -1], ranges=[1, 1] * 4)
    lists = convert_blockmask_row_reverse(problem.mask)
    problem.mask = problem.mask[:, [2, 0, 0]]
    heads = int32([3, 1, 1, -1], device), int32(problem.ranges, device), lists
    options = 0.3, None, False, False, True, 200, 30
    out, _, s_dmask, _ = _block_sparse_attn_forward(*problem.positional()[:5], 128, 128, *heads, 260, 400, *options)
    weights = unscrambled(s_dmask, (128, 128), problem.q_lengths, problem.k_lengths)
    assert torch.equal(weights != 0, problem.visible(window=(200, 30)))
    problem.check(out, window=(200, 30), factors=(weights >= 0) / 0.7)


def test_token_streaming_has_gradients_and_prints_nothing(device, capfd):
    problem = Problem(device, [0, -1], ranges=[0, 0, 3, 50]).requiring_grad()
    out, *_ = token_streaming_attn_func(*problem.positional("base_blockmask"), return_attn_probs=True)
    assert capfd.readouterr().out == ""
    problem.check(out, causal=True, exact=True)
