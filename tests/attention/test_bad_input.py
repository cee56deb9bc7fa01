"""A bad argument raises at once, in one line with its name, the value seen and the value wanted."""

import math
import re

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import blocksieve as bs
from support.foreign import on_foreign_device
from support.problems import assert_same, random_qkv


def mask_of(q, *shape, block=(128, 128)):
    return bs.BlockMask.from_dense(q.new_ones(shape, dtype=torch.bool), block)


def lists_of(q, indices=(1, 1, 2, 3), counts=(1, 1, 2)):
    return q.new_zeros(indices, dtype=torch.int32), q.new_zeros(counts, dtype=torch.int32)


def wide(q):
    return q.new_zeros(1, 1, 1, 257)


def too_long(k):
    return k[:, :, :1].expand(-1, -1, 2**24 + 1, -1)


def integers(q, *values):
    return q.new_tensor(values, dtype=torch.int32)


def streamed(qkv, *fields):
    return bs.attention(*qkv, streaming=bs.Streaming(*fields))


def dropping(qkv, *fields):
    return bs.attention(*qkv, dropout=bs.Dropout(*fields))


def sloped(qkv, *shape, dtype=torch.float32):
    return bs.attention(*qkv, alibi_slopes=qkv[0].detach().new_ones(shape, dtype=dtype))


def packed(qkv, **changes):
    """A good call of varlen_attention on sequences of 80 and 120 tokens, but for these changes."""
    arguments = {name: tensor[0].transpose(0, 1) for name, tensor in zip("qkv", qkv)}
    starts = integers(qkv[0], 0, 80, 200)
    arguments.update(cu_seqlens_q=starts, cu_seqlens_k=starts, max_seqlen_q=120, max_seqlen_k=120)
    return bs.varlen_attention(**{**arguments, **changes})


