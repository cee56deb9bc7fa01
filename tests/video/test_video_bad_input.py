"""video_attention refuses alike on every back end, and clamps the values that it cannot look at."""

import math

import pytest
import torch

import blocksieve as bs
from formulas.video import assert_accurate, assert_lawful
from support.problems import assert_same
from support.video_problems import GRID, arrays_of, check_video, clustered_qkv

REFUSALS = [
    ({"grid": (3, 13, 18)}, ValueError, r"(?=.*grid)(?=.*702)(?=.*663)"),
    ({"grid_start": 5}, ValueError, r"(?=.*grid)(?=.*\b(5|668)\b)(?=.*663)"),
    ({"grid": (2**24, 2**24, 2**24)}, ValueError, "grid"),
    ({"grid": (3, 0, 17)}, ValueError, r"grid\[1\] is 0, expected 1 to"),
    ({"grid": (39, 17)}, TypeError, r"grid is \(39, 17\), expected three integers"),
    ({"grid": (3, 13, 17.0)}, TypeError, r"grid\[2\] is 17.0, expected an integer"),
    ({"grid_start": -1}, ValueError, "grid_start is -1, expected 0 to"),
    ({"grid": None, "grid_start": 664}, ValueError, r"(?=.*grid_start)(?=.*664)(?=.*663)"),
    ({"exact": (5, 9)}, TypeError, r"exact is \(5, 9\), expected a list of pairs"),
    ({"exact": [(5, 9.0)]}, TypeError, r"the stop of exact\[0\] is 9.0, expected an integer"),
    ({"exact": [(0, 1), (-5, 9)]}, ValueError, r"the start of exact\[1\] is -5"),
    ({"exact": [(0, 1), (9, 5)]}, ValueError, r"(?=.*exact\[1\])(?=.*9)(?=.*5)"),
    ({"exact": [(600, 664)]}, ValueError, r"(?=.*exact\[0\])(?=.*664)(?=.*663)"),
    ({"exact": [(2 * at, 2 * at + 1) for at in range(129)]}, ValueError, r"(?=.*exact)(?=.*129)(?=.*128)"),
    ({"density": 0}, ValueError, "density is 0.0, expected more than 0 and at most 1"),
    ({"density": math.nan}, ValueError, "density is nan"),
    ({"top_p": 1.5}, ValueError, "top_p is 1.5, expected more than 0 and at most 1"),
    ({"density": [0.5, 17]}, ValueError, r"density\[1\] is 17.0, expected more than 0 and at most 1"),
    ({"density": [0.5] * 3}, ValueError, r"(?=.*density)(?=.*3)(?=.*2)"),
    ({"top_p": torch.ones(1)}, ValueError, r"(?=.*top_p)(?=.*1)(?=.*2)"),
    ({"density": torch.ones(1, 2)}, ValueError, r"density has shape \[1, 2\], expected \[heads\]"),
    ({"density": torch.ones(2).double()}, TypeError, "density is torch.float64, expected float32"),
    ({"density": "0.5"}, TypeError, "density is '0.5', expected a number"),
    ({"density": 0.5, "top_p": 0.9}, ValueError, "density is 0.5 and top_p is 0.9, expected only one"),
    ({"key_lengths": [664]}, ValueError, r"key_lengths\[0\] is 664, expected 0 to 663"),
    ({"key_lengths": [1, 2]}, ValueError, "key_lengths"),
    ({"scale": math.inf}, ValueError, "scale"),
    ({"scale": 1e-35}, ValueError, "scale is 1e-35, expected 0 or"),
    ({"tail": "no"}, TypeError, "tail is 'no', expected True or False"),
    ({"precision": "4bit"}, ValueError, "precision is '4bit'"),
]


def test_refusals(backend):
    inputs = clustered_qkv(backend.device)
    for wrong, error, message in REFUSALS:
        moved = {name: x.to(backend.device) if isinstance(x, torch.Tensor) else x for name, x in wrong.items()}
        with pytest.raises(error, match=message):
            bs.video_attention(*inputs, **{"grid": GRID, **moved}, backend=backend.name)
    check_video(backend, *inputs)


def test_tensors_that_do_not_match(backend):
    q, k, v = clustered_qkv(backend.device, tokens=700)
    with pytest.raises(ValueError, match=r"(?=.*700)(?=.*680)"):
        bs.video_attention(q, k[:, :, :680], v[:, :, :680], GRID, backend=backend.name)
    with pytest.raises(TypeError, match="v is float16, expected bfloat16 like q"):
        bs.video_attention(q, k, v.half(), GRID, backend=backend.name)
    with pytest.raises(ValueError, match=r"q has shape \[2, 700, 64\], expected"):
        bs.video_attention(q[0], k, v, GRID, backend=backend.name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [None, "torch"])
def test_a_budget_on_another_device(name):
    with pytest.raises(ValueError, match="density is on"):
        bs.video_attention(*clustered_qkv("cuda"), GRID, torch.ones(2), backend=name)


def assert_refused_where_checked(backend, monkeypatch, name, call):
    with monkeypatch.context() as patch:
        if backend.device != "cpu":
            patch.setenv("BLOCKSIEVE_CHECK", "1")
        with pytest.raises(ValueError, match=name):
            call()


@pytest.mark.parametrize("name", ["density", "top_p"])
def test_wrong_budgets_in_an_array(backend, monkeypatch, name):
    inputs = clustered_qkv(backend.device, heads=6)

    def call(*shares):
        budget = {name: torch.tensor(shares, device=backend.device)}
        return bs.video_attention(*inputs, GRID, **budget, return_choice=True, backend=backend.name)

    wrong = 0.0, -3.0, 1.5, math.inf, -math.inf, math.nan
    for share in wrong:
        assert_refused_where_checked(backend, monkeypatch, name, lambda share=share: call(*[0.5] * 5, share))
    if backend.device != "cpu":
        out, choice = call(*wrong)
        assert_lawful(choice)
        assert_accurate(out, *inputs, choice)
        clamped = call(1e-30, 1e-30, 1.0, 1.0, 1e-30, 1.0)[1]
        assert_same(choice.mask.to_dense()[:, :5], clamped.mask.to_dense()[:, :5])  # NaN has no nearest value


def test_wrong_lengths_in_an_array(backend, monkeypatch):
    inputs = clustered_qkv(backend.device, batch=4, heads=1)

    def call(*lengths):
        key_lengths = torch.tensor(lengths, device=backend.device)
        return bs.video_attention(*inputs, GRID, 0.3, 0, key_lengths, return_choice=True, backend=backend.name)

    wrong = -1, 664, -(2**63), 2**62 + 5
    assert_refused_where_checked(backend, monkeypatch, "key_lengths", lambda: call(*wrong))
    if backend.device != "cpu":
        results, clamped = call(*wrong), call(0, 663, 0, 663)
        assert_same(arrays_of(*results), arrays_of(*clamped))
        assert results[1].density() == clamped[1].density()
