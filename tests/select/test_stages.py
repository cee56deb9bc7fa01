"""gather, scatter, rank and attention with chunk_lengths, each against its formula in float64."""

import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch

import blocksieve as bs
from blocksieve import _dispatch
from blocksieve._api import stages
from blocksieve._types.options import Options
from formulas.attention import assert_accurate
from support.foreign import on_foreign_device
from support.layouts import LAYOUTS
from support.problems import assert_same, each_tuned_block, random_blocks, random_qkv, random_values, soil_free_memory

native_and_torch = pytest.mark.parametrize("name", ["cpu", "torch"])


def random_order(planes, tokens, slots, device):
    """Each token at most once. A fifth of the slots are empty or wrong, and so are 128 to 255."""
    orders = torch.stack([torch.randperm(max(tokens, slots))[:slots] for _ in range(math.prod(planes))])
    wrong = torch.tensor([-1, -7, tokens, 2**31 - 1, -(2**31)])[torch.randint(5, orders.shape)]
    orders = torch.where(torch.rand(orders.shape) < 0.2, wrong, orders)
    orders[:, 128:256] = -1
    return orders.view(*planes, slots).int().to(device)


def gathered_by_formula(tokens, order, block):
    tokens, order = tokens.cpu().double(), order.cpu().long().expand(*tokens.shape[:2], -1)
    (batch, heads, count, dim), slots = tokens.shape, order.shape[2]
    blocks = math.ceil(slots / block)
    results = {name: tokens.new_zeros(batch, heads, blocks, dim) for name in ("mean", "maximum", "minimum")}
    results.update(slots=tokens.new_zeros(batch, heads, slots, dim), cosines=tokens.new_zeros(batch, heads, blocks))
    for head in itertools.product(range(batch), range(heads)):
        is_full = (order[head] >= 0) & (order[head] < count)
        results["slots"][head][is_full] = tokens[head][order[head][is_full]]
        for index, (part, exists) in enumerate(zip(results["slots"][head].split(block), is_full.split(block))):
            if exists.any():
                x = part[exists]
                units = x / (x.square().sum(1, keepdim=True) + 1e-8).sqrt()
                values = x.mean(0), x.amax(0), x.amin(0), (units @ units.T).fill_diagonal_(0).sum()
                for name, value in zip(("mean", "maximum", "minimum", "cosines"), values):
                    results[name][head][index] = value
    return results


def check_gather(backend, tokens, order, block, wanted=stages.RESULTS):
    soil_free_memory(tokens)
    results = stages.gather(tokens, order, block, wanted, backend.name)
    exact = gathered_by_formula(tokens, order, block)
    assert set(results) == set(wanted)
    # A mean is rounded once, after a sum in float32. Cosines are a difference of two sums of about `block` each.
    bounds = {"mean": (torch.finfo(tokens.dtype).eps, 1e-6), "cosines": (1e-5, 1e-5 * min(block, order.shape[2]))}
    for name, result in results.items():
        assert (result.dtype, result.device) == (torch.float32 if name == "cosines" else tokens.dtype, tokens.device)
        rtol, atol = bounds.get(name, (0, 0))
        torch.testing.assert_close(result.cpu().double(), exact[name], rtol=rtol, atol=atol, msg=f"{name}: {{}}".format)


def check_scatter(backend, slots, order, tokens):
    wanted = tokens.cpu().clone()
    orders = order.cpu().long().expand(*tokens.shape[:2], -1)
    for head in itertools.product(*map(range, tokens.shape[:2])):
        is_full = (orders[head] >= 0) & (orders[head] < tokens.shape[2])
        wanted[head][orders[head][is_full]] = slots[head].cpu()[is_full]
    stages.scatter(slots, order, tokens, backend.name)
    assert_same(tokens.cpu(), wanted)


@pytest.mark.parametrize(("dim", "block"), [(128, 64), (64, 128), (1, 64), (13, 7), (100, 128), (256, 1000)])
def test_gather_and_scatter(backend, dtype, dim, block):
    tokens = random_values((2, 3, 350, dim), dtype, backend.device) + 0.5
    order = random_order((2, 3), 350, 401, backend.device)
    check_gather(backend, tokens, order, block)
    check_scatter(backend, random_values((2, 3, 401, dim), dtype, backend.device), order, tokens)


@pytest.mark.parametrize("planes", [(1, 1), (1, 3), (2, 1)], ids=str)
def test_an_order_that_batches_or_heads_share(backend, planes):
    tokens = random_values((2, 3, 300, 64), torch.float16, backend.device)
    order = random_order(planes, 300, 600, backend.device)[..., ::2]
    check_gather(backend, tokens, order, 64)
    check_scatter(backend, tokens.flip(2), order, tokens)


