"""The release wheel that the variable WHEEL names, which is installed in this environment."""

import hashlib
import importlib.metadata
import os
import platform
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

import blocksieve as bs
from blocksieve._abi import library
from support.checkout import HEADER, ROOT, run, run_python
from support.wheels import pip_install

WHEEL = Path(os.environ["WHEEL"])
LIBRARY = library.library_path()
PLATFORM = "win_amd64" if sys.platform == "win32" else f"manylinux_2_28_{platform.machine()}"
PACKAGES = {"blocksieve", "block_sparse_attn", "block_sparse_attn_cuda", "spade", "spade_hy", "spade_utils"}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="is about ELF files")


@pytest.fixture(scope="module")
def archive():
    with zipfile.ZipFile(WHEEL) as opened:
        yield opened


def test_the_installed_library_is_the_wheels(archive):
    assert LIBRARY.read_bytes() == archive.read(f"blocksieve/lib/{LIBRARY.name}")


def test_it_is_small_and_serves_every_python():
    assert WHEEL.name == f"blocksieve-{bs.__version__}-py3-none-{PLATFORM}.whl"
    assert WHEEL.stat().st_size < 50e6


def test_it_holds_the_packages_the_header_and_the_cmake_package(archive):
    names = {name for name in archive.namelist() if not name.endswith("/")}
    assert {name.partition("/")[0] for name in names} == PACKAGES | {
        "_blocksieve_launcher",
        f"blocksieve-{bs.__version__}.dist-info",
    }
    modules = {path.relative_to(ROOT / "python").as_posix() for path in (ROOT / "python").rglob("*.py")}
    assert {name for name in names if name.endswith((".py", ".pyc"))} == modules
    assert {f"{package}/py.typed" for package in PACKAGES} <= names
    assert {f"blocksieve/lib/cmake/blocksieve/blocksieve-config{part}.cmake" for part in ("", "-version")} <= names
    assert archive.read("blocksieve/include/blocksieve.h") == HEADER.read_bytes()


def test_it_requires_no_torch_no_toolkit_and_no_other_attention_package():
    requirements = map(Requirement, importlib.metadata.requires("blocksieve"))
    needed = {each.name for each in requirements if "extra" not in str(each.marker)}
    assert {name.replace("_", "-") for name in needed} == {"numpy", "ml-dtypes", "safetensors", "rich", "packaging"}


def test_it_has_machine_code_for_every_gpu_and_ptx_for_later_ones():
    def targets(kind):
        return set(re.findall(r"\.sm_(\w+)\.", run("cuobjdump", f"--list-{kind}", LIBRARY)))

    assert list(library.BACKENDS) == ["sm90", "sm80", "cpu"]
    assert targets("elf") == {"80", "89", "90", "90a", "100", "120"}
    assert targets("ptx") == {"80"}


def test_the_ptx_has_every_portable_kernel_and_is_of_cuda_12():
    """CUDA 13 would need driver 580."""
    ptx = run("cuobjdump", "--dump-ptx", LIBRARY)
    machine_code = run("cuobjdump", "--dump-resource-usage", "--gpu-architecture=sm_80", LIBRARY)
    kernels = set(re.findall(r"Function (\S+):", machine_code))
    assert kernels
    assert set(re.findall(r"\.entry (\w+)", ptx)) == kernels
    assert set(re.findall(r"^\.version (\S+)", ptx, re.MULTILINE)) == {"8.8"}  # that of CUDA 12.9


@linux_only
def test_auditwheel_agrees_with_the_tag():
    report = " ".join(run_python("-m", "auditwheel", "show", WHEEL).split())
    assert int(re.search(r'following platform tag: "manylinux_2_(\d+)_', report)[1]) <= 28


@linux_only
def test_the_library_brings_its_cxx_runtime_and_searches_no_folder():
    dynamic = run("readelf", "--dynamic", LIBRARY)
    assert "libc.so.6" in dynamic
    assert not re.search(r"libstdc\+\+|\(R(UN)?PATH\)", dynamic)


def test_the_demo_runs_with_no_compiler_no_toolkit_and_no_torch(tmp_path):
    assert not list(importlib.metadata.distributions(name="torch"))
    environment = {name: value for name, value in os.environ.items() if "CUDA" not in name} | {"PATH": str(tmp_path)}
    command = shutil.which("blocksieve", path=sysconfig.get_path("scripts")), "demo"
    report = subprocess.check_output(command, env=environment, cwd=tmp_path, text=True)
    assert 0 < float(re.search(r"Relative error +(\S+)", report)[1]) < 0.025


def test_pip_installs_it_from_the_index_with_hashes_required(tmp_path):
    (tmp_path / "wheels").mkdir()
    shutil.copy(WHEEL, tmp_path / "wheels")
    run_python(ROOT / "tools" / "wheel_index.py", tmp_path / "wheels", tmp_path / "site")
    pins = tmp_path / "pins.txt"
    pins.write_text(f"blocksieve=={bs.__version__} --hash=sha256:{hashlib.sha256(WHEEL.read_bytes()).hexdigest()}")
    serve = sys.executable, "-u", "-m", "http.server", "--bind", "127.0.0.1", "0"
    with subprocess.Popen(serve, cwd=tmp_path / "site", stdout=subprocess.PIPE, text=True) as server:
        try:
            url = re.search(r"\((http://.*)\)", server.stdout.readline())[1]
            result = pip_install(tmp_path / "target", "--index-url", url, "--require-hashes", "--no-deps", "-r", pins)
        finally:
            server.terminate()
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "target" / "blocksieve" / "lib" / LIBRARY.name).read_bytes() == LIBRARY.read_bytes()
