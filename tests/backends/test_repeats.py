"""A call that reuses an earlier one's packed arguments is the same call as one that does not."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

import blocksieve as bs
from blocksieve._backends.native import args_cache, attention, masks, video
from formulas.attention import assert_accurate
from support.layouts import LAYOUTS
from support.problems import assert_same, random_blocks, random_d_results, random_qkv, random_slopes
from support.wrappers import freed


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


def integers(q, low, high, count):
    return torch.randint(low, high, (count,)).to(q.device)


# Each makes new arrays with new values, for a batch of two.
RULES = {
    "none": lambda q, k: {},
    "mask": lambda q, k: {"mask": mask_for(q, k)},
    "lengths": lambda q, k: {"key_lengths": integers(q, 1, 150, 2), "align_to_lengths": True, "causal": True},
    "sinks": lambda q, k: {"streaming": bs.Streaming(integers(q, 1, 50, 2), 30)},
    "locals": lambda q, k: {"streaming": bs.Streaming(30, integers(q, 1, 50, 2))},
    "seed": lambda q, k: {"dropout": bs.Dropout(0.3, integers(q, 0, 1 << 40, 1))},
    "slopes": lambda q, k: {"alibi_slopes": random_slopes(q, 2)},
    "all": lambda q, k: {
        **{key: value for name in ("mask", "lengths", "seed", "slopes") for key, value in RULES[name](q, k).items()},
        "streaming": bs.Streaming(integers(q, 1, 50, 2), integers(q, 1, 50, 2)),
    },
}


def random_call(device, rules, is_packed):
    """A function that gives the results of a forward pass alone, and of both passes."""
    q, k, v = random_qkv(device, batch=2, queries=150)
    options = {**RULES[rules](q, k), "deterministic": True}
    function, packing = bs.attention, ()
    if is_packed:
        q, k, v = (tensor.transpose(1, 2).flatten(0, 1) for tensor in (q, k, v))
        starts = [torch.tensor([int(torch.randint(20, ())), 150, 300], device=device) for _ in "qk"]
        function, packing = bs.varlen_attention, (*starts, 150, 150)

    def run():
        leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
        out, lse = function(*leaves, *packing, **options, return_lse=True)
        return (
            function(q, k, v, *packing, **options),
            *function(q, k, v, *packing, **options, return_lse=True),
            *torch.autograd.grad(out, leaves, out.detach(), retain_graph=True),
            *torch.autograd.grad((out, lse), leaves, (out.detach(), torch.ones_like(lse))),
        )

    return run


@pytest.mark.parametrize("is_packed", [False, True], ids=["batch", "packed"])
@pytest.mark.parametrize("rules", RULES)
def test_a_repeat_of_either_pass_reads_all_its_own_arrays(device, rules, is_packed):
    first, second = random_call(device, rules, is_packed), random_call(device, rules, is_packed)
    expected = second()
    args_cache._kept.clear()
    _held = first()
    with mock.patch.object(attention, "attention_args", side_effect=AssertionError("the arguments were packed again")):
        assert_same(second(), expected)


def gradients(inputs, d_out, **options):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return torch.autograd.grad(bs.attention(*leaves, deterministic=True, **options), leaves, d_out)


def test_backward_passes_that_differ_in_one_thing_are_told_apart(device):
    inputs = random_qkv(device, batch=2, queries=128)
    d_out, _ = random_d_results(inputs[0])
    lengths, seed = torch.tensor([90, 7, 40, 3], device=device), torch.tensor([5], device=device)
    changes = [
        {},
        *({"key_lengths": form} for form in (lengths[:2], lengths[::2], lengths[:2].int(), [90, 7], [8, 9], (8, 70))),
        *({"streaming": bs.Streaming(*pair)} for pair in ((3, 9), (9, 3), ([3, 9], 9), ([9, 3], 9), (lengths[:2], 9))),
        {"streaming": bs.Streaming(9, lengths[:2])},
        *({"streaming": bs.Streaming(0, 1, block)} for block in (None, (64, 64))),
        *(
            {"dropout": bs.Dropout(*fields)}
            for fields in ((0.5, 5), (0.5, 6), (0.5, seed), (0.2, seed), (0.2, seed, 3))
        ),
    ]
    calls = [(LAYOUTS["tokens-before-heads"](d_out), {}), *((d_out, options) for options in changes)]
    in_a_row = [gradients(inputs, d_out, **options) for d_out, options in calls * 2]
    for (d_out, options), found in zip(calls * 2, in_a_row):
        args_cache._kept.clear()
        assert_same(found, gradients(inputs, d_out, **options))


@pytest.mark.parametrize("name", ["q", "k", "v", "out", "lse", "d_out", "d_lse", "key_lengths"])
def test_a_repeated_backward_pass_refuses_freed_memory(device, name):
    def run(lost):
        leaves, lengths = [x.requires_grad_() for x in random_qkv(device, queries=8)], torch.tensor([5], device=device)
        results, d_results = bs.attention(*leaves, key_lengths=lengths, return_lse=True), random_d_results(leaves[0])
        tensors = dict(zip(("q", "k", "v", "out", "lse", "d_out", "d_lse"), (*leaves, *results, *d_results)))
        if lost:
            {**tensors, "key_lengths": lengths}[lost].untyped_storage().resize_(0)
        torch.autograd.grad(results, leaves, d_results)

    run(None)
    with pytest.raises(ValueError, match=f"^{name} has shape .* it may have been freed"):
        run(name)


@pytest.mark.parametrize("sizes", [{"queries": 0, "keys": 5}, {"queries": 5, "keys": 0}], ids=["queries", "keys"])
def test_a_call_with_an_empty_tensor_may_be_repeated(device, sizes):
    inputs = random_qkv(device, **sizes)
    assert_same(gradients(inputs, inputs[0]), gradients(inputs, inputs[0]))


def test_a_repeat_makes_a_new_mask_from_its_own_flags(device):
    blocks = (torch.rand(2, 3, 40, 40) < 0.5).to(device)
    before, first = blocks.clone(), bs.BlockMask.from_dense(blocks)
    with mock.patch.object(masks, "describe_mask", side_effect=AssertionError("the arguments were packed again")):
        second = bs.BlockMask.from_dense(blocks.logical_not_())
    assert_same([first.to_dense(), second.to_dense()], [before, blocks])
    for flags, block in (blocks.mT, (128, 128)), (blocks[..., :33], (128, 128)), (blocks, (64, 128)):
        mask = bs.BlockMask.from_dense(flags, block)
        assert torch.equal(mask.to_dense(), flags)
        assert mask.block == block
    with pytest.raises(ValueError, match=r"^blocks has shape .* it may have been freed"):
        bs.BlockMask.from_dense(freed(blocks))


def test_no_tensor_is_kept_alive():
    def references():
        q, k, v = random_qkv("cpu", batch=2, queries=150)
        options, blocks = RULES["all"](q, k), random_blocks(q, k, (128, 128))
        results = *gradients((q, k, v), q, **options), bs.BlockMask.from_dense(blocks)._bits
        rules = options["mask"]._bits, options["key_lengths"], options["streaming"].sink, options["dropout"].seed
        return [weakref.ref(tensor.untyped_storage()) for tensor in (q, k, v, blocks, *results, *rules)]

    found = references()
    gc.collect()
    assert args_cache._kept
    assert [reference for reference in found if reference() is not None] == []


def test_threads_may_repeat_one_call_on_their_own_tensors():
    problems = [random_qkv("cpu", queries=16) for _ in range(4)]
    expected = [gradients(inputs, inputs[0]) for inputs in problems]
    with ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(lambda inputs: gradients(inputs, inputs[0]), problems * 25)), expected * 25)


@pytest.mark.gpu
def test_a_backward_pass_replaces_a_workspace_that_has_become_too_small():
    inputs = random_qkv("cuda")
    expected = gradients(inputs, inputs[0])
    signature, kept = args_cache._kept.popitem()
    args_cache._kept[signature] = *kept[:-1], 1
    assert_same(gradients(inputs, inputs[0]), expected)
    assert args_cache._kept[signature][-1] == kept[-1] > 1


def test_repeats_of_a_video_call_are_told_apart_and_read_their_own_tensors(device):
    first, second = (random_qkv(device, batch=1, heads=1, kv_heads=1, queries=2304, keys=2304) for _ in range(2))
    lengths = [torch.tensor([length], device=device) for length in (2304, 2200)]
    changes = [
        {},
        {"density": 0.3},
        {"top_p": 0.3},
        {"tail": False},
        {"exact": [(0, 128)]},
        {"exact": [(128, 256)]},
        {"grid": (2, 32, 32)},
        {"grid": (2, 32, 32), "grid_start": 128},
        *({"key_lengths": length} for length in lengths),
    ]
    changes = [options if "top_p" in options else {"density": 0.2, **options} for options in changes]
    for options in changes:
        bs.video_attention(*first, **options)
    with mock.patch.object(video, "_video_args", side_effect=AssertionError("the arguments were packed again")):
        repeats = [bs.video_attention(*second, **options) for options in changes]
    for options, found in zip(changes, repeats):
        assert_same(found, bs.video_attention(*second, **options, return_choice=True)[0])
