"""benchmarks/video_error.py, on a small synthetic clip."""

import importlib
import json

import numpy as np
import pytest
import safetensors.numpy
import torch

import blocksieve as bs
from support.checkout import ROOT

GRID = 5, 14, 27  # Every scheme pads it.
TOKENS = 5 * 14 * 27


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    return importlib.import_module("video_error")


def save(path, seed, **metadata):
    tensors = dict(zip("qkv", np.random.default_rng(seed).standard_normal((3, 1, 2, TOKENS, 64)).astype(np.float16)))
    safetensors.numpy.save_file(tensors, path, metadata or None)
    return tensors


def test_the_density_of_spade_is_that_of_the_pairs_it_attends_to(script):
    """Attention is nearly flat, and the values mark 64 keys at a time, so each output shows which were attended to."""
    generator = torch.Generator().manual_seed(0)
    q, k = torch.randn(2, 1, 3, *GRID, 64, generator=generator)
    q[0, 0] += 3 * torch.randn(GRID[0], 1, 1, 64, generator=generator)  # alike within a frame
    q[0, 1:] += 3 * torch.randn(*GRID[1:], 64, generator=generator)  # alike over time
    q, k = (0.1 * values.flatten(2, 4) for values in (q, k))
    v = torch.zeros_like(q)
    method, pairs = script.SpadeMethod(q, k, v, GRID), 0
    assert len(method._groups) > 1
    for marks in torch.eye(TOKENS, 30 * 64).split(64, dim=1):
        v[:] = marks
        out, density = method.attend(0.6)
        pairs += int(out.count_nonzero())
    assert density == pytest.approx(pairs / (3 * TOKENS**2))
    assert 0.6 <= density < 0.6 + 64 / TOKENS


def test_the_report(script, device, tmp_path, capsys):
    files = [tmp_path / f"{name}.safetensors" for name in "ab"]
    tensors = [save(path, seed, grid=str(GRID)) for seed, path in enumerate(files)]
    options = "--densities", 1, 0.6, "--no-tail-at", 0.6, "--device", device, "--out", tmp_path / "report.json"
    assert script.main(list(map(str, (*files, *options, "--plot", tmp_path / "error.svg")))) == 0
    report = json.loads((tmp_path / "report.json").read_text())
    spade, no_tail, default, *full = report["files"][0]["rows"]
    assert [(row["method"], row["density"]) for row in full] == [("spade", 1), ("default", 1)]
    assert max(row["relative_error"] for row in full) < 2e-3
    assert default["relative_error"] < min(spade["relative_error"], no_tail["relative_error"])

    q, k, v = (torch.from_numpy(values).to(device) for values in tensors[0].values())
    dense = torch.softmax(q.double() @ k.double().mT / 8, -1) @ v.double()
    error = ((bs.video_attention(q, k, v, GRID, 0.6) - dense).norm() / dense.norm()).item()
    assert default["relative_error"] == pytest.approx(error, rel=1e-2)
    errors = np.array([[file["rows"][at]["relative_error"] for at in (0, 2)] for file in report["files"]])
    assert report["summary"][2]["ratio"] == pytest.approx(errors[:, 1].mean() / errors[:, 0].mean())
    assert report["summary"][2]["worst_ratio"] == pytest.approx((errors[:, 1] / errors[:, 0]).max())
    assert "At 60%, video_attention has" in capsys.readouterr().out
    assert "range of 2 captures" in (tmp_path / "error.svg").read_text()


@pytest.mark.parametrize("metadata", [{}, {"grid": "4,14,27"}])
def test_a_file_needs_a_grid_of_all_its_tokens(script, tmp_path, capsys, metadata):
    save(tmp_path / "clip.safetensors", 0, **metadata)
    assert script.main([str(tmp_path / "clip.safetensors")]) == 2
    assert f"expected one of {TOKENS} tokens" in capsys.readouterr().err
