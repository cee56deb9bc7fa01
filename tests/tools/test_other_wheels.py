"""tools/other_wheels.py, which plans and builds other projects' wheels for the index."""

import json
import subprocess
import sys
import zipfile

import pytest

from support.checkout import ROOT, run_python
from support.wheels import make_wheel

TOOL = ROOT / "tools" / "other_wheels.py"
PROJECT = {"name": "Fast-Kernel", "version": "1.0", "python": ["3.10", "3.11"], "torch": ["2.8.0"], "cuda": ["12.8.1"]}


def listing(folder, *projects):
    (folder / "list.json").write_text(json.dumps(projects), encoding="utf-8-sig")
    return folder / "list.json"


def plan(*arguments):
    return json.loads(run_python(TOOL, "plan", *arguments))


def test_the_repositorys_list_is_valid():
    path = ROOT / ".github" / "other-wheels.json"
    assert {job["name"] for job in plan(path)} == {project["name"] for project in json.loads(path.read_text())}


def test_the_plan_leaves_out_what_is_excluded_or_published(tmp_path):
    project = PROJECT | {"cuda": ["12.8.1", "13.0.2"], "exclude": [{"python": "3.10", "cuda": "13.0.2"}]}
    published = "fast_kernel-1.0+cu128torch2.8.0-cp311-cp311-linux_x86_64.whl"
    jobs = plan(listing(tmp_path, project), published, published.replace("cp311", "cp310") + ".metadata")
    assert [(job["python"], job["torch_variant"]) for job in jobs] == [("3.10", "cu128"), ("3.11", "cu130")]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"python": [3.1]}, "python is [3.1]"),
        ({"cuda": "12.8.1"}, "cuda is '12.8.1'"),
        ({"version": 1.0}, "version is 1.0"),
        ({"excludes": []}, "expected the keys"),
        ({"exclude": [{"torch": "2.8"}]}, "exclude has {'torch': '2.8'}"),
    ],
)
def test_a_bad_entry_is_named(tmp_path, change, cause):
    command = sys.executable, TOOL, "plan", listing(tmp_path, PROJECT | change)
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (2, "", 1)
    assert cause in result.stderr


def test_a_job_gives_a_wheel_that_the_index_takes_and_the_next_plan_skips(tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    source = tmp_path / "source"
    source.mkdir()
    (source / "pyproject.toml").write_text('[build-system]\nrequires = []\nbuild-backend = "own"\nbackend-path = ["."]')
    (source / "own.py").write_text(
        "import os, shutil\n"
        "def build_wheel(folder, *_, **__):\n"
        "    return os.path.basename(shutil.copy(os.environ['READY'], folder))\n"
    )
    ready = recorded(make_wheel(tmp_path / "ready", "fast_kernel", tag="cp311-cp311-linux_x86_64"))
    path = listing(tmp_path, PROJECT | {"source": str(source), "env": {"READY": str(ready)}})
    first, second = plan(path)

    run_python(TOOL, "build", json.dumps(second), tmp_path / "dist")
    (wheel,) = (tmp_path / "dist").iterdir()
    assert wheel.name == "fast_kernel-1.0+cu128torch2.8.0-cp311-cp311-linux_x86_64.whl"
    run_python(ROOT / "tools" / "wheel_index.py", tmp_path / "dist", tmp_path / "site")
    assert plan(path, wheel.name) == [first]


def recorded(wheel):
    """The same wheel, with the hashes in its RECORD that unpacking checks."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(wheel.parent / "files")
    run_python("-m", "wheel", "pack", "--dest-dir", wheel.parent, wheel.parent / "files")
    return wheel
