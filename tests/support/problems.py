"""Random inputs, and one call of a back end checked against the reference.

Values are drawn on the CPU, so that every device is given the same ones, unless there are too many for that.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import os

import ml_dtypes
import pytest
import torch

import blocksieve as bs
from formulas.attention import Packing, assert_accurate, assert_accurate_gradients
from support.backend_table import BACKENDS

TUNED_BLOCKS = [(128, 128), (128, 64), (64, 64)]
LARGEST_CPU_DRAW = 2**20

each_tuned_block = pytest.mark.parametrize("block", TUNED_BLOCKS, ids=str)
each_tile_height = pytest.mark.parametrize("block", [(128, 64), (64, 64)], ids=str)
each_tuned_dim = pytest.mark.parametrize("dim", [64, 128])
full_and_causal = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
each_index_type = pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=["int32", "int64"])


def each_of(backends):
    """For a test that takes `backend`, and suits only some."""
    cases = [pytest.param(one, id=one.label, marks=[pytest.mark.gpu] * (one.device == "cuda")) for one in backends]
    return pytest.mark.parametrize("backend", cases)


each_native_backend = each_of(backend for backend in BACKENDS if backend.name != "torch")
# The back end torch waits for the GPU.
each_native_gpu_backend = each_of(one for one in BACKENDS if one.name != "torch" and one.device == "cuda")


def random_values(shape, dtype, device):
    return torch.randn(shape, device="cpu" if math.prod(shape) <= LARGEST_CPU_DRAW else device).to(dtype).to(device)


def random_qkv(device, dtype=torch.bfloat16, *, batch=1, heads=2, kv_heads=None, queries=300, keys=None, dim=64):
    kv_shape = (batch, heads if kv_heads is None else kv_heads, queries if keys is None else keys, dim)
    return [random_values(shape, dtype, device) for shape in ((batch, heads, queries, dim), kv_shape, kv_shape)]


def random_slopes(q, *shape):
    """Over the range that models use."""
    return (2 ** (-1 - 7 * torch.rand(shape))).to(q.device)


def mask_shape(q, k, block):
    return (*q.shape[:2], math.ceil(q.shape[2] / block[0]), math.ceil(k.shape[2] / block[1]))


def random_blocks(q, k, block, density=0.5):
    return (torch.rand(mask_shape(q, k, block)) < density).to(q.device)


def blocks_with_counts(q, k, block, counts):
    """Each row keeps a number of blocks drawn from `counts`, at random places."""
    shape = mask_shape(q, k, block)
    row_counts = torch.tensor(counts)[torch.randint(len(counts), (*shape[:3], 1))]
    return (torch.rand(shape).argsort(3) < row_counts).to(q.device)


def three_blocks(count, device):
    """Which blocks of 128 are the first, the middle and the last of `count` tokens, and the tokens of those."""
    is_used = torch.zeros(math.ceil(count / 128), dtype=torch.bool, device=device)
    is_used[[0, len(is_used) // 2, -1]] = True
    return is_used, is_used.repeat_interleave(128)[:count].nonzero()[:, 0]


def checkerboard(side, device):
    index = torch.arange(side, device=device)
    return ((index[:, None] + index) % 2 == 0)[None, None]


def random_packed(device, dtype, q_lengths, k_lengths=None, *, margins=(0, 0), index_type=torch.int32, **sizes):
    """q, k, v and their Packing. Tokens are outermost in memory. `margins` are tokens of NaN that no sequence owns."""
    lengths = q_lengths, q_lengths if k_lengths is None else k_lengths
    q_starts, k_starts = (list(itertools.accumulate(side, initial=margins[0])) for side in lengths)
    inputs = random_qkv(device, dtype, queries=q_starts[-1] + margins[1], keys=k_starts[-1] + margins[1], **sizes)
    for tensor, starts in zip(inputs, (q_starts, k_starts, k_starts)):
        tensor[:, :, : starts[0]] = tensor[:, :, starts[-1] :] = math.nan
    packing = Packing(
        *(torch.tensor(starts, dtype=index_type, device=device) for starts in (q_starts, k_starts)),
        *(max(side, default=0) for side in lengths),
    )
    return *(tensor.transpose(1, 2).contiguous().transpose(1, 2) for tensor in inputs), packing


def random_packed_blocks(q, packing, block, density=0.5):
    sides = math.ceil(packing.max_seqlen_q / block[0]), math.ceil(packing.max_seqlen_k / block[1])
    return (torch.rand(len(packing.cu_seqlens_q) - 1, q.shape[1], *sides) < density).to(q.device)


def hide_packed_past(key_lengths, packing, *tensors):
    """As hide_past, for packed sequences."""
    starts = packing.cu_seqlens_k.tolist()
    for tensor in tensors:
        for start, end, length in zip(starts, starts[1:], key_lengths):
            tensor[:, :, start + length : end] = math.nan
    return packing.cu_seqlens_k.new_tensor(key_lengths)


def hide_past(key_lengths, *tensors):
    """Fills the keys past each length with NaN, and gives the lengths as a tensor beside them."""
    for tensor in tensors:
        for batch, length in enumerate(key_lengths):
            tensor[batch, :, length:] = math.nan
    return torch.tensor(key_lengths, dtype=torch.int32, device=tensors[0].device)


def add_to_scores(q, k, by_key, by_query=1.0):
    """Overwrites the first channel, so that at the default scale it adds by_query * by_key to each score."""
    q[..., 0] = by_query
    k[..., 0] = (by_key * math.sqrt(q.shape[3])).to(k.device)


def soil_free_memory(q, *others):
    """The allocator is likely to hand these bytes out next, so an element that a kernel leaves unwritten is NaN."""
    like_lse = q.new_full(q.shape[:3], math.nan, dtype=torch.float32)
    return like_lse, *(torch.full_like(tensor, math.nan) for tensor in (q, *others))


@contextlib.contextmanager
def busy_side_stream(device):
    """Work that strays to another stream overtakes its own inputs."""
    if device == "cpu":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        yield
    torch.cuda.synchronize()


def to_numpy(tensor):
    if tensor.dtype == torch.bfloat16:
        return tensor.cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.cpu().numpy()


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def need_memory(device, gigabytes):
    if device == "cuda":
        total = torch.cuda.get_device_properties(0).total_memory
    else:
        total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else 0
    if total < gigabytes * 10**9:
        pytest.skip(f"needs {gigabytes} GB of {device} memory")


def attend(backend, q, k, v, blocks=None, block=(128, 128), packing=None, **options):
    """(out, lse). Packed sequences come and go with the reference's axes, [1, heads, tokens, dim]."""
    mask = None if blocks is None else bs.BlockMask.from_dense(blocks, block)
    if packing is None:
        return backend.attention(q, k, v, mask, return_lse=True, **options)
    inputs = (tensor.squeeze(0).transpose(0, 1) for tensor in (q, k, v))
    out, lse = backend.varlen_attention(*inputs, *packing, mask, return_lse=True, **options)
    return out.transpose(0, 1)[None], lse[None]


