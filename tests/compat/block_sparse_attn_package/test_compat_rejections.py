"""Bad input raises the interface's own exception types, and the message names the caller's argument."""

import math
import re

import pytest
import torch
from specification import Problem, int32, normal

import block_sparse_attn as package


def raises(error_type, message):
    return pytest.raises(error_type, check=lambda error: type(error) is error_type, match=f"^{re.escape(message)}")


def changed(arguments, changes):
    """A change is a new value, or a function of the old one."""
    return arguments | {name: new(arguments[name]) if callable(new) else new for name, new in changes.items()}


def each(*cases):
    return pytest.mark.parametrize(("error_type", "message", "changes"), cases, ids=[case[1] for case in cases])


def for_qkv(change):
    return dict.fromkeys("qkv", change)


def with_entry(index, value):
    return lambda tensor: tensor.index_fill(0, torch.tensor(index, device=tensor.device), value)


def strided(tensor):
    return tensor.repeat_interleave(2)[::2]


def too_wide(tensor):
    return tensor.repeat_interleave(9, -1)


LISTS = "cu_seqlens_q", "cu_seqlens_k", "head_mask_type", "streaming_info"
EXACT = {"exact_streaming": True, "is_causal": True}


@each(
    (AssertionError, "exact_streaming is set and is_causal is not", {"exact_streaming": True}),
    (AssertionError, "streaming_info is None", {**EXACT, "streaming_info": None}),
    (AssertionError, "base_blockmask has 8 planes", {"base_blockmask": lambda mask: mask.repeat(1, 4, 1, 1)}),
    (AssertionError, "n_block_dim is 96", {"n_block_dim": 96}),
    (RuntimeError, "q is torch.float32", for_qkv(torch.Tensor.float)),
    (RuntimeError, "v is torch.float16", {"v": torch.Tensor.half}),
    (RuntimeError, "q is of type NoneType", {"q": None}),
    (RuntimeError, "q has shape [1, 410, 6, 32]", {"q": lambda q: q[None]}),
    (RuntimeError, "k has head size 16", {"k": lambda k: k[..., :16]}),
    (RuntimeError, "v has shape [550, 6, 16]", {"v": lambda v: v[..., :16]}),
    (RuntimeError, "k has 4 heads", dict.fromkeys("kv", lambda k: k[:, :4])),
    (RuntimeError, "q has head size 288", for_qkv(too_wide)),
    *((RuntimeError, f"{name} is torch.int64", {name: torch.Tensor.long}) for name in LISTS),
    *((RuntimeError, f"{name} has stride 2", {name: strided}) for name in LISTS),
    *((RuntimeError, f"{name} has shape [1]", {name: lambda values: values[:1]}) for name in LISTS),
    *((RuntimeError, f"{name} is on meta", {name: lambda x: x.to("meta")}) for name in (*LISTS, "k", "base_blockmask")),
    (RuntimeError, "streaming_info has shape [6, 2]", {"streaming_info": lambda ranges: ranges.view(6, 2)}),
    (RuntimeError, "base_blockmask has shape [1, 2, 3, 4]", {"base_blockmask": lambda mask: mask[:1]}),
    (RuntimeError, "base_blockmask has shape [3, 2, 3, 3]", {"base_blockmask": lambda mask: mask[..., :3]}),
    (RuntimeError, "base_blockmask has shape [3, 2, 3, 4], expected [3, 2, 2, 4]", {"max_seqlen_q_": 256}),
    (RuntimeError, "max_seqlen_k_ is 400.0", {"max_seqlen_k_": 400.0}),
    (RuntimeError, "max_seqlen_q_ is -1", {"max_seqlen_q_": -1}),
    (RuntimeError, "p_dropout is 1.0", {"p_dropout": 1.0}),
    (RuntimeError, "p_dropout is nan", {"p_dropout": math.nan}),
    (RuntimeError, "softmax_scale is inf", {"softmax_scale": math.inf}),
    (RuntimeError, "softmax_scale is '1'", {"softmax_scale": "1"}),
)
def test_the_main_function(error_type, message, changes):
    with raises(error_type, message):
        package.block_sparse_attn_func(**changed(Problem("cpu").arguments(), changes))


