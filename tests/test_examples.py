"""The Python examples do what they say. test_c_abi.py runs the C one."""

import math

import pytest

from checkout import ROOT, run_python


def test_select_and_attend():
    report = dict(line.split(": ") for line in run_python(ROOT / "examples" / "select_and_attend.py").splitlines())
    assert (report["back end"], report["density"]) == ("cpu", "0.125")
    assert float(report["relative error"]) < 0.05


def test_video_attention():
    report = dict(line.split(": ") for line in run_python(ROOT / "examples" / "video_attention.py").splitlines())
    assert 0.2 < float(report["pairs computed exactly"]) < 0.25  # The rows that hold the prompt are dense.
    assert float(report["relative error"]) < 0.05


def test_train_transformer(device):
    lines = run_python(ROOT / "examples" / "train_transformer.py", "--device", device).splitlines()
    _, sparse, dense = zip(*(map(float, line.split()) for line in lines[2:]))
    assert sparse[0] == pytest.approx(math.log(16), abs=0.1)
    assert sparse[-1] < 0.05
    assert sparse == pytest.approx(dense, abs=0.01 if device == "cpu" else 0.05)  # A GPU trains in bfloat16.
