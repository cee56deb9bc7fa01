"""`blocksieve run` and `blocksieve demo`, as a user calls them."""

import json
import os
import pickle
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch

import blocksieve as bs
from blocksieve import cli
from blocksieve._abi.errors import UnsupportedError
from blocksieve.cli.common import terminal
from blocksieve.cli.common.devices import Cpu, rehearse
from blocksieve.cli.demo import synthetic
from blocksieve.cli.run import picture, placement, trial
from blocksieve.cli.run.inputs import Inputs
from blocksieve.cli.run.method import Method, Video
from support.checkout import run_python

SHAPE = 1, 2, 300, 64


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(trial, "_BURST_SECONDS", 1e-4)


@pytest.fixture
def tensors():
    return dict(zip("qkv", np.random.default_rng(0).standard_normal((3, *SHAPE), np.float32)))


@pytest.fixture
def run(capsys):
    def report(*arguments, device="cpu"):
        status = cli.main(["run", *arguments, "--json", "--device", device])
        printed = capsys.readouterr()
        assert status == 0, printed.err
        return json.loads(printed.out)

    return report


@pytest.fixture
def refusal(capsys, tmp_path):
    """The one line of a refused `run`, which must leave the folder as it was."""

    def line(*arguments):
        (tmp_path / "old.npz").write_bytes(b"earlier result")
        before = {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()}
        assert cli.main(["run", "--out", "old.npz", "--device", "cpu", *arguments]) == 2
        assert {path: path.is_file() and path.read_bytes() for path in tmp_path.iterdir()} == before
        printed = capsys.readouterr()
        assert printed.out == ""
        (only,) = printed.err.splitlines()
        return only

    return line


def save(tensors, name="in.safetensors", **metadata):
    if name.endswith(".npz"):
        np.savez(name, **tensors)
    else:
        safetensors.numpy.save_file({key: np.array(x, order="C") for key, x in tensors.items()}, name, metadata or None)
    return name


def changed(tensors, change):
    return {name: change(values) for name, values in tensors.items()}


def stored(name="out.safetensors"):
    (key, values), *others = (np.load(name) if name.endswith(".npz") else safetensors.numpy.load_file(name)).items()
    assert (key, others) == ("out", [])
    return values


def formula(q, k, v, visible=True):
    scores = np.where(visible, q.astype(np.float64) @ k.astype(np.float64).swapaxes(-1, -2) / 8, -np.inf)
    return np.exp(scores) @ v.astype(np.float64) / np.exp(scores).sum(-1, keepdims=True)


def distance(found, exact):
    assert found.shape == exact.shape
    return np.linalg.norm(found.astype(np.float64) - exact) / np.linalg.norm(exact)


def test_the_report_and_the_output_follow_the_formula(run, tensors):
    report = run(save(tensors), "--density", "0.4", "--out", "out.safetensors")
    blocks = bs.select(tensors["q"], tensors["k"], 0.4).to_dense()
    visible = blocks.repeat(128, 2).repeat(64, 3)[..., :300, :300]
    sparse = formula(**tensors, visible=visible)
    assert distance(stored(), sparse) < 1e-5
    assert report["density"] == pytest.approx(visible.mean())
    assert report["relative_error"] == pytest.approx(distance(sparse, formula(**tensors)), rel=1e-4)
    assert report["speedup"] == report["seconds"]["dense"] / report["seconds"]["sparse"]
    assert (report["backend"], report["dtype"], report["notes"]) == ("cpu", "float32", [])


@pytest.mark.parametrize("grid", ["none", "3,10,10"])
def test_a_sweep_has_each_densitys_own_report(run, tensors, device, grid):
    sweep = run(save(tensors), "--grid", grid, "--density", "0.6,0.3,1,0.3", device=device)
    rows = sweep.pop("sweep")
    assert [row["requested_density"] for row in rows] == [0.3, 0.6, 1]
    for row in rows:
        alone = run("in.safetensors", "--grid", grid, "--density", str(row["requested_density"]), device=device)
        assert {*sweep, *row} == set(alone)
        untimed = set(alone) - {"seconds", "speedup", "speedup_with_select", "timings"}
        assert {key: {**sweep, **row}[key] for key in untimed} == {key: alone[key] for key in untimed}
        assert set(row["seconds"]) == set(alone["seconds"])
        assert row["speedup"] == rows[0]["seconds"]["dense"] / row["seconds"]["sparse"]


def test_a_sweeps_table_and_picture(tensors, capsys, tmp_path):
    assert cli.main(["run", "--sweep", save(tensors), "--grid", "all", "--device", "cpu", "--plot", "sweep.svg"]) == 0
    head, *rows = capsys.readouterr().out.split("\n\n")[1].splitlines()
    assert head.split()[0] == "--density"
    assert [row.split()[0] for row in rows] == ["0.05", "0.1", "0.15", "0.2", "0.3", "0.5"]
    assert "Error against time" in (tmp_path / "sweep.svg").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--density 0.1,0.2", "--out stores one result, and there are 2 densities"),
        ("--density 0,2", "got '0', expected a number in (0, 1]"),
        ("--density 0.1,", "got '', expected a number in (0, 1]"),
        ("--sweep --density 0.1", "not allowed with argument --sweep"),
    ],
)
def test_a_bad_sweep(refusal, tensors, options, message):
    assert message in refusal(save(tensors), *options.split())


