"""Inputs on which the original package is wrong. Its waits for the GPU are in test_compat_graphs.py."""

import pytest
import torch
from specification import Problem

from block_sparse_attn import block_sparse_attn_func, block_streaming_attn_func
from support.problems import need_memory


def test_short_sequences_lose_no_blocks(device):
    problem = Problem(device, [1], [384, 128], [384, 128], longest=(512, 512)).requiring_grad()
    problem.mask[:] = True
    problem.check(block_sparse_attn_func(*problem.positional()))


def test_the_last_blocks_are_those_of_the_sequence_and_not_of_the_maximum(device):
    problem = Problem(device, [-1], [50], [300], ranges=[0, 1], longest=(1024, 1024))
    assert problem.visible()[0, 0].nonzero().flatten().tolist() == list(range(256, 300))
    problem.check(block_streaming_attn_func(*problem.positional("base_blockmask"), is_causal=False))


@pytest.mark.parametrize("dim", [20, 136, 256])
def test_head_sizes_above_128_or_not_multiples_of_8(device, dim):
    problem = Problem(device, [1, -1], [200], [300], dim=dim).requiring_grad()
    problem.check(block_sparse_attn_func(*problem.positional()))


@pytest.mark.large
def test_a_skipped_span_of_2_to_the_31_elements(device):
    need_memory(device, 8)
    problem = Problem(device, [1], [128], [384])
    problem.mask[:] = torch.tensor([True, False, True])
    # Only the pages of these few rows are ever touched.
    rows = problem.k.new_empty(384, 1 << 23)[:, :64].view(384, 2, 32).copy_(torch.cat([problem.k, problem.v], 1))
    problem.k, problem.v = rows.split(1, 1)
    problem.requiring_grad().check(block_sparse_attn_func(*problem.positional()))


@pytest.mark.parametrize("types", [[1, 1], [1, 0]])
@pytest.mark.parametrize(
    ("dtype", "values"), [(torch.float32, [0.5, -1, 3, 1e-30]), (torch.int32, [256, 2, -1, 7]), (torch.uint8, [2] * 4)]
)
def test_any_value_but_zero_sets_a_block(device, types, dtype, values):
    problem = Problem(device, types)
    expected = block_sparse_attn_func(*problem.positional())
    problem.mask = problem.mask * torch.tensor(values, dtype=dtype, device=device)
    assert torch.equal(block_sparse_attn_func(*problem.positional()), expected)
