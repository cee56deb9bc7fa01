"""ALiBi, forward and backward, and which back end takes the calls that change single weights."""

import pytest
import torch
from torch.autograd import forward_ad

import blocksieve as bs
from support.problems import (
    assert_same,
    attend,
    check_gradients,
    hide_past,
    random_blocks,
    random_d_results,
    random_packed,
    random_qkv,
    random_slopes,
)


def test_the_bias_is_the_slope_times_the_distance_from_the_querys_key(backend):
    """Two queries stand at keys 1 and 2, and each step away halves a weight in one head and doubles it in the other."""
    q = torch.zeros(1, 2, 2, 3, dtype=torch.float16, device=backend.device)
    v = torch.eye(3).to(q).expand(1, 2, 3, 3)
    out, lse = attend(backend, q, v, v, alibi_slopes=torch.tensor([2, 0.5], device=q.device).log())
    weights = torch.tensor([[[[0.5, 1, 0.5], [0.25, 0.5, 1]], [[2, 1, 2], [4, 2, 1]]]], device=q.device)
    torch.testing.assert_close(out, (weights / weights.sum(3, keepdim=True)).half())
    torch.testing.assert_close(lse, weights.sum(3).log())


@pytest.mark.parametrize(
    ("slopes_shape", "dim", "block", "causal"),
    [((4,), 64, None, True), ((2, 4), 128, (128, 64), False), ((1, 4), 256, (64, 64), True), ((2, 4), 20, None, False)],
    ids=str,
)
def test_both_passes_are_accurate(backend, slopes_shape, dim, block, causal):
    sizes = {"batch": 2, "heads": 4, "kv_heads": 2, "queries": 200, "keys": 270 if causal else 150, "dim": dim}
    q, k, v = random_qkv(backend.device, backend.dtype(dim // 64), **sizes)
    mask = () if block is None else (random_blocks(q, k, block, 0.7), block)
    options = {"causal": causal, "key_lengths": hide_past([k.shape[2], 131], k, v)}
    slopes = random_slopes(q, *slopes_shape)
    check_gradients(backend, q, k, v, *mask, d_results=random_d_results(q), alibi_slopes=slopes, **options)


@pytest.mark.parametrize("scale", [-0.1, 0.0])
def test_any_scale_and_slopes_of_any_sign_and_stride(backend, scale):
    q, k, v = random_qkv(backend.device, torch.float16, heads=3, queries=130, keys=200)
    slopes = torch.tensor([-0.05, 9, 0, 9, 0.3], device=q.device)[::2]
    check_gradients(backend, q, k, v, scale=scale, alibi_slopes=slopes)


def test_with_dropout_and_a_window_in_packed_sequences(backend):
    q, k, v, packing = random_packed(backend.device, torch.bfloat16, [129, 0, 200, 37], [150, 50, 65, 1], kv_heads=1)
    options = {"window": (70, 20), "dropout": bs.Dropout(0.2, 1), "alibi_slopes": random_slopes(q, 4, 2)}
    check_gradients(backend, q, k, v, packing=packing, **options)


def test_long_rows(backend):
    q, k, v = random_qkv(backend.device, queries=40, keys=4300)
    check_gradients(backend, q, k, v, alibi_slopes=torch.tensor([0.5, 0.001], device=q.device))


def test_numpy_slopes():
    tensors = *random_qkv("cpu", torch.float32, queries=70), torch.tensor([0.5, 0.1])
    *arrays, slopes = (tensor.numpy() for tensor in tensors)
    out = bs.attention(*arrays, alibi_slopes=slopes)
    assert_same(torch.from_numpy(out), bs.attention(*tensors[:3], alibi_slopes=tensors[3]))


def test_slopes_are_never_detached_silently():
    q, k, v = random_qkv("cpu", queries=70)
    slopes = random_slopes(q, 2)
    expected = bs.attention(q, k, v, alibi_slopes=slopes)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="alibi_slopes has a tangent"):
        bs.attention(q, k, v, alibi_slopes=forward_ad.make_dual(slopes, slopes))
    with pytest.raises(ValueError, match="alibi_slopes requires a gradient"):
        bs.attention(q, k, v, alibi_slopes=slopes.requires_grad_())
    with torch.no_grad():
        assert_same(bs.attention(q, k, v, alibi_slopes=slopes), expected)
