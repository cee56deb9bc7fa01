"""A call that reuses an earlier one's packed arguments is the same call as one that does not."""

from unittest import mock

import pytest
import torch

import blocksieve as bs
from blocksieve._backends.native import args_cache, attention
from formulas.attention import assert_accurate
from support.layouts import LAYOUTS
from support.problems import assert_same, random_blocks, random_qkv


def mask_for(q, k, block=(128, 64)):
    return bs.BlockMask.from_dense(random_blocks(q, k, block, 0.7), block)


@pytest.mark.parametrize("return_lse", [False, True])
def test_a_repeat_reads_its_own_tensors_and_mask(device, return_lse):
    first, (q, k, v) = random_qkv(device, kv_heads=1), random_qkv(device, kv_heads=1)
    _held = bs.attention(*first, mask_for(q, k), return_lse=return_lse)
    mask = mask_for(q, k)
    with mock.patch.object(attention, "attention_args", side_effect=AssertionError("the arguments were packed again")):
        results = bs.attention(q, k, v, mask, return_lse=return_lse)
    out, lse = results if return_lse else (results, None)
    assert_accurate(out, q, k, v, lse=lse, blocks=mask.to_dense(), block=mask.block)


def test_calls_that_differ_in_one_thing_are_told_apart(device):
    inputs = q, k, v = random_qkv(device, queries=128)
    strided = LAYOUTS["tokens-before-heads"]
    masks = mask_for(q, k), mask_for(q[:, :1], k), mask_for(q, k, (128, 128)), mask_for(q, k, (192, 64))
    calls = [
        (inputs, {}),
        *(([strided(x) if x is changed else x for x in inputs], {}) for changed in inputs),
        ([x.half() for x in inputs], {}),
        ([q[:, :, :100], k, v], {}),
        ([q, k[:, :, :100], v[:, :, :100]], {}),
        *((inputs, {"mask": mask}) for mask in masks),
        *(
            (inputs, options)
            for options in ({"causal": True}, {"scale": 0.3}, {"window": (9, 9)}, {"return_lse": True})
        ),
    ]
    in_a_row = [bs.attention(*tensors, **options) for tensors, options in calls]
    for (tensors, options), found in zip(calls, in_a_row):
        args_cache._kept.clear()
        assert_same(found, bs.attention(*tensors, **options))


@pytest.mark.parametrize("index", range(3))
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (torch._neg_view, "negative bit"),
        (torch.Tensor.to_sparse, "sparse or nested"),
        (lambda x: x.to("meta"), "is on meta"),
        (lambda x: x.view(torch.int16), "int16"),
    ],
)
def test_a_bad_tensor_is_refused_after_a_good_one(index, change, message):
    inputs = random_qkv("cpu", queries=8)
    bs.attention(*inputs)
    inputs[index] = change(inputs[index])
    with pytest.raises((TypeError, ValueError), match=message):
        bs.attention(*inputs)


@pytest.mark.gpu
def test_a_workspace_that_has_become_too_small_is_replaced():
    inputs = [LAYOUTS["unaligned"](x) for x in random_qkv("cuda")]
    expected = bs.attention(*inputs)
    ((signature, kept),) = args_cache._kept.items()
    args_cache._kept[signature] = *kept[:-1], 1
    assert_same(bs.attention(*inputs), expected)
    assert args_cache._kept[signature][-1] == kept[-1] > 1


def test_ever_new_shapes_take_no_more_memory():
    q, k, v = random_qkv("cpu", heads=1, queries=1, keys=600, dim=1)
    for keys in range(600):
        bs.attention(q, k[:, :, :keys], v[:, :, :keys])
    assert 0 < len(args_cache._kept) <= 256
