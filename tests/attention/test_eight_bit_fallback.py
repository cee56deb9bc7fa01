"""A call that cannot run in 8 bits gives the result of full precision, and says why once."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import blocksieve as bs
from blocksieve import _dispatch
from blocksieve._abi import library
from blocksieve._abi.errors import UnsupportedError
from blocksieve._api.staged_video import Staged
from support.fallback_warnings import warnings_of
from support.problems import assert_same, random_qkv, random_slopes

GRID = 2, 10, 15


@pytest.fixture(autouse=True)
def _nothing_warned(monkeypatch):
    monkeypatch.setattr(_dispatch, "_warned", set())


def packed(q, k, v, **options):
    starts = torch.tensor([0, 100, 300], device=q.device)
    return bs.varlen_attention(*(x[0].transpose(0, 1) for x in (q, k, v)), starts, starts, 200, 200, **options)


def video(q, k, v, **options):
    return bs.video_attention(q, k, v, GRID, 0.4, **options)


each_function = pytest.mark.parametrize("function", [bs.attention, packed, video], ids=lambda each: each.__name__)


def check_falls_back(reason, function, *inputs, **options):
    results = []
    (message,) = warnings_of(lambda: results.extend(function(*inputs, precision="8bit", **options) for _ in range(2)))
    assert message.startswith("blocksieve is computing in full precision because")
    assert reason in message
    assert_same(results, [function(*inputs, **options)] * 2)


@each_function
@pytest.mark.parametrize(
    ("name", "reason"), [(None, "cpu: it has no 8-bit"), ("cpu", "(cpu: it has no 8-bit"), ("torch", "'torch' has no")]
)
def test_back_ends_with_no_such_kernel(function, name, reason):
    check_falls_back(reason, function, *random_qkv("cpu"), backend=name)


def test_numpy_arrays():
    check_falls_back("no 8-bit kernel", bs.attention, *(x.numpy() for x in random_qkv("cpu", torch.float32)))


@pytest.mark.gpu
def test_what_no_gpu_kernel_has():
    check_falls_back("head size over 128", bs.attention, *random_qkv("cuda", dim=160))
    q, k, v = random_qkv("cuda")
    for options in {"dropout": bs.Dropout(0.2, seed=1)}, {"alibi_slopes": random_slopes(q, 2)}:
        _dispatch._warned.clear()
        check_falls_back("dropout or ALiBi", bs.attention, q, k, v, **options)


def with_gradients(function):
    def both_passes(q, k, v, **options):
        leaves = [q, k, v.detach().requires_grad_()]
        out = function(*leaves, deterministic=True, **options)
        return out.detach(), *torch.autograd.grad(out, leaves[2], out.detach())

    return both_passes


@each_function
def test_inputs_that_need_gradients(device, function):
    check_falls_back("requires a gradient", with_gradients(function), *random_qkv(device))


def test_no_grad_lets_such_inputs_through():
    with torch.no_grad():
        check_falls_back("no 8-bit kernel", bs.attention, *(x.requires_grad_() for x in random_qkv("cpu")))


@pytest.mark.parametrize("function", [bs.attention, video], ids=lambda each: each.__name__)
def test_compiled_calls(function):
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    check_falls_back("no 8-bit kernel", compiled, *random_qkv("cpu"))
    check_falls_back("requires a gradient", with_gradients(compiled), *random_qkv("cpu"))


def test_a_graph_that_was_traced_in_8_bits_has_no_gradient():
    inputs = random_qkv("cpu")
    with pytest.warns(UserWarning, match="full precision"):
        graph = make_fx(lambda *qkv: bs.attention(*qkv, precision="8bit"))(*inputs)
    out = graph(*(tensor.requires_grad_() for tensor in inputs))
    with pytest.raises(NotImplementedError, match="traced in 8 bits"):
        out.sum().backward()


def test_a_call_that_fails_does_not_warn():
    def fail():
        with pytest.raises(UnsupportedError, match="the tensors are on the CPU"):
            bs.attention(*random_qkv("cpu"), precision="8bit", backend="sm80")

    if "sm80" not in library.BACKENDS:
        pytest.skip("needs a build with CUDA")
    assert warnings_of(fail) == []


def test_stages_that_are_timed_never_fall_back():
    with pytest.raises(UnsupportedError, match="no 8-bit kernel"):
        Staged(*random_qkv("cpu"), GRID, 0.4, precision="8bit")