# Each is called with bfloat16 q, k and v of shape [2, 4, 200, 64].
BAD_VALUES = {
    "dropout is 1.0, expected at least 0 and less than 1": lambda *qkv: bs.attention(*qkv, dropout=1),
    "dropout is nan, expected at least 0": lambda *qkv: packed(qkv, dropout=math.nan),
    "dropout is -0.1, expected at least 0": lambda *qkv: dropping(qkv, -0.1),
    "the factor of dropout is 0.0, expected a positive finite number": lambda *qkv: dropping(qkv, 0.5, 1, 0),
    f"the seed of dropout is {2**64}, expected an integer of 64 bits": lambda *qkv: dropping(qkv, 0.5, 2**64),
    "the seed of dropout has shape [2], expected [1]": lambda *qkv: dropping(qkv, 0.5, integers(qkv[0], 1, 2).long()),
    "alibi_slopes has shape [3], expected [4] or [batch or 1, 4]": lambda *qkv: sloped(qkv, 3),
    "alibi_slopes has shape [3, 4], expected [2, 4]": lambda *qkv: sloped(qkv, 3, 4),
    "q has shape [4, 200, 64], expected [batch, heads, q_tokens, dim]": lambda q, k, v: bs.attention(q[0], k, v),
    "v has shape [1, 2, 4, 200, 64], expected [batch, kv_heads,": lambda q, k, v: bs.attention(q, k, v[None]),
    "k has shape [1, 4, 200, 64], expected [2, 4, 200, 64]": lambda q, k, v: bs.attention(q, k[:1], v[:1]),
    "k has shape [2, 4, 200, 32], expected [2, 4, 200, 64]": lambda q, k, v: bs.select(q, k[..., :32]),
    "v has shape [2, 4, 199, 64], expected [2, 4, 200, 64]": lambda q, k, v: bs.attention(q, k, v[:, :, 1:]),
    "v has shape [2, 4, 200, 32], expected [2, 4, 200, 64]": lambda q, k, v: bs.attention(q, k, v[..., :32]),
    "k has 3 heads, expected a divisor of the 4 heads of q": lambda q, k, v: bs.attention(q, k[:, :3], v[:, :3]),
    "k has 0 heads, expected a divisor of the 4 heads of q": lambda q, k, v: bs.select(q, k[:, :0]),
    "q has head size 0, expected 1 to 256": lambda q, k, v: bs.attention(q[..., :0], k[..., :0], v[..., :0]),
    "q has head size 257, expected 1 to 256": lambda q, k, v: bs.attention(*[wide(q)] * 3),
    "k has 16777217 tokens, expected at most 16777216": lambda q, k, v: bs.attention(q, too_long(k), too_long(v)),
    "q has 16777217 tokens, expected at most 16777216": lambda q, k, v: bs.attention(too_long(q), k, v),
    "k is on meta, expected a device that holds values": lambda q, k, v: bs.attention(q, k.to("meta"), v),
    "mask has shape [1, 1, 2, 3], expected [1, 1, 2, 2]": lambda *qkv: bs.attention(*qkv, mask_of(qkv[0], 1, 1, 2, 3)),
    "mask has shape [3, 2, 2, 2], expected [2, 4, 2, 2]": lambda *qkv: bs.attention(*qkv, mask_of(qkv[0], 3, 2, 2, 2)),
    "mask has shape [1, 1, 0, 0], expected [1, 1, 2, 2]": lambda *qkv: bs.attention(*qkv, mask_of(qkv[0], 1, 1, 0, 0)),
    "scale is nan, expected a finite number": lambda *qkv: bs.attention(*qkv, scale=math.nan),
    "scale is inf, expected a finite number": lambda q, k, v: bs.select(q, k, scale=math.inf),
    "scale is beyond the range of a float, expected a finite": lambda *qkv: bs.attention(*qkv, scale=10**400),
    "top_p is beyond the range of a float, expected a finite": lambda q, k, v: bs.select(q, k, top_p=-(10**400)),
    "v has its negative bit set, expected a plain tensor": lambda q, k, v: bs.attention(q, k, torch._neg_view(v)),
    "k has its negative bit set, expected a plain tensor": lambda q, k, v: bs.select(q, torch._neg_view(k)),
    "key_lengths has shape [3], expected [2]": lambda *qkv: bs.attention(*qkv, key_lengths=[1, 2, 3]),
    "key_lengths[1] is 201, expected 0 to 200": lambda *qkv: bs.attention(*qkv, key_lengths=[0, 201]),
    "precision is 'half', expected 'full' or '8bit'": lambda *qkv: bs.attention(*qkv, precision="half"),
    "backend is 'tpu', expected one of this build's": lambda *qkv: bs.attention(*qkv, backend="tpu"),
    "density is 0, expected a value in (0, 1]": lambda q, k, v: bs.select(q, k, density=0),
    "density is 15, expected a value in (0, 1]": lambda q, k, v: bs.select(q, k, density=15),
    "density is nan, expected a value in (0, 1]": lambda q, k, v: bs.select(q, k, density=math.nan),
    "top_p is -0.5, expected a value in (0, 1]": lambda q, k, v: bs.select(q, k, top_p=-0.5),
    "density is 0.1 and top_p is 0.9, expected only one": lambda q, k, v: bs.select(q, k, density=0.1, top_p=0.9),
    "block is [128, 96], expected multiples of 64": lambda q, k, v: bs.select(q, k, block=(128, 96)),
    "a side of block is 0, expected 64 to": lambda q, k, v: mask_of(q, 1, 1, 2, 2, block=(0, 64)),
    "blocks has shape [2, 2], expected [batch or 1, heads or 1,": lambda q, k, v: mask_of(q, 2, 2),
    "kv_blocks is -1, expected 0 to": lambda q, k, v: bs.BlockMask.from_indices(*lists_of(q), -1),
    "counts has shape [1, 1, 3], expected [1, 1, 2]": (
        lambda q, k, v: bs.BlockMask.from_indices(*lists_of(q, counts=(1, 1, 3)), 4)
    ),
    "q has shape [64], expected [batch, heads, q_tokens, dim]": lambda q, k, v: bs.backends(q[0, 0, 0]),
    "q has head size 257, expected 1 to": lambda q, k, v: bs.backends(wide(q)),
    "the left side of window is -1, expected 0 or more, or None": lambda *qkv: bs.attention(*qkv, window=(-1, 0)),
    "the right side of window is -5, expected 0 or more, or None": lambda *qkv: packed(qkv, window=(None, -5)),
    "sink is -1, expected 0 or more": lambda *qkv: streamed(qkv, -1, 1),
    "local[2] is -3, expected 0 or more": lambda *qkv: streamed(qkv, 1, [1, 2, -3, 4]),
    "sink has shape [1], expected [4] (heads)": lambda *qkv: streamed(qkv, [1], 1),
    "local has shape [2], expected [4] (heads)": lambda *qkv: streamed(qkv, 1, integers(qkv[0], 1, 2)),
    "sink has shape [], expected [heads]": lambda *qkv: streamed(qkv, integers(qkv[0], 1)[0], 1),
    "the block of streaming is [64, 100], expected multiples of 64": lambda *qkv: streamed(qkv, 1, 1, (64, 100)),
    "a side of the block of streaming is 0, expected 64 to": lambda *qkv: streamed(qkv, 1, 1, (0, 0)),
    "q has shape [2, 4, 200, 64], expected [total_q, heads, dim]": lambda *qkv: packed(qkv, q=qkv[0]),
    "k has shape [4, 200, 32], expected [4, 200, 64] (total_k,": lambda *qkv: packed(qkv, k=qkv[1][0, ..., :32]),
    "v has shape [4, 200, 64], expected [200, 4, 64] (total_k,": lambda *qkv: packed(qkv, v=qkv[2][0]),
    "cu_seqlens_q has shape [0], expected [1]": lambda *qkv: packed(qkv, cu_seqlens_q=integers(qkv[0])),
    "cu_seqlens_k has shape [2], expected [3]": lambda *qkv: packed(qkv, cu_seqlens_k=integers(qkv[0], 0, 100)),
    "cu_seqlens_q has shape [1, 2], expected [sequences + 1]": (
        lambda *qkv: packed(qkv, cu_seqlens_q=integers(qkv[0], 0, 100)[None])
    ),
    "max_seqlen_q is -1, expected 0 to 16777216": lambda *qkv: packed(qkv, max_seqlen_q=-1),
    "max_seqlen_k is 16777217, expected 0 to 16777216": lambda *qkv: packed(qkv, max_seqlen_k=2**24 + 1),
    f"max_seqlen_k is {2**70}, expected 0 to 16777216": lambda *qkv: packed(qkv, max_seqlen_k=2**70),
    "mask has shape [3, 1, 2, 2], expected [2, 1, 1, 1]": lambda *qkv: packed(qkv, mask=mask_of(qkv[0], 3, 1, 2, 2)),
    "key_lengths has shape [1], expected [2]": lambda *qkv: packed(qkv, key_lengths=[5]),
}
BAD_TYPES = {
    "dropout is None, expected a probability or a Dropout": lambda *qkv: bs.attention(*qkv, dropout=None),
    "the seed of dropout is 1.5, expected an integer": lambda *qkv: dropping(qkv, 0.5, 1.5),
    "the seed of dropout is int32, expected int64": lambda *qkv: dropping(qkv, 0.5, integers(qkv[0], 1)),
    "alibi_slopes is bfloat16, expected float32": lambda *qkv: sloped(qkv, 4, dtype=torch.bfloat16),
    "alibi_slopes is a list, expected a float32 array": lambda *qkv: bs.attention(*qkv, alibi_slopes=[1.0] * 4),
    "align_to_lengths is None, expected True or False": lambda *qkv: bs.attention(*qkv, align_to_lengths=None),
    "q is a list, expected a torch tensor, a NumPy array or a CuPy array": lambda q, k, v: bs.attention([1.0], k, v),
    "v is a NoneType, expected a torch tensor": lambda q, k, v: bs.attention(q, k, None),
    "q is torch.float64, expected bfloat16 or float16 or float32": lambda q, k, v: bs.attention(q.double(), k, v),
    "q is int32, expected bfloat16 or float16 or float32": lambda q, k, v: bs.select(q.int(), k.int()),
    "k is float16, expected bfloat16 like q": lambda q, k, v: bs.attention(q, k.half(), v),
    "v is a sparse or nested tensor, expected a strided one": lambda q, k, v: bs.attention(q, k, v.cpu().to_sparse()),
    "mask is a Tensor, expected a BlockMask": lambda q, k, v: bs.attention(q, k, v, q.cpu() > 0),
    "mask is an int, expected a BlockMask": lambda *qkv: bs.attention(*qkv, 1),
    "key_lengths is an int, expected a list of integers, a torch": lambda *qkv: bs.attention(*qkv, key_lengths=5),
    "causal is 'no', expected True or False": lambda *qkv: bs.attention(*qkv, causal="no"),
    "return_lse is 'no', expected True or False": lambda *qkv: bs.attention(*qkv, return_lse="no"),
    "scale is '0.1', expected a number": lambda *qkv: bs.attention(*qkv, scale="0.1"),
    "backend is 90, expected a name or None": lambda *qkv: bs.attention(*qkv, backend=90),
    "key_lengths[0] is 1.5, expected an integer": lambda *qkv: bs.attention(*qkv, key_lengths=[1.5, 2]),
    "key_lengths is bfloat16, expected int32 or int64": lambda q, k, v: bs.select(q, k, key_lengths=q[:, 0, 0, 0]),
    "density is True, expected a number": lambda q, k, v: bs.select(q, k, density=True),
    "block is 128, expected a pair (queries, keys)": lambda q, k, v: bs.select(q, k, block=128),
    "blocks is bfloat16, expected bool": lambda q, k, v: bs.BlockMask.from_dense(q),
    "blocks is torch.uint8, expected bool": lambda q, k, v: bs.BlockMask.from_dense((q > 0).byte()),
    "indices is bfloat16, expected int32 or int64": lambda q, k, v: bs.BlockMask.from_indices(q, q[..., 0].int(), 4),
    "q is torch.float64, expected bfloat16": lambda q, k, v: bs.backends(q.double()),
    "window is 5, expected a pair (left, right)": lambda *qkv: bs.attention(*qkv, window=5),
    "window is (1, 2, 3), expected a pair (left, right)": lambda *qkv: bs.attention(*qkv, window=(1, 2, 3)),
    "the left side of window is 1.5, expected an integer": lambda *qkv: bs.attention(*qkv, window=(1.5, 0)),
    "the right side of window is True, expected an integer": lambda *qkv: bs.attention(*qkv, window=(0, True)),
    "streaming is a tuple, expected a Streaming or None": lambda *qkv: bs.attention(*qkv, streaming=(1, 2)),
    "sink is None, expected an integer, or one for each head": lambda *qkv: streamed(qkv, None, 1),
    "local[0] is '1', expected an integer": lambda *qkv: streamed(qkv, 1, ["1"] * 4),
    "local is bfloat16, expected int32 or int64": lambda *qkv: streamed(qkv, 1, qkv[0][0, :, 0, 0]),
    "sink is torch.int16, expected int32 or int64": lambda *qkv: streamed(qkv, qkv[0][0, :, 0, 0].short(), 1),
    "the block of streaming is 128, expected a pair": lambda *qkv: streamed(qkv, 1, 1, 128),
    "deterministic is 'yes', expected True or False": lambda *qkv: bs.attention(*qkv, deterministic="yes"),
    "k is a list, expected a torch tensor": lambda *qkv: packed(qkv, k=[1.0]),
    "cu_seqlens_q is a list, expected a torch tensor": lambda *qkv: packed(qkv, cu_seqlens_q=[0, 80, 200]),
    "cu_seqlens_q is a NoneType, expected a torch tensor": lambda *qkv: packed(qkv, cu_seqlens_q=None),
    "cu_seqlens_k is bfloat16, expected int32 or int64": lambda *qkv: packed(qkv, cu_seqlens_k=qkv[0][0, 0, 0, :3]),
    "max_seqlen_q is 120.0, expected an integer": lambda *qkv: packed(qkv, max_seqlen_q=120.0),
    "max_seqlen_k is None, expected an integer": lambda *qkv: packed(qkv, max_seqlen_k=None),
    "return_lse is None, expected True or False": lambda *qkv: packed(qkv, return_lse=None),
}
# On a GPU these are found only under BLOCKSIEVE_CHECK=1.
BAD_CONTENTS = {
    "key_lengths[1] is -1, expected 0 to 200": lambda q, k, v: bs.select(q, k, key_lengths=integers(q, 5, -1)),
    "key_lengths[0] is 81, expected 0 to 80": lambda *qkv: packed(qkv, key_lengths=[81, 0]),
    "sink[3] is -1, expected 0 or more": lambda *qkv: streamed(qkv, integers(qkv[0], 0, 0, 0, -1), 1),
    "cu_seqlens_q[2] is 70, expected 80 to 200": lambda *qkv: packed(qkv, cu_seqlens_q=integers(qkv[0], 0, 80, 70)),
    "cu_seqlens_k[2] is 201, expected 90 to 200": lambda *qkv: packed(qkv, cu_seqlens_k=integers(qkv[0], 0, 90, 201)),
    "cu_seqlens_q gives sequence 1 a length of 120, expected at most max_seqlen_q, 119": (
        lambda *qkv: packed(qkv, max_seqlen_q=119)
    ),
    "counts[0, 0, 0] is 4, expected 0 to 3": (
        lambda q, k, v: bs.BlockMask.from_indices(lists_of(q)[0], lists_of(q)[1] + 4, 4)
    ),
}
REFUSALS = {**BAD_VALUES, **BAD_TYPES, **BAD_CONTENTS}