def test_options_override_a_saved_call_and_other_files_have_none(run, tensors):
    entries = {"density": "0.4", "scale": "0.25", "precision": "8bit"}
    report = run(save(tensors, **entries))
    assert (report["method"], report["requested_density"], report["scale"], report["notes"]) == (
        "select",
        0.15,
        None,
        [],
    )
    assert "in 8 bits" in run(save(tensors, **entries, method="video_attention"))["notes"][0]
    report = run("in.safetensors", "--density", "1", "--precision", "full", "--grid", "none", "--out", "out.npz")
    assert (report["method"], report["notes"]) == ("select", [])
    assert report["relative_error"] < 1e-5
    assert distance(stored("out.npz"), formula(2 * tensors["q"], tensors["k"], tensors["v"])) < 1e-5


@pytest.mark.parametrize(("key", "text"), [("density", "17"), ("scale", "nan"), ("scale", "big"), ("precision", "4")])
def test_a_saved_call_with_a_bad_entry(refusal, tensors, key, text):
    assert f"its `{key}` is {text!r}, expected" in refusal(save(tensors, method="video_attention", **{key: text}))


def test_causal_grouped_heads(run, tensors):
    tensors.update(k=tensors["k"][:, :1], v=tensors["v"][:, :1])
    report = run(save(tensors), "--causal", "--density", "1", "--block", "64x64", "--out", "out.npz")
    assert distance(stored("out.npz"), formula(**tensors, visible=np.tri(300, dtype=bool))) < 1e-5
    assert (report["density"], report["kv_heads"], report["block"]) == (1, 1, [64, 64])


def test_long_calls_are_timed_once(run, tensors, monkeypatch):
    monkeypatch.setattr(trial, "_LONG_SECONDS", 0)
    assert run(save(tensors))["timings"] == 1


@pytest.mark.parametrize("name", ["in.safetensors", "in.npz"])
@pytest.mark.parametrize(
    ("change", "options", "tolerance"),
    [
        pytest.param(lambda x: x.astype(ml_dtypes.bfloat16), [], 1e-2, id="bfloat16"),
        pytest.param(lambda x: x.astype(np.float16), [], 2e-3, id="float16"),
        pytest.param(lambda x: x.astype(np.float64), [], 1e-5, id="float64"),
        pytest.param(lambda x: x.astype(">f4"), [], 1e-5, id="big-endian"),
        pytest.param(np.asfortranarray, [], 1e-5, id="fortran-order"),
        pytest.param(lambda x: x[0], [], 1e-5, id="no-batch"),
        pytest.param(lambda x: x[0, 0], ["--layout", "bthd"], 1e-5, id="one-head"),
        pytest.param(lambda x: x.swapaxes(1, 2), ["--layout", "BSHD"], 1e-5, id="tokens-first"),
        pytest.param(lambda x: x[0].swapaxes(0, 1), ["--layout", "thd"], 1e-5, id="tokens-first-no-batch"),
        pytest.param(lambda x: x.transpose(2, 0, 1, 3), ["--layout", "sbhd"], 1e-5, id="tokens-before-batch"),
        pytest.param(lambda x: x[0].swapaxes(0, 1), ["--layout", "tbhd"], 1e-5, id="tokens-before-no-batch"),
    ],
)
def test_the_output_is_laid_out_like_the_input(run, tensors, name, change, options, tolerance):
    out = name.replace("in", "out")
    run(save(changed(tensors, change), name), *options, "--density", "1", "--out", out)
    assert distance(stored(out), change(formula(**tensors)).astype(np.float64)) < tolerance


def shaped(q_shape, k_shape=None):
    random = np.random.default_rng(0)
    shapes = q_shape, k_shape or q_shape, k_shape or q_shape
    return {name: random.standard_normal((*shape, 32), np.float32) for name, shape in zip("qkv", shapes)}


@pytest.mark.parametrize(
    ("q_shape", "k_shape", "options", "cause", "layout"),
    [
        ((512, 1, 8), None, [], "as bhtd is 512 sequences of 8 tokens", "tbhd"),
        ((512, 1, 8), None, ["--layout", "bthd"], "as bthd is 512 sequences of 1 token;", "tbhd"),
        ((512, 2, 8), (300, 2, 2), [], "512 sequences of 8 tokens", "tbhd"),
        ((1, 2, 8), (300, 2, 8), [], "sequences of 8 tokens", "tbhd"),
        ((300, 4, 2), None, [], "300 sequences of 2 tokens", "tbhd"),
        ((1, 300, 8), (1, 6, 8), [], "more heads than tokens", "bthd"),
        ((300, 8), None, [], "more heads than tokens", "bthd"),
    ],
)
def test_misread_axes_are_refused_and_the_advice_works(run, refusal, q_shape, k_shape, options, cause, layout):
    name = save(shaped(q_shape, k_shape))
    line = refusal(name, *options)
    assert cause in line
    assert f"--layout {layout}" in line
    report, at = run(name, "--layout", layout), layout.index("t") - (3 - len(q_shape))
    assert (report["q_tokens"], report["kv_tokens"]) == (q_shape[at], (k_shape or q_shape)[at])


