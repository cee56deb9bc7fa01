"""block_sparse_attn_cuda, called as each version's own interface calls it, and as MInference does."""

import math

import pytest
import torch
from specification import Problem, assert_attends, assert_lse, int32, normal, scores, starts, unscrambled

import blocksieve as bs
from block_sparse_attn.block_sparse_attn_interface import (
    _get_block_size,
    convert_blockmask_col_reverse,
    convert_blockmask_row_reverse,
    replace_ones_with_count,
)
from block_sparse_attn_cuda import bwd_block, fwd_block

SCALE = 0.15
VERSIONS = pytest.mark.parametrize("version", ["0.0.1", "0.0.2"])


class Caller:
    """The orders are those of the original's flash_api.cpp."""

    def __init__(self, problem, version, causal=False, window=(-1, -1), dropout=0.0, types=None):
        self.problem, self.is_older = problem, version == "0.0.1"
        self.causal, self.window, self.dropout = causal, window, dropout
        *_, cu_q, cu_k, own_types, self.ranges = problem.positional()[:7]
        self.starts = cu_q, cu_k
        self.types = replace_ones_with_count(own_types)[0] if types is None else types

    def middle(self, convert):
        problem = self.problem
        lists = None if problem.mask is None else convert(problem.mask)
        heads = self.types, self.ranges, lists, *problem.longest, self.dropout, SCALE
        return *self.starts, *(problem.block if self.is_older else ()), *heads

    def forward(self, exact=False, return_softmax=False, generator=None):
        """(out, softmax_lse, S_dmask, rng_state)"""
        inputs = self.problem.q, self.problem.k, self.problem.v
        first = *inputs, *self.middle(convert_blockmask_row_reverse), self.causal
        if not self.is_older:
            return fwd_block(*first, *self.window, *self.problem.block, exact, return_softmax, generator)
        out, q, k, v, padded, *rest = fwd_block(*first, exact, return_softmax, *self.window, generator)
        assert all(map(torch.equal, (q, k, v, padded), (*inputs, out)))
        return out, *rest

    def backward_arguments(self, d_out, out, lse, targets=(None, None, None), rng_state=None):
        tensors = d_out, self.problem.q, self.problem.k, self.problem.v, out, lse, *targets
        rules = *self.middle(convert_blockmask_col_reverse), False, self.causal, *self.window
        return [*tensors, *rules, *(() if self.is_older else self.problem.block), False, None, rng_state]

    def backward(self, *arguments, **options):
        return bwd_block(*self.backward_arguments(*arguments, **options))


@pytest.fixture
def differentiating(backend, monkeypatch):
    """Has the backward pass run on this back end, or on the next that takes the problem. Gives the device."""
    available = bs.backends
    monkeypatch.setattr(bs, "backends", lambda q: (names := available(q))[names.index(backend.name) :])
    return backend.device


@VERSIONS
@pytest.mark.parametrize(("causal", "window"), [(False, (-1, -1)), (True, (-1, -1)), (False, (200, 30))])
def test_both_passes_with_every_kind_of_head(differentiating, version, causal, window):
    problem = Problem(differentiating, kv_heads=2, longest=(300, 520), block=(128, 256) if causal else (128, 128))
    problem.requiring_grad()
    caller, d_out = Caller(problem, version, causal, window), normal(differentiating, *problem.q.shape)
    out, lse, s_dmask, rng_state = caller.forward()
    assert s_dmask is None if caller.is_older else s_dmask.shape == (0,)
    assert (rng_state.shape, rng_state.dtype) == ((2,), torch.int64)
    visible = problem.visible(causal=causal, window=window)
    assert_lse(lse, problem.q, problem.k, visible, problem.q_lengths, 300, scale=SCALE)
    lse[0, :, 150:] = lse[1] = math.nan  # The original leaves these uninitialised.
    *gradients, softmax_d = caller.backward(d_out, out, lse)
    assert not any(result.requires_grad for result in (out, lse, *gradients, softmax_d))
    assert_attends(out, problem.q, problem.k, problem.v, visible, gradients, d_out, scale=SCALE)
    sums = (d_out.double() * out).sum(2).T.float()
    assert softmax_d.shape == (3, 6, 384)
    torch.testing.assert_close(torch.cat([softmax_d[0, :, :150], softmax_d[2, :, :260]], 1), sums)


