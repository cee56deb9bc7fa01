"""`blocksieve doctor` on this machine, and in real environments that are broken on purpose."""

import importlib.util
import json
import os
import platform
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
import torch

import blocksieve as bs
from blocksieve import cli
from blocksieve._abi import library
from blocksieve.cli.doctor import isolation, owners, probes
from support.checkout import ROOT, run, run_python
from support.wheels import make_wheel

LIBRARY = library.library_path().resolve()
DEPENDENCIES = "numpy", "ml_dtypes", "safetensors", "rich", "pygments", "markdown_it", "mdurl", "packaging"
QUICK_START = {"PYTHONDONTWRITEBYTECODE": "", "OMP_NUM_THREADS": 1}
needs_cc = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")


class Environment:
    """A venv with Blocksieve's wheel and its dependencies, no torch, and no GPU."""

    def __init__(self, folder):
        venv.create(folder, symlinks=os.name != "nt")
        self.python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
        self.site = Path(run(self.python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))").strip())
        for name in DEPENDENCIES:
            (self.site / name).symlink_to(Path(importlib.util.find_spec(name).origin).parent)
        source = ROOT / "python"
        files = {path.relative_to(source).as_posix(): path.read_bytes() for path in source.rglob("*.py")}
        self.wheel = make_wheel(folder, "blocksieve", files=files)
        self.pip("install", "--no-index", "--no-compile", self.wheel)

    def pip(self, *arguments):
        run_python("-m", "pip", "--isolated", "--disable-pip-version-check", "--python", self.python, *arguments)

    def command(self, *arguments, **variables):
        program = "import sys, _blocksieve_launcher as launcher; sys.exit(launcher.main())"
        settings = {**QUICK_START, "PYTHONPATH": "", "CUDA_VISIBLE_DEVICES": "", "BLOCKSIEVE_LIBRARY": LIBRARY}
        settings.update(variables)
        environment = {**os.environ, **{name: str(value) for name, value in settings.items()}}
        command = self.python, "-c", program, *arguments
        return subprocess.run(command, capture_output=True, text=True, env=environment, cwd=self.python.parent)

    def doctor(self, status=0, **variables):
        result = self.command("doctor", "--json", **variables)
        assert result.returncode == status, result.stdout + result.stderr
        report = json.loads(result.stdout)
        assert report["passed"] == (status == 0)
        return report


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("environment"))


def problems(report):
    """By code, less those that depend on the GPU of the machine that runs the tests."""
    return {one["code"]: one for one in report["problems"] if one["code"] not in ("gpus-hidden", "no-driver")}


def test_this_machine(device, capsys):
    assert cli.main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["python"], report["torch"]["version"]) == (platform.python_version(), torch.__version__)
    assert report["cpu_isa"] == library.cpu_isa()
    q = torch.empty(1, 1, 1, 128, dtype=torch.bfloat16, device=device)
    best, *rest = bs.backends(q)
    assert {choice["device"]: choice["backend"] for choice in report["backends"]}[str(q.device)] == best
    tests = [test for test in report["self_tests"] if test["device"] == str(q.device)]
    expected = [("numpy", name) for name in (best, *rest) if name != "torch"]
    assert [(test["arrays"], test["backend"]) for test in tests] == [*expected, ("torch", best)]
    assert all(0 < test["relative_error"] < 1e-2 for test in tests)
    if device == "cuda":
        known = torch.cuda.get_device_properties(0)
        assert report["driver"]["gpus"][0] == {
            "name": known.name,
            "capability": f"{known.major}.{known.minor}",
            "shared_bytes": known.shared_memory_per_block_optin,
            "memory_bytes": known.total_memory,
        }


def test_without_torch(environment):
    report = environment.doctor()
    assert (report["torch"], problems(report)) == (None, {})
    assert report["backends"][0]["others"]["torch"] == "torch is not installed"


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("print('noise'); raise OSError('libcudnn.so.9 is missing')", "OSError: libcudnn.so.9 is missing"),
        ("import os; os.abort()", "the process crashed"),
    ],
)
def test_a_broken_torch(environment, tmp_path, source, cause):
    (tmp_path / "torch.py").write_text(source)
    found = problems(environment.doctor(PYTHONPATH=tmp_path))
    assert list(found) == ["torch-broken"]
    assert cause in found["torch-broken"]["problem"]