@each(
    (AssertionError, "base_blockmask has 1 planes, expected 2", {"base_blockmask": lambda mask: mask[:, :1]}),
    (AssertionError, "base_blockmask has 6 planes, expected 2", {"base_blockmask": lambda x: x.repeat(1, 3, 1, 1)}),
    (RuntimeError, "head_mask_type[0] is 1, expected 0 or less", {"base_blockmask": None}),
    (RuntimeError, "head_mask_type[3] is -1, expected 0 or more", {"streaming_info": None}),
    (RuntimeError, "head_mask_type[4] is 3, expected at most 2", {"head_mask_type": with_entry(4, 3)}),
    (RuntimeError, "streaming_info[7] is -2", {"streaming_info": with_entry(7, -2)}),
    (RuntimeError, "cu_seqlens_k[3] is 551", {"cu_seqlens_k": with_entry(3, 551)}),
    (
        RuntimeError,
        "cu_seqlens_q gives sequence 2 a length of 260, expected at most max_seqlen_q_,",
        {"max_seqlen_q_": 259},
    ),
)
def test_values_are_checked_on_the_cpu_and_on_request(device, monkeypatch, error_type, message, changes):
    if device == "cuda":
        monkeypatch.setenv("BLOCKSIEVE_CHECK", "1")
    with raises(error_type, message):
        package.block_sparse_attn_func(**changed(Problem(device).arguments(), changes))


@pytest.mark.gpu
def test_a_mask_on_the_cpu_beside_tensors_on_a_gpu():
    with raises(RuntimeError, "base_blockmask is on cpu"):
        package.block_sparse_attn_func(**changed(Problem("cuda").arguments(), {"base_blockmask": torch.Tensor.cpu}))


def test_a_wrong_keyword_is_still_a_type_error():
    with pytest.raises(TypeError, match="q_unpad"):
        package.block_sparse_attn_func(**Problem("cpu").arguments(), q_unpad=None)


@each(
    (NotImplementedError, "v requires grad", {"v": lambda v: v.float().requires_grad_()}),
    (NotImplementedError, "p_dropout is 0.1", {"p_dropout": 0.1, "m_block_dim": 1}),
    (NotImplementedError, "return_attn_probs is set", {"return_attn_probs": True}),
    (AssertionError, "q has shape [3, 100, 32]", {"q": lambda q: q[0]}),
    (AssertionError, "q is torch.float32", for_qkv(torch.Tensor.float)),
    (AssertionError, "k is torch.float16", {"k": torch.Tensor.half}),
    (AssertionError, "k is on meta", {"k": lambda k: k.to("meta")}),
    (AssertionError, "q has head size 16", for_qkv(lambda q: q[..., :16])),
    (AssertionError, "k has a batch of 2", {"q": lambda q: q[:1]}),
    (AssertionError, "v has shape [2, 3, 99, 32]", {"v": lambda v: v[:, :, 1:]}),
    (AssertionError, "head_mask_type has shape [2]", {"head_mask_type": lambda types: types[:2]}),
    (AssertionError, "m_block_dim is 0", {"m_block_dim": 0}),
    (AssertionError, "exact_streaming is set", {"exact_streaming": True}),
    (AssertionError, "base_blockmask has 1 planes, expected 2", {"head_mask_type": with_entry(0, 1)}),
    (RuntimeError, "base_blockmask has shape [2, 1, 2, 2], expected [2, 1, 2, 1]", {"n_block_dim": 128}),
    (RuntimeError, "q has a batch of 0", for_qkv(lambda q: q[:0])),
    (RuntimeError, "k has 2 heads", dict.fromkeys("kv", lambda k: k[:, :2])),
    (RuntimeError, "max_seqlen_k_ is 99", {"max_seqlen_k_": 99}),
    (RuntimeError, "head_mask_type[1] is 1", {"base_blockmask": None}),
    (RuntimeError, "head_mask_type[2] is -1", {"streaming_info": None}),
    (RuntimeError, "head_mask_type[0] is 2", {"head_mask_type": with_entry(0, 2)}),
)
def test_the_batched_function(error_type, message, changes):
    heads = {"head_mask_type": torch.tensor([0, 1, -1]), "streaming_info": torch.ones(6)}
    arguments = {**for_qkv(normal("cpu", 2, 3, 100, 32)), **heads, "base_blockmask": torch.ones(2, 1, 2, 2)}
    with raises(error_type, message):
        package.block_sparse_attn_func_bnsh(**changed(arguments, changes))


