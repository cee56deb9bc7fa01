"""pip builds the package from each kind of source, on a machine with no nvcc. tools/test-source-installs runs this."""

import os
import shutil
import tarfile
from pathlib import Path

import pytest

from support.checkout import ROOT, run, run_python

pytestmark = pytest.mark.timeout(1200)
# For the builds that test only how the source arrives.
UNOPTIMIZED = "-Ccmake.build-type=Unoptimized"
REPORT = """
import importlib.util, numpy, blocksieve as bs
q = numpy.ones((1, 1, 70, 8), numpy.float32)
print(*bs._abi.library.BACKENDS, (bs.attention(q, q, 3 * q) == 3).all())
packages = "block_sparse_attn", "block_sparse_attn_cuda", "spade", "spade_hy", "spade_utils"
print(*(bool(importlib.util.find_spec(name)) for name in packages))
"""
WORKS = "cpu True\nTrue True True True True\n"


@pytest.fixture(autouse=True)
def _no_nvcc(monkeypatch):
    folders = [folder for folder in os.get_exec_path() if not shutil.which("nvcc", path=folder)]
    monkeypatch.setenv("PATH", os.pathsep.join(folders))
    for name in "CUDACXX", "CUDA_HOME", "CUDA_PATH":
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("CMAKE_ARGS", "-DCMAKE_IGNORE_PATH=/usr/local/cuda/bin")


@pytest.fixture
def python(tmp_path):
    run_python("-m", "venv", "--without-pip", tmp_path / "environment")
    return tmp_path / "environment" / "bin" / "python"


@pytest.fixture
def repository(tmp_path):
    """The working tree, committed."""
    folder = tmp_path / "a repository"
    for name in run("git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    git = "git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "commit.gpgsign=no"
    for command in ["init"], ["add", "."], ["commit", "--message=All"]:
        run(*git, *command)
    return folder


def install(python, *arguments):
    run_python("-m", "pip", "--python", python, "install", "--no-compile", *arguments)


def test_the_sdist_builds_with_one_job_at_a_time_and_says_that_it_is_cpu_only(python, tmp_path, monkeypatch):
    run_python("-m", "build", "--sdist", "--outdir", tmp_path, ROOT)
    (sdist,) = tmp_path.glob("*.tar.gz")
    with tarfile.open(sdist) as archive:
        assert not [name for name in archive.getnames() if name.endswith((".so", ".pyc", ".gitmodules"))]

    # A compiler that starts beside another finds the lock taken, and fails.
    monkeypatch.setenv("CMAKE_CXX_COMPILER_LAUNCHER", f"flock;--nonblock;{tmp_path / 'lock'}")
    monkeypatch.setenv("MAX_JOBS", "1")
    install(python, "--log", tmp_path / "log", "-Ccmake.define.BLOCKSIEVE_STRICT=ON", sdist)
    assert (tmp_path / "lock").exists()
    assert "CPU-only" in (tmp_path / "log").read_text()
    assert run(python, "-c", REPORT) == WORKS

    library = run(python, "-c", "import blocksieve; print(blocksieve._abi.library.library_path())").strip()
    assert Path(library).is_relative_to(tmp_path)
    install(python, "pytest", "pytest-timeout")
    tests = "tests/core/test_library.py", "tests/arrays/test_numpy_alone.py"
    run(python, "-m", "pytest", "--noconftest", *map(ROOT.joinpath, tests))


def test_a_git_url(python, repository):
    install(python, UNOPTIMIZED, f"git+{repository.as_uri()}")
    shutil.rmtree(repository)
    assert run(python, "-c", REPORT) == WORKS


def test_an_editable_install_follows_its_source(python, repository):
    install(python, UNOPTIMIZED, "--editable", repository)
    with (repository / "python" / "blocksieve" / "__init__.py").open("a") as source:
        source.write('print("edited")\n')
    assert run(python, "-c", REPORT) == "edited\n" + WORKS
