"""What `blocksieve doctor` concludes about machines that are described to it. All of them are made up."""

import dataclasses
import json

import pytest

from blocksieve.cli.common import driver
from blocksieve.cli.doctor import choice, diagnosis, probes
from blocksieve.cli.doctor import command as doctor
from blocksieve.cli.doctor.facts import Facts

ON_CPU = {"sm90": "the tensors are on the CPU", "sm80": "the tensors are on the CPU", "cpu": ""}
NOT_HOPPER = {"sm90": "not 9.0", "sm80": "", "cpu": "no"}
INSUFFICIENT = "no usable GPU: CUDA driver version is insufficient for CUDA runtime version"
NO_KERNELS = "UnsupportedError: this build has no kernels for this GPU's compute capability"
PASSED = {"device": "cpu", "arrays": "numpy", "backend": "cpu", "relative_error": 1e-7, "failure": None}


def nvidia(capability="9.0", cuda="12.8", count=1, name="Test GPU"):
    gpu = {"name": name, "capability": capability, "shared_bytes": 227 << 10, "memory_bytes": 80 << 30}
    return {**driver.absent(installed=True), "release": "570.1", "cuda": cuda, "gpus": [gpu] * count}


def failing(status):
    return {**driver.absent(f"cuInit gave error {status}", installed=True), "status": status}


def torch(**changes):
    facts = {"version": "2.10.0", "error": None, "cuda": "12.8", "rocm": None, "devices": {"cuda:0": "Test GPU"}}
    return {**facts, "architectures": ["sm_75", "sm_80", "sm_90"], **changes}


def spade(location="/env/spade/__init__.py", beside=True, owners=()):
    return {"spade": {"location": location, "beside_blocksieve": beside, "other_owners": list(owners)}}


def failure(text, arrays="numpy"):
    return [PASSED, probes.failed("cuda:0", arrays, "sm90", text)]


def machine(**changes):
    healthy = Facts(
        version="1.0",
        library="/env/libblocksieve.so",
        built_backends=["sm90", "sm80", "cpu"],
        python="3.11.0",
        executable="/env/python",
        system="Linux",
        cpu_isa="avx2",
        cpu_error=None,
        settings={},
        nvidia_on_bus=True,
        driver=nvidia(),
        gpu_refusal=None,
        torch=torch(),
        packages=spade(),
        objections={"cpu": ON_CPU, "cuda:0": {"sm90": "", "sm80": "", "cpu": "no"}},
        self_tests=[PASSED],
    )
    if changes.get("gpu_refusal"):
        changes = {"objections": {"cpu": ON_CPU}, **changes}
    return dataclasses.replace(healthy, **changes)


NO_GPU = {"driver": driver.absent(), "nvidia_on_bus": False, "gpu_refusal": "no driver"}
AMD = machine(**NO_GPU, torch=torch(cuda=None, rocm="6.2", architectures=["gfx1100"]))
CPU_BUILD = machine(built_backends=["cpu"], gpu_refusal="this build is CPU-only", driver=nvidia(count=8))
TURING = {"driver": nvidia("7.5"), "objections": {"cpu": ON_CPU, "cuda:0": dict.fromkeys(ON_CPU, "too old")}}


@pytest.mark.parametrize(
    "facts",
    [
        machine(),
        machine(torch=None),
        machine(driver=nvidia(cuda="12.0")),
        machine(**NO_GPU, torch=torch(devices={})),
        machine(**NO_GPU, torch=torch(cuda=None, devices={}), built_backends=["cpu"]),
        AMD,
    ],
)
def test_healthy_machines(facts):
    assert diagnosis.problems(facts) == []


