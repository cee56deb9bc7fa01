"""block_sparse_attn_func_bnsh."""

import pytest
import torch
from specification import Problem

from block_sparse_attn import block_sparse_attn_func_bnsh


def attend(problem, **options):
    """The result is packed again. The lists are int64."""
    batch, device = len(problem.q_lengths), problem.q.device
    q, k, v = (tensor.unflatten(0, (batch, -1)).transpose(1, 2) for tensor in (problem.q, problem.k, problem.v))
    types, ranges = (values and torch.tensor(values, device=device) for values in (problem.types, problem.ranges))
    out = block_sparse_attn_func_bnsh(q, k, v, types, problem.mask, ranges, **options)
    assert out.stride() == q.stride()
    return out.transpose(1, 2).flatten(0, 1)


def mixed_problem(device, ranges=(1, 2), **options):
    return Problem(device, [1, 0, -1, 1], [210] * 2, [330] * 2, ranges=ranges * 4, kv_heads=2, **options)


@pytest.mark.parametrize("block", [(64, 64), (192, 64), (64, 128)])
@pytest.mark.parametrize(("causal", "exact"), [(False, False), (True, False), (True, True)])
def test_blocks(device, block, causal, exact):
    problem = mixed_problem(device, (9, 40) if exact else (0, 2), block=block)
    out = attend(problem, is_causal=causal, exact_streaming=exact, m_block_dim=block[0], n_block_dim=block[1])
    problem.check(out, causal, exact)


@pytest.mark.parametrize(
    ("causal", "window"),
    [(False, (150, 20)), (False, (-1, 20)), (False, (150, -5)), (False, (99, 0)), (True, (99, 20))],
)
def test_a_window_cuts_every_kind_of_head(device, causal, window):
    problem = mixed_problem(device, block=(64, 64))
    out = attend(problem, is_causal=causal, window_size_left=window[0], window_size_right=window[1])
    problem.check(out, causal, window=window)


def test_a_window_that_is_only_causality_streams_as_causality_does(device):
    problem = mixed_problem(device, block=(64, 64))
    problem.check(attend(problem, window_size_right=0), causal=True)


def test_loose_maxima_and_inputs_that_require_grad_under_no_grad(device):
    problem = mixed_problem(device, block=(64, 64), longest=(300, 500)).requiring_grad()
    with torch.no_grad():
        out = attend(problem, max_seqlen_q_=300, max_seqlen_k_=500)
    problem.check(out)


def test_a_plane_for_every_head_keeps_the_scale_the_window_and_empty_rows(device):
    problem = Problem(device, [1, 1], [256], [256], dim=64, block=(64, 64))
    problem.mask[0, 0, 1] = False
    problem.check(attend(problem, softmax_scale=0.3, window_size_left=70), window=(70, -1), scale=0.3)
