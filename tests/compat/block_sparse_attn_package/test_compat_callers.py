"""Programs that import block_sparse_attn, each calling it in its own way, at a reduced size."""

import pytest
import torch
from specification import Problem, assert_lse, int32, normal

from block_sparse_attn import (
    block_sparse_attn_func,
    block_sparse_attn_func_bnsh,
    block_streaming_attn_func,
    flash_attn_varlen_func,
    token_streaming_attn_func,
)
from block_sparse_attn.block_sparse_attn_interface import (
    _block_sparse_attn_forward,
    _wrapped_block_sparse_attn_forward,
    convert_blockmask_row_reverse,
)

DEFAULTS = {
    "deterministic": False,
    "softmax_scale": None,
    "is_causal": False,
    "exact_streaming": False,
    "return_attn_probs": False,
}


def heads_first(tensor):
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


@pytest.mark.parametrize(("queries", "keys"), [(384, 384), (256, 640)])
def test_flashvsr(device, queries, keys):
    problem = Problem(device, [1] * 3, [queries], [keys], dim=128)
    problem.mask[0, 1, 0] = False
    problem.check(block_sparse_attn_func(*problem.positional(), 0.0, **DEFAULTS))


@pytest.mark.parametrize("causal", [True, False], ids=["xattention", "spade"])
def test_xattention(device, causal):
    problem = Problem(device, [1] * 3, [333], [333], dim=128)
    problem.q, problem.v = heads_first(problem.q), heads_first(problem.v)
    out = block_sparse_attn_func(*problem.positional(), p_dropout=0.0, deterministic=True, is_causal=causal)
    assert out.stride() == (128, 333 * 128, 1)
    problem.check(out.view(1, 333, 3, 128)[0], causal)


@pytest.mark.parametrize("kv_heads", [2, 1])
def test_duo_attention(device, kv_heads):
    problem = Problem(device, [-1] * 2, [420] * 2, [420] * 2, ranges=[1, 2] * 2, kv_heads=kv_heads, dim=128)
    arguments = problem.requiring_grad().positional("base_blockmask")
    arguments[4] = arguments[3]
    problem.check(block_streaming_attn_func(*arguments, p_dropout=0.0, is_causal=True), causal=True)


def lserve_problem(device, types, ranges=None):
    lengths = [300, 1, 77]
    problem = Problem(device, types, lengths, lengths, ranges=ranges, kv_heads=2, dim=128, dtype=torch.float16)
    problem.q, problem.k, problem.v = normal(device, 378, 8, 128, dtype=torch.float16).split([4, 2, 2], 1)
    return problem


def test_lserve_streaming(device):
    problem = lserve_problem(device, [0, 0, -1, -1], [16, 100] * 4)
    out = token_streaming_attn_func(*problem.positional("base_blockmask"))
    assert out.is_contiguous()
    problem.check(out, causal=True, exact=True)


def test_lserve_dense(device):
    problem = lserve_problem(device, [0] * 4)
    problem.k = problem.k.contiguous()
    arguments = problem.positional("head_mask_type", "streaming_info", "base_blockmask")
    problem.check(flash_attn_varlen_func(*arguments, dropout_p=0.0, causal=True), causal=True)


def test_lserve_block_streaming_without_p_dropout(device):
    problem = lserve_problem(device, [0, 0, -1, -1], [1, 1] * 4)
    problem.check(block_streaming_attn_func(*problem.positional("base_blockmask")), causal=True)


@pytest.mark.parametrize("block", [(128, 128), (64, 192)])
def test_draft_attention(device, block):
    """The text's padding is a second sequence, under the whole's maximum."""
    problem = Problem(device, [1] * 2, [450, 190], [450, 190], longest=(640, 640), dim=128, block=block)
    problem.mask[:, :, -2:] = problem.mask[..., -2:] = True
    sizes = {"m_block_dim": block[0], "n_block_dim": block[1]}
    problem.check(block_sparse_attn_func(*problem.positional(), 0.0, **DEFAULTS, **sizes))


@pytest.mark.parametrize("side", [64, 192])
def test_spade(device, side):
    problem = Problem(device, [1] * 2, [384], [384], dim=128, block=(side, side))
    q, k, v = (tensor.transpose(0, 1)[None].contiguous() for tensor in (problem.q, problem.k, problem.v))
    types = int32([1, 1], device)
    out = block_sparse_attn_func_bnsh(
        q, k, v, head_mask_type=types, base_blockmask=problem.mask, m_block_dim=side, n_block_dim=side
    )
    assert out.is_contiguous()
    problem.check(out[0].transpose(0, 1))


@pytest.mark.parametrize(
    ("forward", "side"),
    [(_wrapped_block_sparse_attn_forward, 64), (_block_sparse_attn_forward, 128)],
    ids=["horizonkv", "flux"],
)
def test_the_private_forward_function(device, forward, side):
    problem = Problem(device, [1] * 3, [200], [330], dim=128, block=(side, side)).requiring_grad()
    problem.k = heads_first(problem.k)
    heads = int32([1, 2, 3], device), int32([0] * 6, device), convert_blockmask_row_reverse(problem.mask)
    options = 0.0, 0.1, False, False, False, -1, -1
    out, lse, s_dmask, rng_state = forward(*problem.positional()[:5], side, side, *heads, 200, 330, *options)
    assert not out.requires_grad
    problem.check(out, scale=0.1)
    assert_lse(lse, problem.q, problem.k, problem.visible(), [200], 200, scale=0.1)
    assert (s_dmask.shape, rng_state.shape, rng_state.dtype) == ((0,), (2,), torch.int64)