def test_a_torch_that_hangs(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import threading; threading.Event().wait()")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(isolation, "_PATIENCE_SECONDS", 1)
    assert isolation.isolated(probes.with_torch) == ([], "no answer within 1 s")


@pytest.mark.parametrize("suffix", [".cpython-311-x86_64-linux-gnu.so", ".cp312-win_amd64.pyd", ".so"])
def test_the_owner_of_an_extension_module_is_found(tmp_path, monkeypatch, suffix):
    wheel = make_wheel(tmp_path, "rival", files={f"block_sparse_attn_cuda{suffix}": ""})
    shutil.unpack_archive(wheel, tmp_path / "site", "zip")
    monkeypatch.syspath_prepend(tmp_path / "site")
    owned = [name for name, package in owners.describe().items() if "rival" in package["other_owners"]]
    assert owned == ["block_sparse_attn_cuda"]


def test_an_installed_rival_is_named_and_the_remedy_works(environment, tmp_path):
    files = {"block_sparse_attn/__init__.py": "raise ImportError", "spade/__init__.py": "raise ImportError"}
    environment.pip("install", "--no-index", make_wheel(tmp_path, "rival", files=files))
    try:
        (conflict,) = problems(environment.doctor()).values()
        assert "rival also owns block_sparse_attn and spade" in conflict["problem"]
        assert "`pip uninstall rival`" in conflict["remedy"]
        environment.pip("uninstall", "-y", "rival")
        assert list(problems(environment.doctor())) == ["package-missing"]
    finally:
        environment.pip("install", "--no-index", "--no-compile", "--force-reinstall", "--no-deps", environment.wheel)
    # Mended, but for a stray file of the user's.
    (tmp_path / "spade.py").write_text("raise ImportError")
    (shadowed,) = problems(environment.doctor(PYTHONPATH=tmp_path)).values()
    assert (shadowed["code"], str(tmp_path / "spade.py") in shadowed["problem"]) == ("package-shadowed", True)


@needs_cc
@pytest.mark.parametrize(
    ("name", "body", "cause"),
    [
        ("attention", "return 0;", "has a relative error of"),
        ("attention", "abort();", "crashed"),
        ("backward", "return 0;", "dq at row"),
    ],
)
def test_a_faulty_kernel_fails_the_self_test(environment, tmp_path, name, body, cause):
    """The library is the real one, but for one function, which computes nothing or crashes."""
    (tmp_path / "faulty.c").write_text(f"#include <stdlib.h>\nint blocksieve_{name}(void) {{ {body} }}")
    (tmp_path / "libblocksieve.so").symlink_to(LIBRARY)
    flags = "-shared", "-fPIC", "-Wl,--no-as-needed", f"-Wl,-rpath,{tmp_path}"
    run("cc", *flags, tmp_path / "faulty.c", LIBRARY, "-o", tmp_path / "faulty.so")
    report = environment.doctor(status=1, BLOCKSIEVE_LIBRARY=tmp_path / "faulty.so")
    assert cause in problems(report)["self-test-failed"]["problem"]


def test_a_bad_setting_fails_the_self_test(environment):
    report = environment.doctor(status=1, BLOCKSIEVE_CPU_ISA="avx9")
    assert "BLOCKSIEVE_CPU_ISA is 'avx9'" in problems(report)["bad-setting"]["problem"]


@needs_cc
def test_an_old_driver(environment, tmp_path):
    run("cc", "-shared", "-fPIC", ROOT / "tests" / "cli" / "stand_in_driver.c", "-o", tmp_path / "libcuda.so.1")
    report = environment.doctor(LD_LIBRARY_PATH=tmp_path)
    assert report["driver"]["gpus"] == [
        {"name": "A", "capability": "8.6", "shared_bytes": 99 << 10, "memory_bytes": 24 << 30},
        {"name": "B", "capability": "7.5", "shared_bytes": 64 << 10, "memory_bytes": 16 << 30},
    ]
    assert "for CUDA 11.4, is too old" in problems(report)["driver-too-old"]["problem"]
    assert [choice["backend"] for choice in report["backends"]] == ["cpu", None, None]


def test_a_library_that_does_not_load(environment, tmp_path):
    damaged = tmp_path / "damaged.so"
    damaged.write_bytes(b"not a library")
    problem = problems(environment.doctor(status=1, BLOCKSIEVE_LIBRARY=damaged))["cannot-load"]
    assert str(damaged) in problem["problem"]
    assert "Unset BLOCKSIEVE_LIBRARY" in problem["remedy"]
    # The environment's wheel has no library of its own.
    assert "--force-reinstall" in environment.command("doctor", BLOCKSIEVE_LIBRARY="").stdout
    (line,) = environment.command("demo", BLOCKSIEVE_LIBRARY="").stderr.splitlines()
    assert "is missing from the blocksieve package" in line


def test_a_dependency_that_does_not_load(environment, tmp_path):
    (tmp_path / "ml_dtypes.py").write_text("raise ValueError('ml_dtypes was made for another NumPy')")
    problem = problems(environment.doctor(status=1, PYTHONPATH=tmp_path))["cannot-load"]
    assert "another NumPy" in problem["problem"]
    assert "pip check" in problem["remedy"]