@pytest.mark.parametrize("layout", ["tokens-before-heads", "tokens-last", "odd-row-stride", "unaligned"])
def test_strides(backend, layout):
    tokens, slots = (LAYOUTS[layout](random_values((2, 2, 300, 64), torch.bfloat16, backend.device)) for _ in range(2))
    order = random_order((2, 2), 300, 300, backend.device)
    check_gather(backend, tokens, order, 64)
    check_scatter(backend, slots, order, tokens)


@pytest.mark.parametrize("wanted", stages.RESULTS)
def test_each_result_alone(backend, wanted):
    tokens = random_values((1, 2, 300, 128), torch.bfloat16, backend.device)
    check_gather(backend, tokens, random_order((1, 2), 300, 320, backend.device), 64, [wanted])


@pytest.mark.parametrize(("dim", "block"), [(13, 7), (72, 100), (136, 64)])
def test_cosines_alone(backend, dim, block):
    tokens = random_values((2, 2, 300, dim), torch.float16, backend.device) + 0.5
    check_gather(backend, tokens, random_order((1, 2), 300, 330, backend.device), block, ["cosines"])


def test_tokens_that_are_zero_repeated_or_unused(backend):
    tokens = -random_values((1, 1, 10, 64), torch.bfloat16, backend.device).abs()
    tokens[:, :, 0], tokens[:, :, 9] = 0, math.nan
    order = torch.tensor([[[0, 0, 0, 1, 1, 1, 2, -1, -1, 0, 3, 4, 5]]], dtype=torch.int32, device=backend.device)
    check_gather(backend, tokens, order, 3)


@pytest.mark.parametrize(("count", "slots"), [(0, 70), (70, 0)])
def test_no_tokens_or_no_slots(backend, count, slots):
    tokens = random_values((1, 2, count, 64), torch.bfloat16, backend.device)
    order = torch.arange(slots, dtype=torch.int32, device=backend.device)[None, None]
    check_gather(backend, tokens, order, 64)
    check_scatter(backend, tokens.new_ones(1, 2, slots, 64), order, tokens)


def ranked_by_formula(scores, shares, by_top_p):
    scores = scores.cpu().double()
    shares = torch.as_tensor(shares, dtype=torch.float64).cpu().view(-1, 1, 1)
    mine, others, columns = scores[..., :, None], scores[..., None, :], torch.arange(scores.shape[3])
    is_ahead = (others > mine) | ((others == mine) & (columns < columns[:, None]))
    if by_top_p:
        return ((is_ahead * scores.softmax(3)[..., None, :]).sum(4) < shares) | (shares == 1)
    return is_ahead.sum(4) < (shares * len(columns) + 0.5).floor().clamp(min=1)


def check_rank(backend, scores, share, by_top_p):
    blocks = stages.rank(scores, share, by_top_p, backend.name).to_dense()
    assert blocks.device == scores.device
    assert_same(blocks.cpu(), ranked_by_formula(scores, share, by_top_p))


@pytest.mark.parametrize("by_top_p", [False, True], ids=["density", "top-p"])
@pytest.mark.parametrize("columns", [1, 33, 300])
def test_rank(backend, columns, by_top_p):
    scores = 2 * random_values((2, 3, 4, columns), torch.float32, backend.device)
    for share in 1e-3, 0.17, 0.9, 1.0, scores.new_tensor([0.02, 0.6, 1.0]):
        check_rank(backend, scores, share, by_top_p)


@pytest.mark.parametrize("by_top_p", [False, True], ids=["density", "top-p"])
def test_equal_scores_go_to_the_lower_index(backend, by_top_p):
    scores = random_values((1, 2, 5, 70), torch.float32, backend.device).round()
    check_rank(backend, scores, 0.43, by_top_p)
    check_rank(backend, scores * 0, 0.43, by_top_p)  # zeros of both signs


@pytest.mark.parametrize("layout", ["tokens-last", "odd-row-stride", "every-other-channel"])
def test_scores_of_any_strides(backend, layout):
    check_rank(backend, LAYOUTS[layout](random_values((2, 2, 5, 70), torch.float32, backend.device)), 0.3, False)


def test_every_count_can_be_asked_for_as_a_share(backend):
    counts = torch.arange(1, 961, device=backend.device)
    scores = random_values((1, 960, 1, 960), torch.float32, backend.device)
    blocks = stages.rank(scores, (counts / 960).clamp(max=1), backend=backend.name).to_dense()
    assert_same(blocks.sum(3).flatten(), counts)


