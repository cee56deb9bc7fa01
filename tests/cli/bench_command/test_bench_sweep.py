"""The sweep, on shrunken shapes. No test depends on a real time."""

import json
import re
import sys

import pytest
import torch

import blocksieve as bs
from blocksieve.cli import main
from blocksieve.cli.bench.sweep import calls, hosts, shapes
from support.checkout import ROOT, script

SWEEP = ["bench", "cpu-sweep", "--burst-ms", "1"]


def shrunk(shape):
    kv_heads = min(shape.kv_heads, 2)
    heads = min(shape.heads // shape.kv_heads, 2) * kv_heads
    tokens = min(shape.q_tokens, 150), min(shape.kv_tokens, 150)
    return shapes.Shape(min(shape.batch, 2), heads, kv_heads, *tokens, shape.dim)


def named(words):
    return next(call for call in calls.CPU_CALLS if words in call.name)


def test_every_call_agrees_with_torchs(device, monkeypatch, capsys):
    name = "CPU_CALLS" if device == "cpu" else "GPU_CALLS"
    small = [call._replace(shapes=[shrunk(call.shapes[0])], dtypes=call.dtypes[:1]) for call in getattr(calls, name)]
    monkeypatch.setattr(calls, name, small)
    assert main(["bench", f"{name[:3].lower()}-sweep", *SWEEP[2:], "--json"]) == 0
    (sweep,) = json.loads(capsys.readouterr().out)["sweeps"]
    rows, left_out = sweep["calls"], sweep["left_out"]
    assert sorted([*(row["call"] for row in rows), *left_out]) == sorted(call.name for call in small)
    assert [why for why in left_out.values() if not re.search("'cupy'|'diffusers'|5.4 or later", why)] == []
    assert [row["speedup"] for row in rows] == sorted(row["torch_seconds"] / row["seconds"] for row in rows)


def test_so_does_every_call_of_block_sparse_attn_and_spade(device, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    sweep, name = script("compat_sweep"), "CPU_CALLS" if device == "cpu" else "GPU_CALLS"
    small = [call._replace(shapes=[shrunk(call.shapes[0])]) for call in getattr(sweep, name)]
    setattr(sweep, name, small)
    assert sweep.main(SWEEP[2:] + ["--gpu"] * (device == "cuda")) == 0
    shown = capsys.readouterr().out
    assert all(f"\n{call.name} " in shown for call in small)


@pytest.mark.filterwarnings("error:blocksieve")
@pytest.mark.parametrize("call", hosts.CPU_CALLS, ids=lambda call: call.name)
def test_a_host_is_sparse_where_its_name_says_so_and_each_call_is_alike(call):
    if "transformers" in call.name:
        pytest.importorskip("transformers", minversion="5.4")
    (shape,) = call.shapes
    pair = call.make(*(torch.randn(1, 1, tokens, 16) for tokens in (shape.q_tokens, shape.kv_tokens, shape.kv_tokens)))
    with pair.setting:
        first, second, stock = pair.ours(), pair.ours(), pair.theirs()
    assert torch.equal(first, second)
    assert torch.allclose(first, stock, rtol=0, atol=1e-5) == ("sparse" not in call.name)


@pytest.mark.parametrize("host", ["diffusers", "transformers"])
def test_a_missing_host_leaves_a_line(host, monkeypatch, capsys):
    monkeypatch.setattr(calls, "CPU_CALLS", [named(host)])
    monkeypatch.setitem(sys.modules, host, None)
    assert main(SWEEP) == 0
    assert f"Left out {named(host).name}: " in capsys.readouterr().out


def test_a_sparse_call_is_checked_with_every_block_kept(monkeypatch, capsys):
    monkeypatch.setattr(calls, "CPU_CALLS", [named("video_attention")._replace(shapes=[shapes.TINY])])
    monkeypatch.setattr(bs, "video_attention", lambda *given, right=bs.video_attention: 1.001 * right(*given))
    assert main(SWEEP) == 1
    assert "WRONG" in capsys.readouterr().out


def test_a_wrong_result_is_a_fault(monkeypatch, capsys):
    monkeypatch.setattr(calls, "CPU_CALLS", [calls.CPU_CALLS[0]._replace(shapes=[shapes.TINY])])
    monkeypatch.setattr(bs, "attention", lambda q, k, v, right=bs.attention: 1.001 * right(q, k, v))
    assert main([*SWEEP, "--dtype", "float32"]) == 1
    shown = capsys.readouterr().out
    assert "WRONG" in shown
    assert "Wrong results: 1." in shown


@pytest.mark.parametrize(
    ("option", "message"), [(["--no-torch"], "needs torch"), (["--pass", "video"], "takes none of --block, --pass")]
)
def test_options_that_do_not_apply_are_refused(option, message, capsys):
    assert main([*SWEEP, *option]) == 2
    assert f"cpu-sweep {message}" in capsys.readouterr().err