@pytest.mark.parametrize(
    ("q_shape", "k_shape"),
    [
        ((100, 1, 70), None),
        ((16, 2, 300), (16, 2, 10)),
        ((4, 8, 1), (4, 2, 300)),
        ((2, 2, 40), None),
        ((1, 1, 1), None),
    ],
    ids=["large-batch", "few-keys", "one-query", "short", "one-token"],
)
def test_unusual_shapes_that_need_no_layout(run, q_shape, k_shape):
    report = run(save(shaped(q_shape, k_shape)))
    assert (report["batch"], report["heads"], report["q_tokens"]) == q_shape


def test_a_layout_that_is_given_is_obeyed_and_one_block_of_keys_gets_a_note(run):
    report = run(save(shaped((512, 1, 8))), "--layout", "bhtd")
    assert (report["batch"], report["relative_error"]) == (512, 0)
    assert "8 tokens lie in one block" in report["notes"][0]


@pytest.mark.parametrize("names", ["QKV", ("Query", "key", "VALUE")])
def test_other_names_and_further_tensors(run, tensors, names):
    expected = run(save(tensors))["relative_error"]
    renamed = dict(zip(names, tensors.values()))
    np.savez_compressed("in.npz", **renamed, settings={"pickled": True}, step=3)
    others = {"scales": torch.zeros(4, dtype=torch.float8_e4m3fn), "ids": torch.arange(3)}
    safetensors.torch.save_file({**changed(renamed, torch.tensor), **others}, "no suffix", {"grid": "fine"})
    assert run("in.npz")["relative_error"] == run("no suffix")["relative_error"] == expected


def test_a_header_length_that_looks_like_a_pickle(run, tensors, tmp_path):
    names = (save(tensors, padding="x" * length) for length in range(0, 512, 8))
    name = next(name for name in names if (tmp_path / name).read_bytes()[0] == 0x80)
    assert run(name)["q_tokens"] == 300


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda t: {"q": t["q"], "k": t["k"]}, "the tensor v is missing; the file has k, q"),
        (lambda t: {"Query": t["q"], "query": t["q"]}, "could be q"),
        (lambda t: {**t, "q": t["q"].astype(np.int32)}, "q has dtype"),
        (lambda t: {**t, "v": t["v"].astype(np.float16)}, "v has dtype float16, expected float32"),
        (lambda t: {**t, "v": t["v"][:, :, :200]}, "v has shape [1, 2, 200, 64]"),
        (lambda t: {**t, "q": t["q"][..., :32]}, "k has shape [1, 2, 300, 64]"),
        (lambda t: {**t, "q": t["q"][:, :1]}, "a divisor of its 1 heads"),
        (lambda t: {**t, "q": t["q"][0]}, "expected 3 axes"),
        (lambda t: {**t, "k": t["k"] * np.float32("nan")}, "k[0, 0, 0, 0] is nan"),
        (lambda t: changed(t, np.ravel), "q has shape [38400]"),
        (lambda t: changed(t, lambda x: x[:, :, :0]), "no empty axis"),
        (lambda t: changed(t, lambda x: x.swapaxes(1, 2)), "--layout bthd"),
        (lambda t: changed(t, lambda x: x.reshape(1, 2, 64, 300)), "head size 300"),
        (lambda t: changed(t, lambda x: x.astype(np.float64) * 1e60), "too large for float32"),
    ],
)
@pytest.mark.parametrize("name", ["in.safetensors", "in.npz"])
def test_bad_tensors(refusal, tensors, name, change, cause):
    assert cause in refusal(save(change(tensors), name))


@pytest.mark.parametrize("name", ["in.safetensors", "in.npz"])
@pytest.mark.parametrize("length", [3, 9, 100, 200_000, -1])
def test_truncated_files(refusal, tensors, tmp_path, name, length):
    path = tmp_path / save(tensors, name)
    path.write_bytes(path.read_bytes()[:length])
    assert f"cannot read {name}: it is truncated" in refusal(name)


@pytest.mark.parametrize(
    ("intact", "damaged"),
    [(b"64), }", b"64 , }"), (b"'<f4'", b"'<,4'"), (b"{'descr'", b"{'desc\n'"), (b"'descr'", b"[1,2,3]")],
)
def test_a_damaged_array_header(refusal, tensors, tmp_path, intact, damaged):
    path = tmp_path / save(tensors, "in.npz")
    path.write_bytes(path.read_bytes().replace(intact, damaged, 1))
    assert "cannot read in.npz: q is not a readable array" in refusal("in.npz")


@pytest.mark.parametrize("offset", [6, 8, 10], ids=["version", "flags", "compression"])
def test_a_damaged_zip_directory(refusal, tensors, tmp_path, offset):
    path = tmp_path / save(tensors, "in.npz")
    content = bytearray(path.read_bytes())
    content[content.rindex(b"PK\x01\x02") + offset] = 255
    path.write_bytes(content)
    assert "cannot read in.npz: " in refusal("in.npz")


