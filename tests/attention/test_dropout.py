"""Dropout: the pattern itself, both passes under it, and where its seed comes from."""

import itertools
import math

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import blocksieve as bs
from blocksieve._backends.torch.attention import dropout as torch_dropout
from formulas.dropout import kept_pairs
from support.problems import (
    assert_same,
    attend,
    check_gradients,
    differentiate,
    hide_past,
    random_blocks,
    random_d_results,
    random_packed,
    random_packed_blocks,
    random_qkv,
)

SEED = 0x9ABCDEF0_87654321  # both halves have their top bit set
DROPOUT = bs.Dropout(0.3, SEED)
SIGMAS = 5


@pytest.mark.parametrize("slice_pairs", [50, 3000, 2**20])
def test_kept_is_the_cores_pattern_however_it_is_sliced(device, slice_pairs, monkeypatch):
    for name in "CPU_SLICE_PAIRS", "GPU_SLICE_PAIRS":
        monkeypatch.setattr(torch_dropout, name, slice_pairs)
    for seed, probability in (0, 0.5), (-1, 0.01), (2**63 - 1, 0.99), (SEED - 2**64, 0.3):
        dropout = bs.Dropout(probability, torch.tensor([seed], device=device))
        assert_same(dropout.kept(2, 3, 9, 70), kept_pairs(dropout, *map(range, (2, 3, 9, 70))).to(device))


def test_kept_of_integer_seeds_and_of_nothing():
    for seed in SEED, SEED - 2**64, np.uint64(SEED):
        assert_same(bs.Dropout(0.3, seed).kept(2, 3, 9, 70), kept_pairs(DROPOUT, *map(range, (2, 3, 9, 70))))
    assert bs.Dropout(0.0, 1).kept(1, 2, 50, 50).all()
    for shape in itertools.product((0, 2), repeat=4):
        assert DROPOUT.kept(*shape).shape == shape


def standard_draws(probability, seed, *shape):
    """With mean 0 and variance 1, if the pattern is fair."""
    kept = bs.Dropout(probability, seed).kept(*shape)
    return (kept.double() - (1 - probability)) / math.sqrt(probability * (1 - probability))


def assert_fair(draws, axes=None):
    """Sums over these axes are as large as those of independent draws: no more and, if they are many, no less."""
    sums = draws.sum(axes)
    sums = sums / math.sqrt(draws.numel() / sums.numel())
    assert sums.abs().max() < SIGMAS + (sums.numel() > 1)
    if sums.numel() > 100:
        assert abs(sums.square().mean() - 1) < SIGMAS * math.sqrt(2 / sums.numel())


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_the_rate_holds_in_all_and_in_each_head_row_and_column(probability):
    draws = standard_draws(probability, 0, 2, 2, 512, 512)
    for axes in None, (2, 3), 2, 3, (0, 1, 2), (0, 1, 3):
        assert_fair(draws, axes)


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_draws_are_independent_along_every_axis(probability):
    draws = standard_draws(probability, 0, 3, 3, 256, 256)
    for axis, distance in [*itertools.product(range(4), (1, 2)), (2, 64), (3, 64)]:
        count = draws.shape[axis] - distance
        assert_fair(draws.narrow(axis, 0, count) * draws.narrow(axis, distance, count))
    assert_fair(draws[0, 1] * draws[1, 0])
    assert_fair((draws * draws.mT).triu(1) * math.sqrt(2))
    # The four draws at the corners of a rectangle come from only four codes.
    assert_fair(draws[..., ::2, ::2] * draws[..., 1::2, ::2] * draws[..., ::2, 1::2] * draws[..., 1::2, 1::2])


def test_no_two_rows_or_columns_are_alike():
    draws = standard_draws(0.5, 1, 1, 1, 512, 512)[0, 0]
    first, second = torch.triu_indices(512, 512, 1)
    for lines in draws, draws.T:
        correlations = (lines @ lines.T)[first, second] / math.sqrt(512)
        assert correlations.abs().max() < SIGMAS + 1
        assert abs(correlations.square().mean() - 1) < SIGMAS * math.sqrt(2 / len(first))


def test_seeds_that_differ_in_one_bit_are_independent():
    draws = standard_draws(0.3, 0, 1, 2, 64, 64)
    for bit in range(64):
        assert_fair(draws * standard_draws(0.3, 1 << bit, 1, 2, 64, 64))


def test_both_passes_drop_exactly_the_patterns_weights(backend):
    """With equal scores, and identities for v and d_out, out and dv show each weight."""
    q = torch.zeros(2, 3, 200, 200, dtype=torch.bfloat16, device=backend.device)
    identity = torch.eye(200).to(q).expand_as(q).contiguous()
    out, *_, dv = differentiate(backend, q, q, identity, identity, dropout=DROPOUT)
    kept = kept_pairs(DROPOUT, *map(range, q.shape))
    assert_same([out.cpu() != 0, dv.mT.cpu() != 0], [kept, kept])


