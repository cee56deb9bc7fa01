"""Every output of every command, where the system refuses the bytes."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager

import matplotlib.font_manager  # noqa: F401  # It writes its cache when it is first imported.
import numpy as np
import pytest

from blocksieve import cli
from cli.synthetic_videos import clip, save
from support.checkout import ROOT

resource = pytest.importorskip("resource")

RUN = "run", "in.npz", "--device", "cpu"
COMPARE = "compare", "a.mkv", "a.mkv", "--no-lpips"
STACK = "stack", str(ROOT / "tests" / "cli" / "gpu_profiles.json"), "--profile", "RTX_30"


@pytest.fixture(autouse=True)
def _inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", **dict(zip("qkv", np.random.default_rng(0).standard_normal((3, 200, 8), np.float32))))
    save("a.mkv", clip())


@contextmanager
def room_for(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def assert_refused(arguments, name, size, folder, capsys):
    """Gives the lines of progress."""
    (folder / name).write_bytes(b"earlier result")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with room_for(size):
        status = cli.main(arguments)
    *progress, last = capsys.readouterr().err.splitlines()
    assert (status, last) == (2, f"blocksieve: error: cannot write {name}: {os.strerror(errno.EFBIG)}")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    return progress


@pytest.mark.parametrize(
    ("arguments", "name", "size"),
    [
        ([*RUN, "--out", "out.npz"], "out.npz", 100),
        ([*RUN, "--out", "out.safetensors"], "out.safetensors", 100),
        ([*RUN, "--out", "fits.npz", "--plot", "plot.png"], "plot.png", 10_000),
        ([*COMPARE, "--plot", "plot.pdf"], "plot.pdf", 100),
        ([*COMPARE, "--sheet", "sheet.jpg"], "sheet.jpg", 100),
    ],
)
def test_a_disk_that_fills_up(arguments, name, size, tmp_path, capsys):
    assert assert_refused(arguments, name, size, tmp_path, capsys)


@pytest.mark.parametrize("command", [RUN, ["demo"], ["bench", "cpu"]], ids=lambda command: command[0])
def test_a_disk_that_is_full_stops_the_work_before_it_starts(command, tmp_path, capsys):
    assert assert_refused([*command, "--out", "out.npz"], "out.npz", 0, tmp_path, capsys) == []


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [STACK, RUN, (*RUN, "--json")], ids=["script", "table", "json"])
def test_standard_output(arguments):
    with open("/dev/full", "w") as full:
        command = sys.executable, "-m", "blocksieve", *arguments
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    cause = f"blocksieve: error: cannot write to standard output: {os.strerror(errno.ENOSPC)}"
    assert (result.returncode, result.stderr.splitlines()[-1]) == (2, cause)