@pytest.mark.skipif(sys.platform == "win32", reason="needs named pipes")
def test_a_pipe_is_refused_without_waiting_for_it(refusal):
    os.mkfifo("pipe")
    assert "not a regular file" in refusal("pipe")


@pytest.mark.parametrize("grid", ["9" * 5000 + "x1x1", "3x100", "3x10x10x1"], ids=["huge", "two", "four"])
def test_a_grid_that_means_something_else_gets_a_note(run, tensors, grid):
    report = run(save(tensors, grid=grid))
    assert (report["method"], report["grid"]) == ("select", None)
    assert "`grid` is not frames, rows and columns" in report["notes"][0]


@pytest.mark.parametrize(
    ("metadata", "options", "grid", "start"),
    [
        ({"grid": "(3, 10, 10)"}, [], [3, 10, 10], 0),
        ({"grid": "[2, 10, 10]"}, ["--grid-start", "70", "--block", "128x64"], [2, 10, 10], 70),
        ({"grid": "[9, 9, 9]"}, ["--grid", "1,16,17"], [1, 16, 17], 0),
    ],
)
def test_a_known_grid_runs_the_engine(run, tensors, metadata, options, grid, start):
    report = run(save(tensors, **metadata), *options, "--density", "0.4", "--out", "out.safetensors")
    out, choice = bs.video_attention(*tensors.values(), grid, 0.4, start, return_choice=True)
    assert np.array_equal(stored(), out)
    assert [report[key] for key in ("method", "grid", "grid_start", "notes")] == ["video_attention", grid, start, []]
    assert report["density"] == pytest.approx(choice.density())
    assert report["relative_error"] == pytest.approx(distance(out, formula(**tensors)), rel=1e-4)
    assert (
        report["speedup"] == report["speedup_with_select"] == report["seconds"]["dense"] / report["seconds"]["sparse"]
    )


@pytest.mark.parametrize("name", ["in.safetensors", "in.npz"])
@pytest.mark.parametrize(
    ("extras", "start"),
    [
        ({"grid": (2, 10, 10)}, 0),
        ({"Grid": np.array([2, 10, 10], np.uint8)}, 0),
        ({"grid": np.array([2, 10, 10], ml_dtypes.bfloat16)}, 0),
        ({"grid": [[2.0, 10.0, 10.0]] * 2}, 0),
        ({"grid": [[2], [10], [10]], "grid_start": 70}, 70),
    ],
)
def test_a_grid_that_is_a_tensor_is_used(run, tensors, name, extras, start):
    report = run(save({**tensors, **extras}, name), "--density", "0.4", "--out", "out.safetensors")
    assert np.array_equal(stored(), bs.video_attention(*tensors.values(), (2, 10, 10), 0.4, start))
    assert (report["grid"], report["grid_start"], report["notes"]) == ([2, 10, 10], start, [])


def test_texts_in_an_npz_file(run, tensors):
    report = run(save({**tensors, "grid": b"3x10x10", "description": "layer 7"}, "in.npz"))
    assert (report["grid"], report["description"]) == ([3, 10, 10], "layer 7")
    assert run(save({**tensors, "description": np.ones(9)}, "in.npz"))["description"] is None


def test_options_come_before_metadata_and_metadata_before_tensors(run, tensors):
    name = save({**tensors, "grid": (1, 10, 10)}, grid="2,10,10", grid_start="70")
    reports = run(name), run(name, "--grid", "1,5,5", "--grid-start", "0")
    assert [(report["grid"], report["grid_start"]) for report in reports] == [([2, 10, 10], 70), ([1, 5, 5], 0)]


@pytest.mark.parametrize(
    ("extras", "cause"),
    [
        *(
            ({"grid": grid}, "`grid` is not frames, rows and columns")
            for grid in [
                *((30, 10), (3, 10, 9.5), (3, -10, 10), (3, 10, np.nan), (True,) * 3, (), {"frames": 3}),
                *([[3, 10, 10], [1, 10, 10]], np.ones((3, 40, 40, 3)), np.zeros((3, 0))),
            ]
        ),
        ({"grid": (3, 20, 20)}, "`grid` 3 x 20 x 20 ends at token 1,200, and k has 300"),
        ({"grid": (3, 10, 10), "grid_start": 1}, "ends at token 301"),
        ({"grid": (2, 10, 10), "grid_start": -1}, "`grid_start` is not a number of tokens"),
    ],
)
def test_a_file_opens_whatever_its_tensor_grid_holds(run, tensors, extras, cause):
    report = run(save({**tensors, **extras}, "in.npz"))
    assert report["method"] == "select"
    assert cause in report["notes"][0]


@pytest.mark.parametrize(
    "text", ["3,10,10", "3x10X10", "3 10 10", " [3, 10, 10] ", "(3,10,10,)", "3 \N{MULTIPLICATION SIGN} 10 * 10"]
)
def test_a_grid_as_people_type_it(run, tensors, text):
    assert run(save(tensors), "--grid", text)["grid"] == [3, 10, 10]


