"""The Python examples do what they say. test_c_abi.py runs the C one."""

import math
import re
import runpy
import sys

import pytest

from integrations.diffusers_host import saved_pipelines
from support.checkout import ROOT, run_python
from support.process_groups import torchrun


def test_select_and_attend():
    report = dict(line.split(": ") for line in run_python(ROOT / "examples" / "select_and_attend.py").splitlines())
    assert (report["back end"], report["density"]) == ("cpu", "0.125")
    assert float(report["relative error"]) < 0.05


def test_video_attention():
    report = dict(line.split(": ") for line in run_python(ROOT / "examples" / "video_attention.py").splitlines())
    assert 0.2 < float(report["pairs computed exactly"]) < 0.25  # The prompt's rows and columns come on top.
    assert float(report["relative error"]) < 0.01


def test_train_transformer(device, monkeypatch, capsys):
    """In this process, which has imported what torch's optimizers need."""
    monkeypatch.setattr(sys, "argv", ["train_transformer.py", "--device", device])
    runpy.run_path(str(ROOT / "examples" / "train_transformer.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    _, sparse, dense = zip(*(map(float, line.split()) for line in lines[2:]))
    assert sparse[0] == pytest.approx(math.log(16), abs=0.1)
    assert sparse[-1] < 0.05
    assert sparse == pytest.approx(dense, abs=0.01 if device == "cpu" else 0.05)  # A GPU trains in bfloat16.


def test_several_gpus():
    report = dict(
        line.split(": ") for line in torchrun(2, ROOT / "examples" / "several_gpus.py").splitlines() if ": " in line
    )
    assert report["processes"].startswith("2 on ")
    assert float(report["largest difference from one process"]) == 0


@pytest.fixture
def run_on_small_pipeline(tmp_path, monkeypatch, capsys):
    """In this process, since importing diffusers takes longer than the rest."""

    def printed(script, pipeline, *options):
        getattr(saved_pipelines, pipeline)().save_pretrained("model")
        monkeypatch.setattr(
            sys, "argv", [script, "--model=model", "--size", "160", "128", "--frames=5", "--min-tokens=100", *options]
        )
        with pytest.raises(SystemExit, match=r"^0$"):
            runpy.run_path(str(ROOT / "examples" / f"{script}.py"))
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setitem(sys.modules, "blocksieve.cli.compare.perceptual", None)  # It would download AlexNet.
    return printed


@pytest.mark.parametrize(("script", "passes_a_step"), [("wan21", 2), ("wan22", 2), ("hunyuan_video", 1)])
def test_video_models(device, script, passes_a_step, run_on_small_pipeline, tmp_path):
    longer_than_a_prompt = ["--min-tokens=300"] * (script == "hunyuan_video")  # whose refiner attends too
    printed = run_on_small_pipeline(script, script, "--steps=3", "--device", device, *longer_than_a_prompt)
    assert f" {2 * 2 * passes_a_step} sparse calls" in printed  # all but the first of 3 steps, and of 3 layers
    assert re.search(r"^dense: [\d.]+ s\nsparse: [\d.]+ s", printed, re.MULTILINE)
    assert re.search(r"sparse.mp4 +160x128 +5 ", printed)
    written = {path.name for path in (tmp_path / "videos").iterdir()}
    assert written == {"dense.mp4", "sparse.mp4", "scores.png", "sheet.png"}


def test_both_videos_come_from_one_seed(run_on_small_pipeline):
    """A single step stays dense."""
    printed = run_on_small_pipeline("wan22", "wan22_5b", "--steps=1", "--device=cpu")
    assert re.search(r"sparse.mp4 +160x128 +5 +5 +inf", printed)