@VERSIONS
def test_token_streaming(device, version):
    problem = Problem(device, [0, -1], ranges=[0, 0, 5, 70])
    problem.check(Caller(problem, version, causal=True).forward(exact=True)[0], True, True, scale=SCALE)


@VERSIONS
def test_gradients_are_written_into_views_that_are_given(device, version):
    problem = Problem(device, [1, 0], [200], [200])
    caller, d_out = Caller(problem, version), normal(device, 200, 2, 32)
    out, lse, *_ = caller.forward()
    fused = torch.full((200, 4, 2, 32), math.nan, dtype=out.dtype, device=device)
    targets = fused.unbind(1)[:3]
    results = caller.backward(d_out, out, lse, targets)
    assert [result is target for result, target in zip(results, targets)] == [True] * 3
    assert fused[:, 3].isnan().all()
    problem.check(out, scale=SCALE, gradients=targets, d_out=d_out)


@VERSIONS
def test_the_backward_pass_drops_what_the_forward_pass_did(differentiating, version):
    problem = Problem(differentiating, [1, 0], [150, 260], [400, 130])
    caller, d_out = Caller(problem, version, dropout=0.25), normal(differentiating, *problem.q.shape)
    out, lse, s_dmask, rng_state = caller.forward(return_softmax=True)
    weights = unscrambled(s_dmask, _get_block_size(None, 32, True, False), problem.q_lengths, problem.k_lengths)
    *gradients, softmax_d = caller.backward(d_out, out, lse, rng_state=rng_state)
    problem.check(out, scale=SCALE, factors=(weights >= 0) / 0.75, gradients=gradients, d_out=d_out)
    torch.testing.assert_close(softmax_d[0, :, :150], 0.75 * (d_out.double() * out)[:150].sum(2).T.float())
    with pytest.raises(RuntimeError, match="rng_state is None"):
        caller.backward(d_out, out, lse)


def test_dropout_draws_on_a_generator_that_is_given(device):
    caller = Caller(Problem(device, [0], [70], [70]), "0.0.2", dropout=0.5)
    first, same, other = (caller.forward(generator=torch.Generator(device).manual_seed(n))[0] for n in (1, 1, 2))
    assert torch.equal(first, same)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("heads", "kv_heads"), [(4, 2), (1, 1)])
def test_minference_merges_a_ring_and_differentiates_each_step_with_the_whole_result(
    differentiating, heads, kv_heads, dtype
):
    device, lengths = differentiating, [384, 384]
    steps = [Problem(device, [1] * heads, lengths, lengths, kv_heads=kv_heads, dim=128, dtype=dtype) for _ in range(2)]
    q = steps[1].q = steps[0].q
    # Rows that see keys in neither step, in the second alone, and in the first alone.
    steps[0].mask[0, 0, :2] = steps[1].mask[0, 0, ::2] = False
    steps[0].mask[0, 0, 2, 0] = steps[1].mask[0, 0, 1, 0] = True
    callers = [Caller(step, "0.0.1", step is steps[0], types=int32([1] * heads, device)) for step in steps]
    for caller in callers:
        caller.ranges = int32([0] * 2 * heads, device)

    outs, lses = (torch.stack(parts) for parts in zip(*(caller.forward()[:2] for caller in callers)))
    lse = lses.logsumexp(0)
    shares = (lses - lse).exp().nan_to_num().mT.reshape(2, -1, heads, 1)
    out, d_out = (shares * outs).sum(0).to(dtype), normal(device, *q.shape, dtype=dtype)
    dq, dk, dv, _ = zip(*(caller.backward(d_out, out, lse) for caller in callers))

    k, v = torch.cat([step.k for step in steps]), torch.cat([step.v for step in steps])
    visible = torch.cat([steps[0].visible(causal=True), steps[1].visible()], 2)
    exact_lse = scores(q, k, visible, SCALE).logsumexp(2).float()
    torch.testing.assert_close(lse.transpose(0, 1).flatten(1).cpu(), exact_lse, rtol=0, atol=torch.finfo(dtype).eps)
    gradients = dq[0].float() + dq[1], torch.cat(dk), torch.cat(dv)
    assert_attends(out, q, k, v, visible, gradients, d_out, scale=SCALE)