def test_the_engine_can_be_turned_off(run, tensors):
    report = run(save(tensors, grid="9,9,9"), "--grid", "None")
    assert (report["method"], report["notes"]) == ("select", [])
    assert report["relative_error"] == run(save(tensors))["relative_error"]


@pytest.mark.parametrize(
    ("options", "keys", "cause"),
    [(["--causal"], 300, "--causal"), (["--block", "64x64"], 300, "--block is 64x64"), ([], 200, "k has 200")],
)
def test_what_the_engine_cannot_do_is_never_ignored(run, refusal, tensors, options, keys, cause):
    tensors.update(k=tensors["k"][:, :, :keys], v=tensors["v"][:, :, :keys])
    expected = run(save(tensors), *options)["relative_error"]
    name = save(tensors, grid="3,10,10")
    report = run(name, *options)
    assert (report["method"], report["relative_error"]) == ("select", expected)
    assert cause in report["notes"][0]
    assert cause in refusal(name, *options, "--grid", "3,10,10")
    assert cause in refusal(name, *options, "--grid-start", "0")
    assert cause in refusal(name, *options, "--grid", "all")
    assert cause in refusal(name, *options, "--exact", "0:9")
    report = run(save(tensors, exact_ranges="0:9"), *options)
    assert (report["method"], report["relative_error"]) == ("select", expected)
    assert cause in report["notes"][0]


@pytest.mark.parametrize(
    ("metadata", "options", "cause"),
    [
        ({}, ["--grid", "4,10,10"], "--grid 4 x 10 x 10 has 400 tokens, expected at most the 300 of k"),
        ({"grid": "4,10,10"}, [], "has 400 tokens, expected at most the 300 of k; pass --grid"),
        ({"grid": "3,10,10"}, ["--grid-start", "1"], "has 300 tokens, expected at most the 300 of k less the 1 of"),
        ({}, ["--grid-start", "301"], "--grid-start is 301, expected at most the 300 tokens of k"),
        ({"grid_start": "301"}, ["--grid", "all"], "the input's grid_start is 301, expected at most the 300"),
        ({}, ["--grid-start", "5", "--grid", "none"], "only one of them"),
        ({}, ["--grid-start", "-5", "--grid", "1,10,10"], "0 or more"),
        ({}, ["--grid", "3", "10", "10"], "as one word"),
        *(({}, ["--grid", text], "three positive sizes") for text in ("30,10", "0,10,10", "3,-10,10", "3.10.10", "")),
    ],
)
def test_bad_grids(refusal, tensors, metadata, options, cause):
    assert cause in refusal(save(tensors, **metadata), *options)


@pytest.mark.parametrize(
    ("queries", "options", "text"),
    [
        (
            300,
            "--grid 2,10,10 --grid-start 70",
            "2 x 10 x 10; 70 tokens before it and 30 after it are attended exactly",
        ),
        (300, "--grid all", "video_attention with no grid"),
        (300, "--grid-start 70", "with no grid; the first 70 tokens are attended exactly"),
        (300, "--exact 0:20 --exact 10:30,90:100", "with no grid; 2 exact ranges of 40 tokens"),
        (90, "--grid 2,10,10", "and 100 after it are attended exactly; the queries are the last keys"),
    ],
)
def test_the_table_names_the_exact_tokens(tensors, capsys, queries, options, text):
    tensors["q"] = tensors["q"][:, :, -queries:]
    assert cli.main(["run", save(tensors), "--device", "cpu", *options.split()]) == 0
    printed = capsys.readouterr().out
    assert f"{text}\n" in printed
    assert "whole call" in printed


@pytest.mark.parametrize("name", ["in.safetensors", "in.npz"])
@pytest.mark.parametrize(
    ("queries", "extras", "options", "call"),
    [
        (900, {}, "--grid all", {}),
        (900, {"grid": (2, 10, 10)}, "--grid ALL", {}),
        (900, {"grid_start": 70}, "--grid all", {"grid_start": 70}),
        (900, {}, "--grid-start 70", {"grid_start": 70}),
        (900, {}, "--exact 500:570 --exact 9:20", {"exact": [[9, 20], [500, 570]]}),
        (900, {"grid": (8, 10, 10)}, "--exact 9:20,20:90,5:5", {"grid": [8, 10, 10], "exact": [[9, 90]]}),
        (900, {"exact_ranges": [[9, 20], [500, 570]]}, "", {"exact": [[9, 20], [500, 570]]}),
        (900, {"exact_ranges": [9, 20]}, "", {"exact": [[9, 20]]}),
        (900, {"exact_ranges": [9, 20]}, "--exact 500:570", {"exact": [[500, 570]]}),
        (900, {"exact_ranges": [9, 999], "grid": (9, 10, 10)}, "--exact none", {"grid": [9, 10, 10]}),
        (900, {"exact_ranges": np.zeros((0, 2), int), "grid": (9, 10, 10)}, "", {"grid": [9, 10, 10]}),
        (300, {}, "--grid all --exact 0:100", {"exact": [[0, 100]]}),
        (300, {"grid": (9, 10, 10)}, "", {"grid": [9, 10, 10]}),
        (300, {}, "--grid 3,10,10 --grid-start 600", {"grid": [3, 10, 10], "grid_start": 600}),
    ],
)
def test_no_grid_exact_ranges_and_a_cache_reach_the_engine(run, name, queries, extras, options, call):
    tensors = shaped((1, 2, queries), (1, 2, 900))
    report = run(save({**tensors, **extras}, name), *options.split(), "--density", "0.3", "--out", "out.safetensors")
    out, choice = bs.video_attention(*tensors.values(), density=0.3, **call, return_choice=True)
    assert np.array_equal(stored(), out)
    wanted = {"method": "video_attention", "grid": None, "grid_start": 0, "exact": [], "notes": [], **call}
    assert {key: report[key] for key in wanted} == wanted
    assert report["density"] == pytest.approx(choice.density())
    assert report["density"] < 1


