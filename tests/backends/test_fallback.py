"""Tensors that native code declines go to the back end `torch`, with one warning for each reason."""

import gc
import pickle
import weakref
from types import SimpleNamespace

import pytest
import torch

import blocksieve as bs
from blocksieve import _dispatch
from blocksieve._abi import header, library
from blocksieve._abi.errors import UnsupportedError
from blocksieve._backends.native import support
from blocksieve.arrays import torch_kind
from support.checkout import run_python
from support.fallback_warnings import FALLING, warnings_of
from support.foreign import on_foreign_device
from support.problems import assert_same, random_blocks, random_qkv


@pytest.fixture(autouse=True)
def _nothing_warned(monkeypatch):
    monkeypatch.setattr(_dispatch, "_warned", set())


def decline(monkeypatch, reason, objections=None):
    """Has native code refuse every call, as it does on an old GPU."""

    def refuse(*arguments):
        raise UnsupportedError(reason, objections)

    monkeypatch.setattr(_dispatch, "_NATIVE", SimpleNamespace(attention=refuse, attention_backward=refuse))


def both_passes(q, k, v, *mask, attention=bs.attention, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out = attention(*leaves, *mask, causal=True, deterministic=True, **options)
    return [tensor.cpu() for tensor in (out, *torch.autograd.grad(out, leaves, q))]


def check_every_function(tensors, move, reason):
    """`move` puts a tensor where native code declines it, for this reason."""
    q, k, v = map(move, tensors)
    blocks = random_blocks(*tensors[:2], (128, 64))
    lists = blocks.int().argsort(dim=3, descending=True), blocks.sum(3)
    assert bs.backends(q) == ["torch"]
    masks = bs.BlockMask.from_dense(move(blocks), (128, 64)), bs.BlockMask.from_indices(*map(move, lists), 5, (128, 64))
    for mask in masks:
        assert mask.to_dense().device == q.device
        assert_same(mask.to_dense().cpu(), blocks)
        assert mask.density() == blocks.double().mean().item()
    chosen = bs.select(q, k, 0.4, spread=False, key_lengths=[200])
    assert_same(chosen.to_dense().cpu(), bs.select(*tensors[:2], 0.4, spread=False, key_lengths=[200]).to_dense())
    with pytest.warns(UserWarning, match=f"{FALLING}.*{reason}"):
        results = both_passes(q, k, v, chosen)
    assert_same(results, both_passes(q, k, v, chosen, backend="torch"))
    return results


def test_a_device_without_native_code():
    tensors = random_qkv("cpu", torch.float32)
    results = check_every_function(tensors, on_foreign_device, "native code needs the CPU or an NVIDIA GPU")
    native = both_passes(*tensors, bs.select(*tensors[:2], 0.4, spread=False, key_lengths=[200]))
    torch.testing.assert_close(results, native, rtol=0, atol=1e-4)


@pytest.mark.gpu
def test_float32_on_a_gpu():
    check_every_function(random_qkv("cpu", torch.float32), torch.Tensor.cuda, "q is float32")


@pytest.mark.gpu
def test_a_rocm_gpu_is_not_taken_for_an_nvidia_one(monkeypatch):
    monkeypatch.setattr(torch_kind, "_CUDA_IS_NVIDIA", False)
    check_every_function(random_qkv("cpu", torch.float16), torch.Tensor.cuda, "q is on a ROCm GPU")


def test_each_reason_warns_once(monkeypatch):
    inputs = [on_foreign_device(tensor) for tensor in random_qkv("cpu")]
    assert len(warnings_of(lambda: [both_passes(*inputs) for _ in range(2)])) == 1
    for reason in "the GPU is too old", "the driver is too old":
        decline(monkeypatch, reason)
        (message,) = warnings_of(lambda: [both_passes(*inputs) for _ in range(2)])
        assert reason in message


def test_the_warning_is_made_of_the_objections(monkeypatch):
    decline(monkeypatch, "words that may change", {"first": "too old", "second": "too wide"})
    (message,) = warnings_of(lambda: both_passes(*random_qkv("cpu")))
    assert f"{FALLING} no native back end can run this (first: too old; second: too wide);" in message


def test_a_refusal_holds_each_objection():
    refusal = support.refusal(header.DTYPES["float32"], header.CPU, 64, eight_bit=True)
    assert list(refusal.objections) == list(library.BACKENDS)
    assert refusal.objections["cpu"] == "it has no 8-bit kernel"
    assert pickle.loads(pickle.dumps(refusal)).objections == refusal.objections


def test_falling_back_keeps_no_tensor_alive(monkeypatch):
    """An exception that a frame holds on to would keep that frame's tensors until the next collection."""
    decline(monkeypatch, "the GPU is too old")
    q, k, v = random_qkv("cpu")
    warnings_of(lambda: bs.attention(k, k, v))  # The first call imports, which may hold frames too.
    held = weakref.ref(q)
    gc.disable()
    try:
        bs.attention(q, k, v)
        del q
        assert held() is None
    finally:
        gc.enable()


def test_asking_for_it_does_not_warn():
    assert warnings_of(lambda: both_passes(*map(on_foreign_device, random_qkv("cpu")), backend="torch")) == []


def test_a_native_back_end_that_is_asked_for_is_never_replaced():
    with pytest.raises(ValueError, match="native code needs the CPU or an NVIDIA GPU"):
        bs.attention(*map(on_foreign_device, random_qkv("cpu")), backend="cpu")


def test_arrays_of_other_kinds_keep_the_native_refusal(monkeypatch):
    decline(monkeypatch, "the GPU is too old")
    with pytest.raises(ValueError, match="the GPU is too old"):
        bs.attention(*(tensor.numpy() for tensor in random_qkv("cpu", torch.float32)))


def test_a_compiled_graph_falls_back_as_it_runs(monkeypatch):
    inputs = random_qkv("cpu")
    expected = both_passes(*inputs, backend="torch")
    decline(monkeypatch, "the GPU is too old")
    torch.compiler.reset()
    with pytest.warns(UserWarning, match=f"{FALLING} the GPU is too old"):
        results = both_passes(*inputs, attention=torch.compile(bs.attention, fullgraph=True, backend="aot_eager"))
    assert_same(results, expected)


@pytest.mark.gpu
def test_a_driver_that_cannot_compile_the_kernels():
    """The driver is told to compile no PTX, which only a build without machine code for this GPU needs."""
    program = """
import os, sys, warnings
os.environ.update(CUDA_DISABLE_PTX_JIT="1", CUDA_CACHE_DISABLE="1")
import torch
import blocksieve as bs

q, k, v = torch.randn(3, 1, 2, 300, 64, dtype=torch.float16, device="cuda")
if bs.backends(q) != ["torch"]:
    sys.exit(print("native"))
with warnings.catch_warnings(record=True) as caught:
    mask = bs.BlockMask.from_dense(bs.select(q, k, 1).to_dense(), (128, 64))
    outs = bs.attention(q, k, v, mask), bs.video_attention(q, k, v, (3, 10, 10), 1)
for out in outs:
    torch.testing.assert_close(out, torch.nn.functional.scaled_dot_product_attention(q, k, v), rtol=0, atol=2e-3)
print(*(warning.message for warning in caught))
"""
    printed = run_python("-c", program)
    if printed == "native\n":
        pytest.skip("needs a build with no machine code for this GPU, such as one for 8.0 alone on Hopper")
    assert FALLING in printed
    assert "the driver cannot compile or load this build's kernels" in printed