def check_refusal(message, inputs, monkeypatch):
    if message in BAD_CONTENTS:
        monkeypatch.setenv("BLOCKSIEVE_CHECK", "1")
    with pytest.raises(TypeError if message in BAD_TYPES else ValueError, match="^" + re.escape(message)) as refusal:
        REFUSALS[message](*inputs)
    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_its_cause_and_does_no_harm(device, message, monkeypatch):
    inputs = random_qkv(device, batch=2, heads=4, queries=200)
    before = bs.attention(*inputs)
    check_refusal(message, inputs, monkeypatch)
    assert_same(bs.attention(*inputs), before)


@pytest.mark.parametrize("message", REFUSALS)
def test_a_device_without_native_code_refuses_alike(message, monkeypatch):
    check_refusal(message, map(on_foreign_device, random_qkv("cpu", batch=2, heads=4, queries=200)), monkeypatch)


@pytest.mark.parametrize("message", REFUSALS)
def test_inputs_that_require_grad_are_refused_alike(message, monkeypatch):
    inputs = [tensor.requires_grad_() for tensor in random_qkv("cpu", batch=2, heads=4, queries=200)]
    check_refusal(message, inputs, monkeypatch)


def test_reaches_of_any_size_and_integer_type_are_taken():
    inputs = random_qkv("cpu")
    expected = bs.attention(*inputs)
    assert_same(bs.attention(*inputs, window=[10**30, np.int32(300)]), expected)
    assert_same(bs.attention(*inputs, streaming=bs.Streaming(np.int64(0), (10**30, 300))), expected)


