"""The sweep, on shrunken shapes. No test depends on a real time."""

import importlib.util
import json

import pytest

import blocksieve as bs
from blocksieve.cli import main
from blocksieve.cli.bench.sweep import calls, shapes
from support.checkout import script

SWEEP = ["bench", "cpu-sweep", "--burst-ms", "1"]


def shrunk(shape):
    return shape._replace(
        batch=min(shape.batch, 2), q_tokens=min(shape.q_tokens, 150), kv_tokens=min(shape.kv_tokens, 150)
    )


def test_every_call_agrees_with_torchs(device, monkeypatch, capsys):
    name = "CPU_CALLS" if device == "cpu" else "GPU_CALLS"
    small = [call._replace(shapes=[shrunk(call.shapes[0])], dtypes=call.dtypes[:1]) for call in getattr(calls, name)]
    small = [call for call in small if importlib.util.find_spec(call.needs)]
    monkeypatch.setattr(calls, name, small)
    assert main(["bench", f"{name[:3].lower()}-sweep", *SWEEP[2:], "--json"]) == 0
    rows = json.loads(capsys.readouterr().out)["sweeps"][0]["calls"]
    assert sorted(row["call"] for row in rows) == sorted(call.name for call in small)
    assert [row["speedup"] for row in rows] == sorted(row["torch_seconds"] / row["seconds"] for row in rows)


def test_so_does_every_call_of_block_sparse_attn(capsys):
    sweep = script("block_sparse_attn_sweep")
    sweep.CPU_CALLS = [call._replace(shapes=[shrunk(call.shapes[0])]) for call in sweep.CPU_CALLS]
    assert sweep.main(SWEEP[2:]) == 0
    assert "flash_attn_with_kvcache" in capsys.readouterr().out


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