@each(
    (RuntimeError, "qkv has shape [9, 2, 4, 32], expected [9, 3, 4, 32]", {"qkv": lambda qkv: qkv[:, :2]}),
    (RuntimeError, "qkv is torch.float32", {"qkv": torch.Tensor.float}),
    (RuntimeError, "qkv has head size 288", {"qkv": too_wide}),
    (RuntimeError, "cu_seqlens is torch.int64", {"cu_seqlens": torch.Tensor.long}),
    (RuntimeError, "max_seqlen is None", {"max_seqlen": None}),
    (RuntimeError, "dropout_p is 1.0", {"dropout_p": 1}),
    (RuntimeError, "window_size is 3", {"window_size": 3}),
    (RuntimeError, "window_size[1] is None", {"window_size": (3, None)}),
    (RuntimeError, "alibi_slopes is torch.float16", {"alibi_slopes": torch.ones(4).half()}),
    (RuntimeError, "alibi_slopes has shape [1, 4], expected [2, 4]", {"alibi_slopes": torch.ones(1, 4)}),
)
def test_a_dense_function(error_type, message, changes):
    arguments = {"qkv": normal("cpu", 9, 3, 4, 32), "cu_seqlens": int32([0, 4, 9], "cpu"), "max_seqlen": 5}
    with raises(error_type, message):
        package.flash_attn_varlen_qkvpacked_func(**changed(arguments, changes))


@each(
    (RuntimeError, "v_cache is torch.float16", {"v_cache": torch.Tensor.half}),
    (RuntimeError, "k_cache has 2 heads", {"q": lambda q: q[:, :, :1]}),
    (RuntimeError, "k_cache has a batch of 1", dict.fromkeys(("k_cache", "v_cache"), lambda cache: cache[:1])),
    (RuntimeError, "only one of k and v", {"v": None}),
    (RuntimeError, "v has shape [2, 2, 2, 32]", {"v": lambda v: v[:, :2]}),
    (RuntimeError, "k has 27 tokens", dict.fromkeys("kv", lambda k: k.repeat(1, 9, 1, 1))),
    (RuntimeError, "cache_seqlens is None", {"cache_seqlens": None}),
    (RuntimeError, "cache_seqlens is 8, expected 0 to 7", {"cache_seqlens": 8}),
    (RuntimeError, "cache_seqlens[1] is 8, expected 0 to 7", {"cache_seqlens": int32([0, 8], "cpu")}),
    (RuntimeError, "cache_batch_idx[0] is 2", {"cache_batch_idx": int32([2, 0], "cpu")}),
    (RuntimeError, "only one of rotary_cos and rotary_sin", {"rotary_sin": None}),
    (RuntimeError, "rotary_cos has shape [9, 8]", dict.fromkeys(("rotary_cos", "rotary_sin"), lambda x: x[:9])),
    (RuntimeError, "rotary_cos is given without k and v", {"k": None, "v": None}),
    (RuntimeError, "softmax_scale is nan", {"softmax_scale": math.nan}),
)
def test_a_refused_call_leaves_the_cache_alone(error_type, message, changes):
    caches = {name: torch.zeros(2, 10, 2, 32).bfloat16() for name in ("k_cache", "v_cache")}
    tables = dict.fromkeys(("rotary_cos", "rotary_sin"), normal("cpu", 10, 8))
    arguments = {**for_qkv(normal("cpu", 2, 3, 2, 32)), **caches, **tables, "cache_seqlens": 1}
    with raises(error_type, message):
        package.flash_attn_with_kvcache(**changed(arguments, changes))
    assert not any(cache.any() for cache in caches.values())