def select_on(backend, q, k, **options):
    """`select` has no argument that forces a back end."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        if backend.name == "torch":
            monkeypatch.setattr("blocksieve.arrays.torch_kind.TorchKind.needs_torch", lambda *_: True)
        return bs.select(q, k, **options)


def differentiate(backend, q, k, v, d_out, d_lse=None, *mask, **options):
    """(out, lse, dq, dk, dv). A result whose gradient is None is left out of the loss."""
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out, lse = attend(backend, *leaves, *mask, **options)
    results, d_results = zip(*(pair for pair in ((out, d_out), (lse, d_lse)) if pair[1] is not None))
    return out.detach(), lse.detach(), *torch.autograd.grad(results, leaves, d_results)


def random_d_results(q):
    """Gradients for out and lse."""
    return random_values(q.shape, q.dtype, q.device), random_values(q.shape[:3], torch.float32, q.device)


def check_gradients(backend, q, k, v, blocks=None, block=(128, 128), d_results=None, deterministic=False, **options):
    """Runs both passes, holds (out, lse, dq, dk, dv) to the accuracy rule, and gives them.

    `d_results` is (d_out, d_lse); by default the loss depends on out alone.
    """
    d_results = d_results or (random_values(q.shape, q.dtype, q.device), None)
    soil_free_memory(q, q, k, v)
    results = differentiate(backend, q, k, v, *d_results, blocks, block, deterministic=deterministic, **options)
    assert_accurate(results[0], q, k, v, lse=results[1], blocks=blocks, block=block, **options)
    assert_accurate_gradients(results[2:], q, k, v, *d_results, blocks=blocks, block=block, **options)
    return results


def check_attention(backend, q, k, v, blocks=None, block=(128, 128), rows=None, **options):
    """Runs the back end, holds out and lse to the accuracy rule, and gives them."""
    soil_free_memory(q)
    out, lse = attend(backend, q, k, v, blocks, block, **options)
    assert_accurate(out, q, k, v, lse=lse, rows=rows, blocks=blocks, block=block, **options)
    return out, lse


def assert_same(results, expected):
    """Equal bit for bit: tensors, or sequences of them."""
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
