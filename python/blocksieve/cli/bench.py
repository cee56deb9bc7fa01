"""Time the kernels on random input, beside their peers and their targets."""

from __future__ import annotations

import argparse
import importlib.util
from contextlib import nullcontext
from pathlib import Path

from blocksieve._native import UnsupportedError
from blocksieve.cli import outputs, terminal
from blocksieve.cli.benchmark import cases, table
from blocksieve.cli.benchmark.cases import Kernel
from blocksieve.cli.benchmark.platform import Platform
from blocksieve.cli.benchmark.runner import run_cases
from blocksieve.cli.devices import Cpu, Gpu, rehearse
from blocksieve.cli.timing import BURST_SECONDS, BURSTS

_WRONG_RESULT = 1
_LONGEST_BURST_MS = 60_000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(_workload_names())
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"{names} (default: all that can run here)")
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the JSON to this file")
    parser.add_argument("--no-peers", action="store_true", help="leave out FlashAttention-2 and FlexAttention")
    parser.add_argument("--no-torch", action="store_true", help="run as if torch were not installed")
    parser.add_argument(
        "--burst-ms",
        type=float,
        default=1000 * BURST_SECONDS,
        metavar="MS",
        help="length of a timed burst (default: %(default).0f; shorter ones flatter a GPU)",
    )


def execute(options: argparse.Namespace) -> int:
    if not 0 < options.burst_ms <= _LONGEST_BURST_MS:
        raise ValueError(f"--burst-ms is {options.burst_ms:g}, expected a value in (0, {_LONGEST_BURST_MS}]")
    burst_seconds = options.burst_ms / 1000
    with outputs.replacing(options.out) if options.out else nullcontext() as file:
        chosen = _choose_cases(options.workloads)
        if options.no_peers:
            chosen = [case for case in chosen if case.kernel not in (Kernel.FLASH2, Kernel.FLEX)]
        groups = []
        for workload in dict.fromkeys(case.workload for case in chosen):
            platform = find_platform(workload.on_gpu, use_torch=not options.no_torch)
            its_cases = [case for case in chosen if case.workload == workload]
            groups.append(run_cases(its_cases, platform, burst_seconds, terminal.progress))
            if not options.json:
                table.show_group(groups[-1])
        summary = table.summarise(groups)
        method = {"input": "synthetic: normal random values", "bursts": BURSTS, "burst_seconds": burst_seconds}
        text = terminal.json_text({**method, "summary": summary, "workloads": groups})
        if file:
            file.write(text.encode())
    print(text.rstrip() if options.json else table.summary_text(summary))
    return _WRONG_RESULT if summary["wrong_results"] else 0


def find_platform(on_gpu: bool, use_torch: bool = True) -> Platform:
    """Through torch, with its peers, where it is installed and can use the device."""
    device = Gpu() if on_gpu else Cpu()
    if use_torch and importlib.util.find_spec("torch"):
        from blocksieve.cli.benchmark.torch_platform import TorchPlatform

        if TorchPlatform.can_use(device):
            return TorchPlatform(device)
    return Platform(device)


def _workload_names() -> list[str]:
    return list(dict.fromkeys(case.workload.name for case in cases.CASES))


def _choose_cases(names: list[str]) -> list[cases.Case]:
    for name in names:
        if name not in _workload_names():
            raise ValueError(f"there is no workload {name!r}, expected one of {', '.join(_workload_names())}")
    chosen = [case for case in cases.CASES if not names or case.workload.name in names]
    if need_gpu := [case.workload for case in chosen if case.workload.on_gpu]:
        try:
            rehearse(Gpu(), need_gpu[0].dtype, need_gpu[0].dim)
        except UnsupportedError as error:
            if names:
                raise ValueError(f"{need_gpu[0].name} needs a GPU: {error}") from error
            terminal.progress(f"Leaving out the GPU workloads: {error}")
            return [case for case in chosen if not case.workload.on_gpu]
    return chosen
