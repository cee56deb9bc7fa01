"""scaled_dot_product_attention has torch's semantics, and each call goes where the manual says."""

import functools
import re

import pytest
import torch
from torch.nn.attention.bias import causal_lower_right

import blocksieve as bs
from support.sdpa_problems import OWN, TOKENS, check_exact, check_left_to_torch, sdpa, tensors, with_warnings
from support.tracing import assert_same

needs_gqa = pytest.mark.skipif(torch.__version__ < "2.5", reason="torch has enable_gqa from 2.5 on")


@pytest.mark.parametrize(
    ("options", "queries"),
    [({}, TOKENS), ({"density": 0.4, "scale": 0.3, "exact": [(0, 20), (300, 310)]}, TOKENS), ({"density": 0.4}, 150)],
)
def test_a_long_call_is_video_attention(device, options, queries):
    q, k, v = tensors(device, (2, 2, queries, 32), (2, 2, TOKENS, 32))
    out = sdpa(q, k, v, **options)
    assert_same(out, bs.video_attention(q, k, v, **{"density": 0.15, **options}))
    assert not torch.allclose(out, OWN(q, k, v, scale=options.get("scale")), atol=0.02)


def test_precision_reaches_the_engine(device):
    q, k, v = tensors(device, (1, 2, TOKENS, 64))
    out, _ = with_warnings(sdpa, q, k, v, precision="8bit")
    assert_same(out, bs.video_attention(q, k, v, density=0.15, precision="8bit"))


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ([(130, 32)], {}),
        ([(3, 130, 32)], {"scale": -0.2}),
        ([(2, 1, 2, 130, 32), (3, 2, 130, 32)], {}),
        ([(2, 3, 130, 32), (1, 1, 130, 32)], {}),
        ([(1, 1, 130, 32), (2, 2, 140, 32), (140, 32)], {}),
        ([(1, 2, 130, 32), None, (1, 2, 130, 20)], {}),
        ([(1, 2, 130, 20), None, (1, 2, 130, 48)], {}),
        pytest.param([(1, 4, 130, 32), (1, 2, 130, 32)], {"enable_gqa": True}, marks=needs_gqa),
        pytest.param([(6, 130, 32), (2, 130, 32), (3, 130, 32)], {"enable_gqa": True}, marks=needs_gqa),
    ],
)
def test_shapes_mean_what_they_mean_to_torch(device, shapes, options):
    check_exact(*tensors(device, *shapes), **options)


def test_autocast(device):
    q, k, v = tensors(device, dtype=torch.float32)
    with torch.autocast(device, torch.bfloat16):
        out = sdpa(q, k.half(), v)
    assert_same(out, sdpa(q.bfloat16(), k.half().bfloat16(), v.bfloat16()))


@pytest.mark.parametrize(
    ("reason", "shapes", "options"),
    [
        (None, [(1, 2, 99, 32)], {"dropout_p": 0.5}),
        (None, [(1, 2, 130, 32), (1, 2, 20, 32)], {}),
        (None, [(1, 2, 20, 32), (1, 2, 130, 32)], {"scale": 0.5}),
        (None, [(1, 2, 130, 32)], {"is_causal": True}),
        ("dropout", [(1, 2, 130, 32)], {"dropout_p": 0.5}),
        ("more queries than keys", [(1, 2, 140, 32), (1, 2, 130, 32)], {}),
        ("head size", [(1, 1, 130, 264)], {}),
        ("scale", [(1, 1, 130, 32)], {"scale": 1e-35}),
    ],
)
def test_what_goes_to_torch(device, reason, shapes, options):
    check_left_to_torch(reason, *tensors(device, *shapes), **options)


def test_what_has_no_native_kernel_goes_to_torch(device):
    dtype = torch.float64 if device == "cpu" else torch.float32
    check_left_to_torch(f"no native kernel takes {dtype}", *tensors(device, dtype=dtype))


def test_the_default_length():
    check_left_to_torch(None, *tensors("cpu"), function=bs.scaled_dot_product_attention)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_vmap_goes_to_torch():
    q, k, v = tensors("cpu", (2, 1, 1, 130, 8), dtype=torch.float32)
    out, said = with_warnings(torch.vmap(sdpa), q, k, v)
    assert_same(out, torch.vmap(OWN)(q, k, v))
    assert ["torch.func" in message for message in said] == [True]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda q, k, v: (q, k.float(), v),
        lambda q, k, v: (q, k[..., :8], v),
        lambda q, k, v: (q, k[:, :2], v[:, :2]),
        lambda q, k, v: (q, k, None),
        lambda q, k, v: (q.numpy(), k, v),
        lambda q, k, v: (q[0, 0, 0], k, v),
        lambda q, k, v: (q.int(), k.int(), v.int()),
        lambda q, k, v: (q, k, v, torch.ones(1, 130, dtype=torch.int64)),
        lambda q, k, v: (q, k, v, torch.ones(1, 129, dtype=torch.bool)),
        lambda q, k, v: (q, k, v, torch.ones(3, 1, 1, 130, dtype=torch.bool)),
        lambda q, k, v: (q, k, v, None, None),
        lambda q, k, v: (q, k, v, None, 0.0, None),
    ],
)
def test_bad_input_gets_the_error_of_torch(spoil):
    arguments = spoil(*tensors("cpu", (2, 4, 130, 16)))
    with pytest.raises((RuntimeError, TypeError, IndexError, ValueError)) as own:
        OWN(*arguments)
    with pytest.raises(own.type, match=re.escape(str(own.value).partition("\n")[0])):
        sdpa(*arguments)


@pytest.mark.parametrize(
    "options", [{"density": 0}, {"density": "all"}, {"min_tokens": -1}, {"precision": "4bit"}, {"exact": (0, 5)}]
)
def test_a_bad_setting_shows_in_a_short_call_too(options):
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(options))} is "):
        sdpa(*tensors("cpu", (1, 1, 4, 8)), **options)


def test_it_can_take_the_place_of_the_function_of_torch(device, monkeypatch):
    q, k, v = tensors(device, (1, 2, 200, 32))

    def others():
        bias = causal_lower_right(150, 200)
        return bs.attention(q, k, v, backend="torch"), torch.nn.functional.scaled_dot_product_attention(
            q[:, :, 50:], k, v, bias
        )

    expected = others()
    swapped = functools.partial(bs.scaled_dot_product_attention, min_tokens=64)
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", swapped)
    assert_same(with_warnings(others)[0], expected)
    assert_same(swapped(q, k, v), bs.video_attention(q, k, v, density=0.15))
    check_left_to_torch(None, q, k, v, function=swapped, is_causal=True)