@pytest.mark.parametrize(
    ("version", "types", "planes"),
    [("0.0.1", [1, 1, 1], 1), ("0.0.1", [1, 1, 3], 3), ("0.0.1", [1, 2, 3], 3), ("0.0.2", [1, 1, 1], 3)],
)
def test_any_other_call_has_the_originals_planes_and_lse(device, version, types, planes):
    problem = Problem(device, [1] * 3, [300], [400])
    problem.mask = problem.mask[:, :planes]
    problem.mask[0, 0, 1] = False
    out, lse, *_ = Caller(problem, version, types=int32(types, device)).forward()
    problem.mask = problem.mask[:, [kind - 1 for kind in types]]
    problem.check(out, scale=SCALE)
    assert_lse(lse, problem.q, problem.k, problem.visible(), [300], 300, scale=SCALE)


@pytest.mark.parametrize(("queries", "keys"), [(0, 70), (70, 0)])
def test_no_queries_or_no_keys(device, queries, keys):
    problem = Problem(device, [0], [queries], [keys])
    caller = Caller(problem, "0.0.2")
    out, lse, *_ = caller.forward()
    gradients = caller.backward(torch.ones_like(out), out, lse)[:3]
    assert [(len(gradient), gradient.any()) for gradient in gradients] == [(queries, 0), (keys, 0), (keys, 0)]


def test_tokens_of_no_sequence_get_no_gradient(differentiating):
    problem = Problem(differentiating, [0], [200], [200])
    caller, d_out = Caller(problem, "0.0.2"), normal(differentiating, 200, 1, 32)
    caller.starts = [starts([140], differentiating) + 20] * 2
    out, lse, *_ = caller.forward()
    left_over = out.clone()
    left_over[:20] = left_over[160:] = math.nan
    visible = torch.zeros(1, 200, 200, dtype=torch.bool)
    visible[:, 20:160, 20:160] = True
    gradients = caller.backward(d_out, left_over, lse)[:3]
    assert_attends(out, problem.q, problem.k, problem.v, visible, gradients, d_out, scale=SCALE)


@pytest.mark.parametrize(
    ("place", "change", "cause"),
    [
        (0, lambda dout: dout[1:], r"dout has shape \[199, 2, 32\], expected \[200, 2, 32\]"),
        (4, torch.Tensor.float, "out is torch.float32"),
        (5, lambda lse: lse.mT, r"softmax_lse has shape \[1, 200, 2\], expected \[1, 2, 200\]"),
        (5, torch.Tensor.double, "softmax_lse is torch.float64"),
        (7, lambda dk: dk[:1], r"dk has shape \[1, 2, 32\]"),
        (13, lambda lists: lists.mT, r"col_blockmask .* \[1, 1, 4, 2\] \(batch, planes, kv_blocks, q_blocks\)"),
    ],
)
def test_bad_arguments_of_the_backward_pass(device, place, change, cause):
    problem = Problem(device, [1, 0], [200], [400])
    caller = Caller(problem, "0.0.2")
    out, lse, *_ = caller.forward()
    arguments = caller.backward_arguments(out, out, lse, (None, torch.empty_like(problem.k), None))
    arguments[place] = change(arguments[place])
    with pytest.raises(RuntimeError, match=cause):
        bwd_block(*arguments)


def test_the_arguments_of_some_other_fork_are_refused():
    with pytest.raises(TypeError, match="fwd_block got 22 arguments, expected 20: q, k, v"):
        fwd_block(*[None] * 22)


@pytest.mark.gpu
def test_neither_pass_waits_for_the_gpu():
    """Capture fails on any wait."""
    problem = Problem("cuda", [1, 1], [256], [384], dim=128)
    caller, d_out = Caller(problem, "0.0.1", types=int32([1, 1], "cuda")), normal("cuda", 256, 2, 128)

    def both_passes():
        out, lse, *_ = caller.forward()
        return out, caller.backward(d_out, out, lse)[:3]

    both_passes()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, gradients = both_passes()
    graph.replay()
    problem.check(out, scale=SCALE, gradients=gradients, d_out=d_out)
