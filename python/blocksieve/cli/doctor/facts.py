"""Gathers what is true of this machine, and judges none of it."""

from __future__ import annotations

import importlib.util
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import blocksieve
from blocksieve._abi import library
from blocksieve.cli.common import driver
from blocksieve.cli.common.terminal import Progress
from blocksieve.cli.doctor import owners, probes
from blocksieve.cli.doctor.isolation import isolated

_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"


@dataclass(frozen=True)
class Facts:
    version: str
    library: str
    built_backends: list[str]
    python: str
    executable: str
    system: str
    cpu_isa: str | None
    cpu_error: str | None
    settings: dict[str, str]  # the environment variables that bear on the rest
    nvidia_on_bus: bool  # known on Linux alone
    driver: driver.Driver
    gpu_refusal: str | None  # why this build can use no GPU
    torch: probes.Torch | None
    packages: dict[str, owners.Package]
    objections: dict[str, dict[str, str]]  # by device and native back end; empty if it can run
    self_tests: list[probes.SelfTest]

    @property
    def passed(self) -> bool:
        return bool(self.self_tests) and not any(test["failure"] for test in self.self_tests)


def gather(progress: Progress) -> Facts:
    progress("Asking the driver")
    found, failure = isolated(probes.nvidia)
    nvidia = found[0] if found else driver.absent(failure, installed=True)
    gpu_refusal = found[1] if len(found) > 1 else failure
    usable_gpus = [] if gpu_refusal else [f"cuda:{index}" for index in range(len(nvidia["gpus"]))]

    objections, self_tests = {}, []
    for number, device in enumerate(["cpu", *usable_gpus]):
        progress(f"Testing on {device}")
        found, failure = isolated(probes.native, number)
        objections[device] = found[0] if found else dict.fromkeys(library.BACKENDS, "its probe crashed")
        self_tests += found[1:]
        if failure:
            self_tests.append(probes.failed(device, "numpy", None, failure))

    progress("Trying torch")
    torch, torch_tests = _try_torch()
    cpu_isa, cpu_error = _cpu_isa()
    return Facts(
        version=blocksieve.__version__,
        library=str(library.library_path()),
        built_backends=list(library.BACKENDS),
        python=platform.python_version(),
        executable=sys.executable,
        system=platform.platform(),
        cpu_isa=cpu_isa,
        cpu_error=cpu_error,
        settings={
            name: value
            for name, value in sorted(os.environ.items())
            if name.startswith("BLOCKSIEVE_") or name == "CUDA_VISIBLE_DEVICES"
        },
        nvidia_on_bus=_nvidia_on_bus(),
        driver=nvidia,
        gpu_refusal=gpu_refusal,
        torch=torch,
        packages=owners.describe(),
        objections=objections,
        self_tests=self_tests + torch_tests,
    )


def _try_torch() -> tuple[probes.Torch | None, list[probes.SelfTest]]:
    if importlib.util.find_spec("torch") is None:
        return None, []
    found, failure = isolated(probes.with_torch)
    if not found:
        return probes.broken_torch(failure or "importing it ended the process"), []
    torch, *tests = found
    if not torch["error"] and (untested := ["cpu", *torch["devices"]][len(tests) :]):
        tests.append(probes.failed(untested[0], "torch", None, failure or "the process ended early"))
    return torch, tests


def _cpu_isa() -> tuple[str | None, str | None]:
    try:
        return library.cpu_isa(), None
    except ValueError as error:
        return None, str(error)


def _nvidia_on_bus() -> bool:
    return any(
        vendor.read_text().strip() == _NVIDIA_VENDOR
        and vendor.with_name("class").read_text().startswith(_DISPLAY_CLASS)
        for vendor in Path("/sys/bus/pci/devices").glob("*/vendor")
    )
