"""The gradient of video_attention is that of its formula, tail included, with the choice held fixed."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import blocksieve as bs
from blocksieve._backends.torch.video import tail as video_tail
from formulas import attention as reference
from formulas.video import assert_accurate_gradients
from support.layouts import LAYOUTS
from support.problems import (
    assert_same,
    each_native_backend,
    each_native_gpu_backend,
    hide_past,
    random_values,
    threads,
)
from support.video_problems import GRID, check_video_gradients, clustered_qkv, correlated_qkv, differentiate_video


def test_gradients(backend, dtype):
    check_video_gradients(backend, *clustered_qkv(backend.device, dtype))


@pytest.mark.parametrize(
    "options", [{"tail": False}, {"scale": -0.2}, {"density": [0.1, 1.0]}, {"density": None, "top_p": 0.5}], ids=str
)
def test_options(backend, options):
    check_video_gradients(backend, *clustered_qkv(backend.device, dim=128), **options)


def test_text_lengths_and_grouped_heads(backend):
    q, k, v = clustered_qkv(backend.device, tokens=763, batch=3, heads=4, kv_heads=2, dim=40)
    lengths = hide_past([730, 500, 0], k, v)
    check_video_gradients(backend, q, k, v, GRID, 0.5, grid_start=30, key_lengths=lengths)


def test_the_slope_exact_ranges_and_fewer_queries(backend):
    q, k, v = correlated_qkv(backend.device, tokens=1100, kv_heads=1)
    check_video_gradients(backend, q[:, :, 600:], k, v, None, 0.2, exact=[(40, 100), (700, 720)])


def test_several_chunks_of_pooled_keys(backend, dtype):
    """140 blocks, of which one sequence has 71 and a half. Only the last queries are there, to spare the reference."""
    q, k, v = correlated_qkv(backend.device, dtype, tokens=8950, batch=2, kv_heads=1, dim=32)
    lengths = hide_past([8950, 4576], k, v)
    check_video_gradients(backend, q[:, :, -300:], k, v, None, 0.1, key_lengths=lengths)


@each_native_gpu_backend
@pytest.mark.parametrize("dim", [20, 128, 200])
def test_groups_of_heads_and_queries_that_are_dealt_into_parts(backend, dim, monkeypatch):
    monkeypatch.setenv("BLOCKSIEVE_GROUP_MIB", "0")
    inputs = correlated_qkv("cuda", backend.dtype(dim // 64), tokens=4300, heads=4, kv_heads=2, dim=dim)
    check_video_gradients(backend, *inputs, None, 0.15, exact=[(0, 200)])


def test_groups_of_heads_and_threads_change_no_bit(monkeypatch):
    tensors = correlated_qkv("cpu", torch.float32, tokens=1100, batch=2, heads=6, kv_heads=3)
    tensors.append(torch.randn_like(tensors[0]))
    expected = differentiate_video(*tensors, None)[2]
    monkeypatch.setenv("BLOCKSIEVE_GROUP_MIB", "0")
    with threads(3):
        assert_same(differentiate_video(*tensors, None)[2], expected)


def test_float16_holds_gradients_that_a_pooled_key_would_overflow(backend):
    """As under a loss scaler. A pooled value gathers the gradients of 64, and so has over 65,504."""
    q, k, v = (tensor / 8 for tensor in clustered_qkv(backend.device, torch.float16))
    d_out = torch.ones_like(q)
    _, choice, gradients = differentiate_video(q, k, v, 4096 * d_out, backend=backend.name)
    assert_accurate_gradients([gradient / 4096 for gradient in gradients], q, k, v, d_out, choice)


@each_native_backend
def test_keys_past_a_length_get_zeros_whatever_the_queries_hold(backend):
    q, k, v = clustered_qkv(backend.device, backend.dtypes[-1])
    d_out = torch.randn_like(q)
    q[:, :, 650], d_out[:, :, 7] = torch.nan, torch.inf
    _, dk, dv = differentiate_video(q, k, v, d_out, key_lengths=[580], backend=backend.name)[2]
    assert not dk[:, :, 580:].any()
    assert not dv[:, :, 580:].any()


def test_a_short_sequence_has_dense_gradients_by_default(backend):
    q, k, v = clustered_qkv(backend.device)
    d_out = random_values(q.shape, q.dtype, q.device)
    gradients = differentiate_video(q, k, v, d_out, None, None, backend=backend.name)[2]
    reference.assert_accurate_gradients(gradients, q, k, v, d_out)


def test_no_query_head_gives_zero_gradients(backend):
    q, k, v = clustered_qkv(backend.device)
    gradients = differentiate_video(q[:, :0], k, v, q[:, :0], backend=backend.name)[2]
    assert_same(gradients, [q[:, :0], torch.zeros_like(k), torch.zeros_like(v)])


def test_a_grid_with_no_whole_block(backend):
    q, k, v = clustered_qkv(backend.device, tokens=35)
    d_out = random_values(q.shape, q.dtype, q.device)
    gradients = differentiate_video(q, k, v, d_out, (1, 5, 7), backend=backend.name)[2]
    reference.assert_accurate_gradients(gradients, q, k, v, d_out)


def test_the_tail_in_several_steps(backend, monkeypatch):
    for name in "CPU_STEP_BYTES", "GPU_STEP_BYTES":
        monkeypatch.setattr(video_tail, name, (1, 1))
    check_video_gradients(backend, *clustered_qkv(backend.device))


def test_layouts_and_a_gradient_change_no_bit(backend):
    tensors = clustered_qkv(backend.device, batch=2)
    tensors.append(torch.randn_like(tensors[0]))
    options = {"backend": backend.name, "deterministic": True}
    out, choice, gradients = differentiate_video(*tensors, **options)
    assert not choice.probe.requires_grad
    assert_same(out, bs.video_attention(*tensors[:3], GRID, 0.3, **options))
    views = [LAYOUTS["tokens-before-heads"](tensor) for tensor in tensors]
    assert_same(differentiate_video(*views, **options)[2], gradients)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(device, use_reentrant):
    def layer(qkv):
        return bs.video_attention(*qkv.unbind(), GRID, 0.3, deterministic=True)

    plain, checkpointed = (torch.stack(inputs).requires_grad_() for inputs in [clustered_qkv(device)] * 2)
    layer(plain).sum().backward()
    checkpoint(layer, checkpointed, use_reentrant=use_reentrant).sum().backward()
    assert_same(checkpointed.grad, plain.grad)


def test_autocast(device):
    inputs = clustered_qkv(device, torch.float32)
    d_out = torch.randn_like(inputs[0]).half()
    expected = differentiate_video(*(tensor.half() for tensor in inputs), d_out, deterministic=True)
    with torch.autocast(device, torch.float16):
        out, _, gradients = differentiate_video(*inputs, d_out, deterministic=True)
        assert_same((out, bs.video_attention(*inputs, GRID, 0.3)), (expected[0], expected[0]))
    assert_same(gradients, [gradient.float() for gradient in expected[2]])


def test_other_derivatives_are_refused():
    q, k, v = clustered_qkv("cpu", torch.float32)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        bs.video_attention(forward_ad.make_dual(q, v), k, v, GRID)
    with pytest.raises(ValueError, match="density requires a gradient"):
        bs.video_attention(q, k, v, GRID, torch.full((2,), 0.5, requires_grad=True))
    (dq,) = torch.autograd.grad(bs.video_attention(q.requires_grad_(), k, v, GRID, 0.3).sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        dq.sum().backward()