@pytest.mark.parametrize(
    ("dim", "block", "causal"),
    [
        (64, None, False),
        (64, (64, 64), True),
        (128, (128, 64), False),
        (128, None, True),
        (256, (128, 128), True),
        (256, (64, 128), False),
        (20, (192, 64), True),
    ],
    ids=str,
)
def test_both_passes_are_accurate(backend, dim, block, causal):
    sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "queries": 200, "keys": 270, "dim": dim}
    q, k, v = random_qkv(backend.device, backend.dtype(dim // 64 + causal), **sizes)
    mask = () if block is None else (random_blocks(q, k, block, 0.7), block)
    options = {"causal": causal, "key_lengths": hide_past([270, 131], k, v), "deterministic": causal}
    check_gradients(backend, q, k, v, *mask, d_results=random_d_results(q), dropout=DROPOUT, **options)


@pytest.mark.parametrize("block", [None, (64, 64)], ids=str)
def test_packed_sequences(backend, block):
    lengths = [129, 1, 0, 200, 37], [129, 70, 50, 65, 1]
    q, k, v, packing = random_packed(backend.device, torch.float16, *lengths, margins=(3, 5), kv_heads=1)
    mask = () if block is None else (random_packed_blocks(q, packing, block, 0.7), block)
    dropout = bs.Dropout(0.17, torch.tensor([-5], device=q.device))
    check_gradients(backend, q, k, v, *mask, packing=packing, causal=block is None, dropout=dropout)


def test_long_rows_and_a_factor_of_ones_own(backend):
    q, k, v = random_qkv(backend.device, backend.dtypes[-1], queries=40, keys=4300)
    check_gradients(backend, q, k, v, dropout=bs.Dropout(0.9, 7, factor=3))


def test_a_seed_repeats_out_and_does_not_touch_lse(backend):
    q, k, v = random_qkv(backend.device, queries=150)
    first, again, other = (attend(backend, q, k, v, dropout=bs.Dropout(0.3, seed)) for seed in (4, 4, 5))
    assert_same(first, again)
    assert not torch.equal(first[0], other[0])
    assert_same(first[1], other[1])
    # Another kernel may sum in another order.
    torch.testing.assert_close(first[1], attend(backend, q, k, v)[1], rtol=0, atol=1e-5)


def test_a_probability_of_zero_is_no_dropout_and_draws_nothing(backend):
    q, k, v = random_qkv(backend.device, queries=70)
    generators = torch.cuda if q.is_cuda else torch
    state = generators.get_rng_state()
    for dropout in 0, bs.Dropout(0.0), bs.Dropout(0, 3, factor=2):
        assert_same(backend.attention(q, k, v, dropout=dropout), backend.attention(q, k, v))
    assert_same(generators.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore:blocksieve is using its slower back end")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_torchs_seed_decides_with_and_without_autograd(device, dtype):
    q, k, v = random_qkv(device, dtype, queries=70)

    def two_calls(seed, q):
        torch.manual_seed(seed)
        return [bs.attention(q, k, v, dropout=0.5) for _ in range(2)]

    first, second = two_calls(1, q)
    assert not torch.equal(first, second)
    assert not torch.equal(first, two_calls(2, q)[0])
    assert_same(two_calls(1, q.clone().requires_grad_()), [first, second])


def test_numpys_seed_decides_for_its_arrays():
    tensors = random_qkv("cpu", torch.float32, queries=70)
    arrays = [tensor.numpy() for tensor in tensors]
    np.random.seed(1)
    first, second = (bs.attention(*arrays, dropout=0.5) for _ in range(2))
    np.random.seed(1)
    np.testing.assert_array_equal(bs.attention(*arrays, dropout=0.5), first)
    assert not np.array_equal(first, second)
    for seed in 9, np.array([9]):
        out = bs.attention(*arrays, dropout=bs.Dropout(0.5, seed))
        np.testing.assert_array_equal(out, bs.attention(*tensors, dropout=bs.Dropout(0.5, 9)))


@pytest.mark.gpu
def test_cupys_seed_decides_for_its_arrays():
    cupy = pytest.importorskip("cupy", reason="needs CuPy")
    tensors = random_qkv("cuda", torch.float16, queries=70)
    arrays = [cupy.asarray(tensor.cpu().numpy()) for tensor in tensors]
    cupy.random.seed(1)
    first, second = (bs.attention(*arrays, dropout=0.5).get() for _ in range(2))
    cupy.random.seed(1)
    np.testing.assert_array_equal(bs.attention(*arrays, dropout=0.5).get(), first)
    assert not np.array_equal(first, second)
    expected = bs.attention(*tensors, dropout=DROPOUT).cpu()
    np.testing.assert_array_equal(bs.attention(*arrays, dropout=DROPOUT).get(), expected)


def dropping_layer(q, k, v):
    return bs.attention(q, k, v, dropout=0.5, deterministic=True)


def assert_passes_agree(out, dv):
    """With equal scores, and identities for v and d_out, both show the weights that are kept."""
    assert 0.4 < (out != 0).float().mean() < 0.6
    assert_same(out != 0, dv.mT != 0)


def revealing_step(layer, device):
    q = torch.zeros(1, 2, 64, 64, dtype=torch.bfloat16, device=device)
    identity = torch.eye(64, dtype=q.dtype, device=device).expand_as(q).contiguous()
    v = identity.clone().requires_grad_()
    out = layer(q, q, v)
    out.backward(identity)
    return out.detach(), v.grad


def checkpointed(use_reentrant):
    return lambda *qkv: checkpoint(dropping_layer, *qkv, use_reentrant=use_reentrant)


LAYERS = {
    "eager": lambda: dropping_layer,
    "checkpoint": lambda: checkpointed(False),
    "reentrant checkpoint": lambda: checkpointed(True),
    "compiled": lambda: torch.compile(dropping_layer, fullgraph=True, backend="aot_eager"),
    "inductor": lambda: torch.compile(dropping_layer, fullgraph=True),
    "compiled checkpoint": lambda: torch.compile(checkpointed(False), fullgraph=True, backend="aot_eager"),
}


@pytest.mark.parametrize(
    ("device", "name"),
    [
        *(("cpu", name) for name in LAYERS if name != "inductor"),  # which would spend half a minute compiling C++
        *(pytest.param("cuda", name, marks=pytest.mark.gpu) for name in LAYERS),
    ],
)
def test_each_step_draws_one_pattern_for_both_passes(device, name):
    steps = []
    for _ in range(2):
        # On a GPU, a compiled checkpoint takes its own generators when it first runs, and no later seed reaches them.
        torch.compiler.reset()
        layer = LAYERS[name]()
        torch.manual_seed(1)
        steps += [revealing_step(layer, device) for _ in range(2)]
    for step in steps:
        assert_passes_agree(*step)
    assert not torch.equal(steps[0][0], steps[1][0])
    assert_same(steps[:2], steps[2:])


def test_two_equal_calls_in_a_graph_drop_differently():
    twice = torch.compile(lambda *qkv: [dropping_layer(*qkv) for _ in range(2)], fullgraph=True, backend="aot_eager")
    assert not torch.equal(*twice(*(tensor.requires_grad_() for tensor in random_qkv("cpu", queries=70))))


def test_a_seed_may_not_change_before_the_backward_pass():
    q, seed = torch.randn(1, 1, 9, 8, requires_grad=True), torch.tensor([1])
    out = bs.attention(q, q, q, dropout=bs.Dropout(0.5, seed))
    seed += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.gpu
def test_each_replay_of_a_cuda_graph_draws_a_new_pattern():
    q, k, v = random_qkv("cuda", queries=70)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        revealing_step(dropping_layer, "cuda")
    with torch.cuda.graph(graph, stream=stream):
        step, seeded = revealing_step(dropping_layer, "cuda"), bs.attention(q, k, v, dropout=DROPOUT)
    outs = []
    for _ in range(2):
        graph.replay()
        assert_passes_agree(*step)
        assert_same(seeded, bs.attention(q, k, v, dropout=DROPOUT))
        outs.append(step[0].clone())
    assert not torch.equal(*outs)


@pytest.mark.parametrize(
    ("dropout", "shape", "error", "message"),
    [
        (bs.Dropout(0.5), (1, 1, 1, 1), TypeError, "seed of dropout is a NoneType, expected an integer or a torch"),
        (bs.Dropout(0.5, np.array([1])), (1, 1, 1, 1), TypeError, "seed of dropout is an ndarray"),
        (bs.Dropout(0.5, torch.ones(1)), (1, 1, 1, 1), TypeError, "seed of dropout is torch.float32, expected int64"),
        (bs.Dropout(0.5, torch.tensor([1, 2])), (1, 1, 1, 1), ValueError, r"seed of dropout has shape \[2\]"),
        (bs.Dropout(1.0, 1), (1, 1, 1, 1), ValueError, "dropout is 1.0, expected at least 0 and less than 1"),
        (DROPOUT, (1, -1, 1, 1), ValueError, "heads is -1, expected 0 to"),
        (DROPOUT, (1, 1, 1.5, 1), TypeError, "q_tokens is 1.5, expected an integer"),
    ],
)
def test_kept_refuses_bad_input(dropout, shape, error, message):
    with pytest.raises(error, match=message):
        dropout.kept(*shape)