@pytest.mark.parametrize("columns", [1000, 5000])
def test_long_rows_of_scores_that_differ_in_their_last_bits(backend, columns):
    scores = 1 + torch.randint(600, (1, 2, 11, columns)) * torch.finfo(torch.float32).eps
    places = scores.argsort(dim=3, descending=True, stable=True).argsort(3)
    blocks = stages.rank(scores.to(backend.device), 0.3, backend=backend.name).to_dense()
    assert_same(blocks.cpu(), places < columns * 3 // 10)


def test_scores_that_are_not_finite(backend):
    scores = torch.tensor([[[[math.nan, 1, math.inf, -math.inf, 2, -5]]]], device=backend.device)
    blocks = stages.rank(scores, 4 / 6, backend=backend.name).to_dense()
    assert blocks.flatten().tolist() == [False, True, True, False, True, True]


def random_lengths(planes, k):
    choices = torch.tensor([64, 64, 64, 0, 0, 1, 17, 32, 63], dtype=torch.int32)
    return choices[torch.randint(len(choices), (*planes, math.ceil(k.shape[2] / 64)))].to(k.device)


def check_chunks(backend, q, k, v, lengths, blocks=None, block=(128, 128)):
    keys = torch.arange(k.shape[2], device=k.device)
    is_seen = (keys % 64 < lengths[..., keys // 64]).expand(*k.shape[:3])
    k, v = (tensor.masked_fill(~is_seen[..., None], 100) for tensor in (k, v))
    visible = is_seen.repeat_interleave(q.shape[1] // k.shape[1], 1)[:, :, None]
    if blocks is not None:
        visible = visible & blocks[..., keys // block[1]]
    soil_free_memory(q)
    mask = None if blocks is None else bs.BlockMask.from_dense(blocks, block)
    out = stages.attention(q, k, v, mask, lengths, backend.name)
    assert_accurate(out, q, k, v, blocks=visible, block=(q.shape[2] if blocks is None else block[0], 1))


@each_tuned_block
@pytest.mark.parametrize("dim", [64, 128, 40])
def test_chunk_lengths_under_a_mask(backend, block, dim):
    q, k, v = random_qkv(backend.device, backend.dtype(dim // 8 + block[0] // 64), queries=300, keys=700, dim=dim)
    check_chunks(backend, q, k, v, random_lengths((1, 2), k), random_blocks(q, k, block), block)


@pytest.mark.parametrize("planes", [(2, 2), (1, 2), (2, 1), (1, 1)], ids=str)
def test_chunk_lengths_without_a_mask_and_for_groups_of_heads(backend, planes):
    q, k, v = random_qkv(backend.device, batch=2, heads=4, kv_heads=2, queries=130, keys=530)
    check_chunks(backend, q, k, v, random_lengths(planes, k))


def test_a_head_whose_chunks_are_all_empty_and_one_whose_first_are(backend):
    q, k, v = random_qkv(backend.device, queries=200, keys=320)
    lengths = torch.tensor([[[0, 0, 0, 0, 0], [0, 0, 0, 64, 40]]], dtype=torch.int32, device=backend.device)
    check_chunks(backend, q, k, v, lengths)


def test_chunk_lengths_out_of_range_are_clamped(backend):
    q, k, v = random_qkv(backend.device, queries=200, keys=300)
    lengths = torch.tensor([[[-5, 65, 1000, 30, 64]]], dtype=torch.int32, device=backend.device)
    check_chunks(backend, q, k, v, lengths)


def test_the_backward_pass_refuses_chunk_lengths(backend):
    q, k, v = random_qkv(backend.device, queries=64)
    options = Options(backend=backend.name, chunk_lengths=random_lengths((1, 1), k))
    with pytest.raises(ValueError, match="chunk_lengths is given, expected none in a backward pass"):
        _dispatch.attention_backward(
            q, k, v, q.clone(), q.new_zeros(q.shape[:3], dtype=torch.float32), q, None, options
        )


def test_float32_tokens_run_on_any_device(device):
    tokens, order = random_values((1, 2, 70, 64), torch.float32, device), torch.randperm(70).int().to(device)
    slots = stages.gather(tokens, order[None, None], 64, ["slots"])["slots"]
    assert_same(slots, tokens[:, :, order.long()])
    stages.scatter(slots, order[None, None], back := torch.zeros_like(tokens))
    assert_same(back, tokens)


def test_a_device_without_native_code():
    def every_stage(tokens, order, shares, lengths):
        results = stages.gather(tokens, order, 64, stages.RESULTS)
        stages.scatter(results["slots"], order, back := torch.zeros_like(tokens))
        blocks = stages.rank(tokens, shares).to_dense()
        out = stages.attention(tokens, tokens, tokens, None, lengths)
        return [tensor.cpu() for tensor in (*results.values(), back, blocks, out)]

    tokens = torch.randn(1, 2, 100, 16)
    inputs = tokens, random_order((1, 2), 100, 100, "cpu"), torch.tensor([0.2, 0.7]), torch.tensor([[[9, 30]]]).int()
    with mock.patch.object(_dispatch, "_warned", set()), pytest.warns(UserWarning, match="slower back end 'torch'"):
        results = every_stage(*map(on_foreign_device, inputs))
    torch.testing.assert_close(results, every_stage(*inputs), rtol=0, atol=1e-4)


def test_numpy_arrays():
    tokens, order = np.arange(8, dtype=np.float32).reshape(1, 1, 4, 2), np.array([[[3, -1, 0]]], np.int32)
    results = stages.gather(tokens, order, 2, ["slots", "mean"])
    assert results["mean"].tolist() == [[[[6, 7], [0, 1]]]]
    stages.scatter(results["slots"] + 10, order, tokens)
    assert tokens.flatten().tolist() == [10, 11, 2, 3, 4, 5, 16, 17]
    assert stages.rank(tokens, 0.5).to_dense().tolist() == [[[[False, True]] * 4]]


X, ORDER = torch.ones(2, 3, 70, 8), torch.zeros(1, 1, 70, dtype=torch.int32)
LENGTHS, LEARNT = ORDER[..., :2], X.clone().requires_grad_()


@native_and_torch
@pytest.mark.parametrize(
    ("stage", "arguments", "error", "message"),
    [
        ("gather", (X[0], ORDER, 64, ["mean"]), ValueError, r"tokens has shape \[3, 70, 8\]"),
        ("gather", (X.double(), ORDER, 64, ["mean"]), TypeError, "tokens is torch.float64"),
        ("gather", (X, ORDER.long(), 64, ["mean"]), TypeError, "order is int64, expected int32"),
        ("gather", (X, ORDER.expand(1, 2, -1), 64, ["mean"]), ValueError, r"order has shape \[1, 2, "),
        ("gather", (X, [0, 1], 64, ["mean"]), TypeError, "order is a list"),
        ("gather", (X, ORDER, 0, ["mean"]), ValueError, "block is 0, expected 1 to"),
        ("gather", (X, ORDER, 64, ["median"]), ValueError, "wanted is .*median"),
        ("gather", (LEARNT, ORDER, 64, ["mean"]), ValueError, "tokens requires a gradient"),
        ("scatter", (X[:, :, :60], ORDER, X.clone()), ValueError, r"slots has shape \[2, 3, 60, 8\]"),
        ("scatter", (X.half(), ORDER, X.clone()), TypeError, "slots is float16, expected float32"),
        ("scatter", (X[..., :4], ORDER, X.clone()), ValueError, "slots has shape"),
        ("scatter", (LEARNT, ORDER, X.clone()), ValueError, "slots requires a gradient"),
        ("rank", (X.half(), 0.5), TypeError, "scores is float16, expected float32"),
        ("rank", (X[0], 0.5), ValueError, r"scores has shape \[3, 70, 8\]"),
        ("rank", (X, 0), ValueError, r"density is 0, expected a value in \(0, 1\]"),
        ("rank", (X, 1.5, True), ValueError, "top_p is 1.5"),
        ("rank", (X, "half"), TypeError, "share is 'half'"),
        ("rank", (X, torch.ones(2)), ValueError, r"density has shape \[2\], expected \[3\]"),
        ("rank", (X, torch.tensor([1, 2, 0.5])), ValueError, r"density\[1\] is 2"),
        ("attention", (X, X, X, None, ORDER), ValueError, r"chunk_lengths has shape \[1, 1, 70\]"),
        ("attention", (X, X, X, None, LENGTHS[0]), ValueError, r"chunk_lengths has shape \[1, 2\]"),
        ("attention", (X, X, X, None, LENGTHS.long()), TypeError, "chunk_lengths is int64, expected int32"),
        ("attention", (X, LEARNT, X, None, LENGTHS), ValueError, "k requires a gradient"),
    ],
)
def test_bad_input(name, stage, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(stages, stage)(*arguments, backend=name)