def test_too_many_tokens_are_refused_before_the_result_is_allocated():
    q = np.broadcast_to(np.float32(0), (1, 1024, 2**36, 64))
    with pytest.raises(ValueError, match=f"q has {2**36} tokens, expected at most"):
        bs.attention(q, q, q)
    with pytest.raises(ValueError, match=f"q has {2**36} tokens, expected at most"):
        bs.select(q, q)


def test_numpy_arrays_that_c_cannot_read():
    q = np.zeros((1, 1, 4, 8), np.float32)
    with pytest.raises(TypeError, match="q is float64, expected bfloat16"):
        bs.attention(*[q.astype(np.float64)] * 3)
    with pytest.raises(TypeError, match=r"k is .f4, expected bfloat16"):
        bs.attention(q, q.astype(q.dtype.newbyteorder()), q)
    with pytest.raises(ValueError, match="v is not aligned to its 4-byte elements"):
        bs.attention(q, q, np.zeros(q.nbytes + 1, np.uint8)[1:].view(np.float32).reshape(q.shape))
    with pytest.raises(ValueError, match=r"v has strides of \(.*\) bytes, expected whole 4-byte elements"):
        bs.attention(q, q, np.zeros(q.shape, "f4, u1")["f0"])


@pytest.mark.gpu
def test_arguments_on_different_devices():
    q, k, v = random_qkv("cuda")
    for name, call in {
        "k": lambda: bs.attention(q, k.cpu(), v),
        "v": lambda: bs.attention(q, k, v.cpu()),
        "mask": lambda: bs.attention(q, k, v, bs.select(q.cpu(), k.cpu())),
        "key_lengths": lambda: bs.select(q, k, key_lengths=torch.tensor([5])),
        "sink": lambda: streamed((q, k, v), torch.tensor([1, 1]), 1),
        "the seed of dropout": lambda: dropping((q, k, v), 0.5, torch.tensor([1])),
        "alibi_slopes": lambda: bs.attention(q, k, v, alibi_slopes=torch.ones(2)),
        "cu_seqlens_k": lambda: packed((q, k, v), cu_seqlens_k=torch.tensor([0, 80, 200])),
        "counts": lambda: bs.BlockMask.from_indices(lists_of(q)[0], lists_of(q.cpu())[1], 4),
    }.items():
        with pytest.raises(ValueError, match=f"^{name} is on cpu, expected cuda:0 like"):
            call()
    with pytest.raises(ValueError, match="cpu: q is on cuda:0, expected cpu"):
        bs.attention(q, k, v, backend="cpu")
    with pytest.raises(ValueError, match=r"^v is on cpu, expected cuda:0 like q"):
        bs.attention(q, k, v.cpu(), backend="torch")


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
@pytest.mark.parametrize("name", ["key_lengths", "local"])
def test_a_list_is_refused_in_a_cuda_graph(name):
    q, k, v = random_qkv("cuda")
    options = {"key_lengths": [100]} if name == "key_lengths" else {"streaming": bs.Streaming(1, [5, 5])}
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(ValueError, match=f"{name} is a list"):
        bs.attention(q, k, v, **options)