@pytest.mark.parametrize("text", ["9:20,90:99", " 9 : 20, 90:99, ", "[[9, 20], [90, 99]]", "((90, 99), (9, 20),)"])
def test_exact_ranges_as_people_type_them(run, tensors, text):
    reports = run(save(tensors), "--exact", text), run(save(tensors, exact_ranges=text))
    assert [report["exact"] for report in reports] == [[[9, 20], [90, 99]]] * 2


def separate_ranges(count):
    return ",".join(f"{2 * index}:{2 * index + 1}" for index in range(count))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *((["--exact", text], "expected START:STOP") for text in ("9", "9:", "20:9", "1:2:3", "9-20", "1.5:3", "")),
        (["--exact=-9:20"], "expected START:STOP"),
        (["--exact", "0:301"], "--exact has the range 0:301, expected a stop of at most the 300 tokens of k"),
        (["--exact", separate_ranges(129)], "--exact has 129 separate ranges, expected at most 128"),
        (["--exact", "0:9", "--grid", "none"], "--exact is for video_attention and --grid is none"),
    ],
)
def test_bad_exact_ranges(refusal, tensors, options, cause):
    assert cause in refusal(save(tensors), *options)


def test_as_many_exact_ranges_as_the_engine_takes(run, tensors):
    assert len(run(save(tensors), "--exact", separate_ranges(128), "--exact", "1:1")["exact"]) == 128


@pytest.mark.parametrize(
    ("ranges", "cause"),
    [
        *(
            (ranges, "is not pairs of a start and a stop")
            for ranges in ([1, 2, 3], [[1, 2, 3], [4, 5, 6]], [20, 9], [-1, 9], [0.5, 9], "text", {"audio": (0, 9)})
        ),
        ([0, 301], "has the range 0:301"),
        (separate_ranges(129), "has 129 separate ranges"),
    ],
)
def test_a_file_opens_whatever_its_exact_ranges_hold(run, tensors, ranges, cause):
    name = save({**tensors, "exact_ranges": ranges}, "in.npz")
    for options, method, exact in ([], "select", None), (["--grid", "all"], "video_attention", []):
        report = run(name, *options)
        assert (report["method"], report["exact"]) == (method, exact)
        assert f"Left out the file's `exact_ranges`: it {cause}" in report["notes"][0]


def test_a_file_with_no_grid_runs_select_at_any_length(run, tensors):
    report = run(save({**tensors, "exact": tensors["v"]}, exact="0:9", grid_start="70"))
    assert (report["method"], report["requested_density"], report["notes"]) == ("select", 0.15, [])
    assert run(save(tensors, exact_ranges="0:9"), "--exact", "none")["method"] == "select"


@pytest.mark.parametrize(
    ("grid", "cause"),
    [("1,10,10", "may be that of the 100 queries"), ("4,10,10", "ends at token 400, and k has 300")],
)
def test_over_a_cache_a_grid_that_may_not_count_the_keys_is_not_used(run, tensors, grid, cause):
    tensors["q"] = tensors["q"][:, :, -100:]
    name = save(tensors, grid=grid)
    for options, method in ([], "select"), (["--exact", "0:9"], "video_attention"):
        report = run(name, *options)
        assert (report["method"], report["grid"]) == (method, None)
        assert cause in report["notes"][0]


def test_by_default_few_keys_are_attended_exactly_and_the_report_says_so(run, tensors):
    report = run(save(tensors, grid="3,10,10"), "--out", "out.safetensors")
    assert np.array_equal(stored(), bs.attention(*tensors.values()))
    assert (report["requested_density"], report["density"], report["relative_error"]) == (1, 1, 0)
    (note,) = report["notes"]
    assert "Nothing was skipped: by default, fewer than 8,192 keys are attended exactly, and k has 300" in note
    report = run("in.safetensors", "--density", "0.15")
    assert (report["density"] < 1, report["notes"]) == (True, [])