@pytest.mark.parametrize(
    ("code", "facts", "cause", "remedy"),
    [
        ("no-driver", machine(driver=driver.absent()), "no driver", "525 or later"),
        ("driver-too-old", machine(driver=nvidia(cuda="11.8"), gpu_refusal=INSUFFICIENT), "11.8", "525 or later"),
        ("driver-too-old", machine(gpu_refusal=INSUFFICIENT), "12.8", "580 or later, or install a wheel"),
        ("driver-broken", machine(driver=failing(803)), "error 803", "Restart"),
        ("driver-broken", machine(driver=failing(34)), "error 34", "stubs folder"),
        ("driver-broken", machine(driver=failing(100)), "error 100", "--gpus all"),
        ("driver-broken", machine(gpu_refusal="the GPU is busy"), "the GPU is busy", "Restart"),
        ("gpus-hidden", machine(driver=failing(100), settings={"CUDA_VISIBLE_DEVICES": ""}), "is ''", "Unset"),
        ("cpu-only-build", CPU_BUILD, "Test GPU", "nvcc"),
        ("gpu-too-old", machine(**TURING), "7.5", "torch tensors"),
        ("torch-broken", machine(torch=probes.broken_torch("no libcudnn")), "no libcudnn", "pip uninstall torch"),
        ("torch-too-old", machine(torch=torch(version="2.3.1+cu121")), "2.3.1", "2.4 or later"),
        ("torch-without-cuda", machine(torch=torch(cuda=None, devices={})), "without CUDA", "CUDA 12.x"),
        ("torch-without-code", machine(driver=nvidia("12.0")), "12.0; it has sm_75 sm_80", "12.8 or later"),
        ("driver-too-old-for-torch", machine(torch=torch(cuda="13.0", devices={})), "13.0", "580 or later"),
        ("torch-without-gpu", machine(torch=torch(devices={})), "cannot use", "pip uninstall torch"),
        ("package-conflict", machine(packages=spade(owners=["rival"])), "rival also owns spade", "uninstall rival"),
        ("package-shadowed", machine(packages=spade("/home/spade.py", False)), "/home/spade.py", "Rename"),
        ("package-missing", machine(packages=spade(None, False)), "spade", "--force-reinstall"),
        ("bad-setting", machine(cpu_isa=None, cpu_error="ISA is 'x'"), "ISA is 'x'", "Unset"),
        ("self-test-failed", machine(self_tests=failure(NO_KERNELS)), "cuda:0", "TORCH_CUDA_ARCH_LIST"),
        ("self-test-failed", machine(self_tests=failure("PTX of an unsupported toolchain")), "PTX", "Update the"),
        ("self-test-failed", machine(self_tests=failure("out of memory")), "sm90", "Free some"),
        ("self-test-failed", machine(self_tests=failure("Numpy is not available", "torch")), "torch", "a NumPy"),
        ("self-test-failed", machine(self_tests=failure("row 3 is wrong")), "row 3", "report it"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_problem_is_named_once_with_its_remedy(code, facts, cause, remedy, capsys):
    doctor.show(facts, as_json=True)
    report = json.loads(capsys.readouterr().out)
    (problem,) = report["problems"]
    assert (problem["code"], report["passed"]) == (code, code != "self-test-failed")
    assert cause in problem["problem"]
    assert remedy in problem["remedy"]
    doctor.show(facts, as_json=False)
    assert f"Problem: {problem['problem']}\nRemedy:  {problem['remedy']}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("target", "served", "unserved"),
    [
        ("sm_80", "8.0 8.9", "7.5 9.0"),
        ("sm_86", "8.6 8.9", "8.0"),
        ("sm_100a", "10.0", "10.3"),
        ("sm_120f", "12.0 12.1", "10.0 13.0"),
        ("compute_90", "9.0 12.0", "8.9"),
        ("compute_90a", "9.0", "10.0"),
    ],
)
def test_which_gpus_torch_has_code_for(target, served, unserved):
    for capability in f"{served} {unserved}".split():
        found = diagnosis.problems(machine(driver=nvidia(capability), torch=torch(architectures=[target])))
        assert ("torch-without-code" in {problem.code for problem in found}) == (capability in unserved.split())


@pytest.mark.parametrize(
    ("facts", "backend", "other", "reason"),
    [
        (machine(), "sm90", "sm80", "sm90 is faster"),
        (machine(driver=nvidia("14.0"), objections={"cpu": ON_CPU, "cuda:0": NOT_HOPPER}), "sm80", "sm90", "not 9.0"),
        (machine(**TURING), "torch", "sm80", "too old"),
        (machine(**TURING, torch=None), None, "torch", "torch is not installed"),
        (machine(**TURING, torch=torch(architectures=["sm_80"])), None, "torch", "torch has no code for this GPU"),
        (machine(gpu_refusal=INSUFFICIENT), "torch", "sm90", INSUFFICIENT),
        (machine(self_tests=failure(NO_KERNELS)), "sm80", "sm90", NO_KERNELS.partition(": ")[2]),
        (CPU_BUILD, "torch", "sm80", "this build is CPU-only"),
        (AMD, "torch", "sm80", "it does not serve this kind of GPU"),
    ],
)
def test_the_back_end_of_a_gpu_and_why_not_another(facts, backend, other, reason):
    on_cpu, on_gpu, *_ = choice.choices(facts)
    assert (on_cpu.backend, on_gpu.device, on_gpu.backend) == ("cpu", "cuda:0", backend)
    assert on_gpu.others[other] == reason
    assert {backend, *on_gpu.others} >= {"sm90", "sm80", "cpu", "torch"}


def test_the_table_shows_a_gpu_and_its_name_stays_text(capsys):
    doctor.show(machine(driver=nvidia(name="[bold]H\x1b[2J")), as_json=False)
    printed = capsys.readouterr().out
    assert r"[bold]H\x1b[2J, compute capability 9.0, 227 KiB of shared memory per block, 80 GiB" in printed
    assert "570.1, for CUDA 12.8" in printed
    assert "on cuda:0: sm90" in printed
    assert printed.endswith("The self-test passed. No problems found.\n")