@pytest.mark.parametrize("position", range(3), ids=["q", "k", "v"])
def test_a_tensor_among_numpy_arrays_does_not_detach_silently(position):
    tensors = random_qkv("cpu", torch.float32)
    inputs = [tensor.numpy() for tensor in tensors]
    inputs[position] = tensors[position].requires_grad_()
    with pytest.raises(TypeError, match="is not a torch tensor, which is all that torch can trace or differentiate"):
        bs.attention(*inputs)


@pytest.mark.parametrize("name", "qkv")
def test_no_tangent_is_dropped_silently(device, name):
    inputs = dict(zip("qkv", random_qkv(device)))
    expected = bs.attention(**inputs)
    with forward_ad.dual_level(), torch.no_grad():
        dual = forward_ad.make_dual(inputs[name], torch.ones_like(inputs[name]))
        with pytest.raises(NotImplementedError, match=f"no forward-mode derivative, and {name} has a tangent"):
            bs.attention(**{**inputs, name: dual})
        assert_same(bs.attention(**{**inputs, name: dual.detach()}), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("setting", ["98", "-1", "99 KiB", "9" * 20])
def test_a_bad_limit_on_shared_memory_is_refused(monkeypatch, setting):
    monkeypatch.setenv("BLOCKSIEVE_SHARED_KIB", setting)
    with pytest.raises(ValueError, match=f"BLOCKSIEVE_SHARED_KIB is '{setting}', expected an integer of at least 99"):
        bs.attention(*random_qkv("cuda"), backend="sm80")