@pytest.mark.parametrize("keys", [8191, 8192])
def test_the_default_is_that_of_the_engine(run, keys):
    tensors = shaped((1, 1, 256), (1, 1, keys))
    report = run(save(tensors), "--grid", "all", "--out", "out.safetensors")
    assert np.array_equal(stored(), bs.video_attention(*tensors.values()))
    assert report["density"] == pytest.approx(1 if keys < 8192 else 0.15, abs=0.01)
    assert len(report["notes"]) == (keys < 8192)


def test_the_rehearsal_loads_the_kernels_of_a_sparse_call(monkeypatch):
    attend, densities = bs.video_attention, []

    def watched(*arguments, **options):
        densities.append(attend(*arguments, **options, return_choice=True)[1].density())

    monkeypatch.setattr(bs, "video_attention", watched)
    rehearse(Cpu(), "float32", 64, video=True)
    assert max(densities) < 1


@pytest.mark.parametrize(
    "options",
    [[], ["--causal"], ["--grid", "3,10,10", "--density", "0.15"], ["--grid", "all"]],
    ids=["full", "causal", "video", "short-video"],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_scores_that_overflow(tensors, capsys, sign, options):
    tensors["q"][0, 1, 7] = 1e25
    tensors["k"] = np.abs(tensors["k"]) * np.float32(sign * 1e20)
    assert cli.main(["run", save(tensors), "--device", "cpu", *options]) == 2
    assert "float32 overflows" in capsys.readouterr().err


def test_true_zeros_are_no_overflow(run, tensors):
    tensors.update(k=tensors["k"][:, :, :40], v=np.zeros_like(tensors["v"][:, :, :40]))
    assert run(save(tensors), "--causal")["relative_error"] == 0


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize(
    ("during", "name"),
    [
        ("blocksieve.select", "SIGTERM"),
        ("blocksieve.select", "SIGKILL"),
        ("shutil.copyfileobj", "SIGTERM"),
        ("shutil.copyfileobj", "SIGHUP"),
    ],
)
def test_a_signal_leaves_the_folder_as_it_was(tensors, tmp_path, during, name):
    program = f"""
import shutil, signal, blocksieve.cli
signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
{during} = lambda *arguments, **options: signal.raise_signal(signal.{name})
blocksieve.cli.main(["run", "{save(tensors)}", "--out", "old.npz", "--device", "cpu"])
"""
    (tmp_path / "old.npz").write_bytes(b"earlier result")
    number = getattr(signal, name)
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode in (-number, 128 + number)
    assert sorted(os.listdir()) == ["in.safetensors", "old.npz"]
    assert (tmp_path / "old.npz").read_bytes() == b"earlier result"


class WritesWhenUnpickled:
    def __reduce__(self):
        return open, ("unpickled", "w")


def test_nothing_is_unpickled(refusal, tensors, tmp_path):
    content = {**tensors, "q": WritesWhenUnpickled()}
    torch.save(content, "zipped.pt")
    (tmp_path / "plain.safetensors").write_bytes(pickle.dumps(content))
    np.savez("objects.npz", **content)
    for name in "zipped.pt", "plain.safetensors", "objects.npz":
        assert "pickle" in refusal(name)


def test_other_files(refusal, tensors, tmp_path):
    np.save("one.npy", tensors["q"])
    (tmp_path / "empty.npz").touch()
    (tmp_path / "page.safetensors").write_text("<html>Not found</html>")
    assert "one array" in refusal("one.npy")
    assert "it is empty" in refusal("empty.npz")
    assert "neither" in refusal("page.safetensors")
    assert "cannot read absent.npz: No such file" in refusal("absent.npz")
    assert "cannot read ." in refusal(".")


@pytest.mark.parametrize(
    ("option", "value", "cause"),
    [
        *(("--density", value, "(0, 1]") for value in ("0", "-0.5", "20", "nan", "20%")),
        ("--block", "100x64", "multiples of 64"),
        ("--layout", "hbtd", "expected bhtd"),
        ("--out", "out.pt", ".safetensors or .npz"),
        ("--out", "absent/out.npz", "cannot write absent/out.npz"),
        ("--out", "in.safetensors", "also the input"),
        ("--plot", "plot.txt", ".png"),
        ("--plot", "absent/plot.png", "cannot write absent/plot.png"),
        ("--colour", "red", "unrecognized"),
    ],
)
def test_bad_options(refusal, tensors, option, value, cause):
    assert cause in refusal(save(tensors), option, value)


def test_a_plot_without_matplotlib(refusal, tensors, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "pip install matplotlib" in refusal(save(tensors), "--plot", "plot.png")


@pytest.mark.parametrize("grid", ["none", "3,10,10"])
def test_8_bits_run_on_a_gpu_and_get_a_note_on_the_cpu(run, tensors, device, grid):
    report = run(save(tensors), "--precision", "8bit", "--density", "1", "--grid", grid, device=device)
    if device == "cpu":
        assert (report["precision"], report["relative_error"] < 1e-5) == ("full", True)
        assert "it has no 8-bit kernel" in report["notes"][-1]
    else:
        assert report["precision"] == "8bit"
        assert 0.007 < report["relative_error"] < 0.06


def test_a_gpu_that_cannot_be_used(run, refusal, tensors, monkeypatch):
    def no_gpu():
        raise UnsupportedError("no driver")

    monkeypatch.setattr("blocksieve._abi.gpu.describe", no_gpu)
    assert run(save(tensors), device="auto")["notes"] == ["Ran on the CPU: no driver."]
    assert "cannot run on a GPU: no driver" in refusal(save(tensors), "--device", "cuda")


def test_the_cast_for_a_gpu_is_reported(run, tensors, monkeypatch):
    monkeypatch.setattr(placement, "Gpu", type("PretendGpu", (Cpu,), {}))
    report = run(save(tensors), device="auto")
    assert report["dtype"] == "bfloat16"
    assert report["notes"] == ["The input was cast from float32 to bfloat16 for the GPU."]


@pytest.mark.gpu
@pytest.mark.parametrize("grid", ["none", "3,10,10"])
def test_run_on_a_gpu(run, tensors, grid):
    report = run(save(tensors), "--grid", grid, "--density", "1", "--out", "out.safetensors", device="auto")
    assert report["backend"] != "cpu"
    assert "cast from float32 to bfloat16" in report["notes"][0]
    assert distance(stored(), formula(**tensors)) < 1e-2


def test_plots(run, tensors, tmp_path):
    run(save(tensors, grid="[3, 10, 10]", description="costs $\\x$"), "--plot", "clip.svg")
    assert "frame 2" in (tmp_path / "clip.svg").read_text()
    run("in.safetensors", "--grid", "none", "--plot", "select.svg")
    assert "frame 2" in (tmp_path / "select.svg").read_text()
    run(save(tensors), "--grid", "all", "--density", "0.4", "--plot", "no grid.svg")
    assert "frame 2" not in (tmp_path / "no grid.svg").read_text()
    assert "key, reordered" in (tmp_path / "no grid.svg").read_text()
    run(save({**tensors, "q": tensors["q"][:, :, -50:]}), "--grid", "2,10,10", "--plot", "no query in the grid.svg")
    assert "frame 1" not in (tmp_path / "no query in the grid.svg").read_text()
    tensors.update(k=tensors["k"][:, :1, :40], v=tensors["v"][:, :1, :40])
    run(save(tensors), "--causal", "--plot", "rows that see no key.PNG")
    assert (tmp_path / "rows that see no key.PNG").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("cached", "circled"), [(0, 70 + 300 + 150), (370, 70 + 600 + 150), (840, 840)])
def test_the_frames_show_each_token_in_its_own_place(cached, circled):
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 1000, 64), np.float32)
    q = q[:, :, cached:]
    clip, video = Inputs("clip", q, k, v), Video((3, 15, 20), 70)
    where = placement.choose(clip, "cpu", (128, 64))
    found = trial.run_trial(clip, where, Method(0.4, (128, 64), False, video), terminal.silence)
    images = [image.get_array() for ax in picture.draw(clip, found).subfigs[1].axes for image in ax.images]
    dense, kept, errors = np.ma.stack(images).reshape(3, 900)

    query = circled - cached
    weights = formula(q[0, 0, query], k[0, 0], np.eye(1000))[70:970]
    np.testing.assert_allclose(dense, np.maximum(weights, dense.min()))
    _, choice = bs.video_attention(q, k, v, video.grid, 0.4, 70, return_choice=True)
    row = choice.mask.to_dense()[0, 0, choice.q_order[0, 0].tolist().index(query) // 128]
    kept_keys = choice.k_order[0, 0, row.repeat(64)[:1000]]
    assert kept.mask.any()
    assert np.array_equal(~kept.mask, np.isin(np.arange(70, 970), kept_keys))
    exact = formula(q, k, v)[0, 0]
    misses = np.linalg.norm(found.out[0, 0] - exact, axis=1) / np.linalg.norm(exact) * np.sqrt(1000 - cached)
    by_key = np.concatenate([np.full(cached, np.nan), misses])
    np.testing.assert_allclose(errors.filled(np.nan), by_key[70:970], atol=1e-5)


def test_the_table_shows_a_description_as_plain_text(tensors, capsys):
    assert cli.main(["run", save(tensors, description="[bold]\x1b[2J"), "--device", "cpu"]) == 0
    assert r"[bold]\x1b[2J" in capsys.readouterr().out


def test_the_demo_is_labelled_synthetic_and_needs_no_torch():
    code = "import sys; sys.modules['torch'] = None; from blocksieve.cli import main; sys.exit(main(sys.argv[1:]))"
    lines = run_python("-c", code, "demo", "--device", "cpu").splitlines()
    fields = {line[:16].strip(): line[16:] for line in lines}
    assert fields["Input"] == "synthetic clip"
    assert fields["Method"] == "video_attention on a grid of 16 x 24 x 40"
    assert fields["Density"].startswith("15.0%")
    assert 0 < float(fields["Relative error"].split()[0]) < 0.008


def test_the_demo_is_repeatable():
    assert np.array_equal(synthetic.make_clip().q, synthetic.make_clip().q)


def test_the_module_is_the_command():
    assert run_python("-m", "blocksieve", "--version") == f"blocksieve {bs.__version__}\n"
