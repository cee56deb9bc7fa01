"""Time the kernels on random input, beside their peers and their targets."""

from __future__ import annotations

import argparse
import importlib.util
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from blocksieve._abi.errors import UnsupportedError
from blocksieve.cli.bench import table, targets
from blocksieve.cli.bench.cases import Case, Kernel
from blocksieve.cli.bench.platform import Platform
from blocksieve.cli.bench.runner import run_cases
from blocksieve.cli.common import outputs, terminal
from blocksieve.cli.common.devices import DTYPES, Cpu, Gpu, rehearse
from blocksieve.cli.common.timing import BURSTS, add_burst_argument

_FAULT = 1
_UNFORCED = "auto"
_SWEEPS = "cpu-sweep", "gpu-sweep"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    names = ", ".join(_workload_names())
    parser.add_argument(
        "workloads", nargs="*", metavar="WORKLOAD", help=f"{names} (default: all that can run here, but the sweeps)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of tables")
    parser.add_argument("--out", type=Path, metavar="FILE", help="also write the JSON to this file")
    parser.add_argument("--block", type=terminal.block_option, metavar="QxK", help="only the cases with this block")
    parser.add_argument("--dtype", choices=list(DTYPES), help="only the cases in this dtype")
    parser.add_argument(
        "--pass", dest="pass_", choices=("forward", "backward", "video"), help="only the cases of this pass"
    )
    parser.add_argument(
        "--backend",
        choices=list(dict.fromkeys(kernel.backend or _UNFORCED for kernel in Kernel)),
        help=f"only the cases that force this back end; {_UNFORCED}: those that force none",
    )
    parser.add_argument("--no-peers", action="store_true", help="leave out FlashAttention, FlexAttention and Sol-Attn")
    parser.add_argument("--no-torch", action="store_true", help="run as if torch were not installed")
    add_burst_argument(parser)


def execute(options: argparse.Namespace) -> int:
    burst_seconds = options.burst_ms / 1000
    with outputs.replacing(options.out) if options.out else nullcontext() as file:
        chosen = _choose_cases(options)
        if not options.workloads or set(options.workloads) - {*_SWEEPS}:
            chosen = _differentiable(_runnable(chosen, insist=bool(options.workloads)), use_torch=not options.no_torch)
        sweeps = [_sweep(name, options) for name in _SWEEPS if name in options.workloads]
        groups, failures = [], []
        for workload in dict.fromkeys(case.workload for case in chosen):
            its_cases = [case for case in chosen if case.workload == workload]
            try:
                platform = find_platform(workload.on_gpu, use_torch=not options.no_torch)
                groups.append(run_cases(its_cases, platform, burst_seconds, terminal.progress))
            except (RuntimeError, MemoryError) as error:  # the figures of the other workloads are still wanted
                failures.append(f"{workload.title} failed: " + str(error).partition("\n")[0])
                terminal.progress(failures[-1])
                continue
            if not options.json:
                table.show_group(groups[-1])
        summary = {**table.summarise(groups), "failed_workloads": len(failures)}
        summary["wrong_results"] += sum(row["wrong_result"] for sweep in sweeps for row in sweep["calls"])
        method = {"input": "synthetic: normal random values", "bursts": BURSTS, "burst_seconds": burst_seconds}
        text = terminal.json_text(
            {**method, "summary": summary, "failures": failures, "workloads": groups, "sweeps": sweeps}
        )
        if file:
            file.write(text.encode())
    print(text.rstrip() if options.json else table.summary_text(summary))
    return _FAULT if summary["wrong_results"] or failures else 0


def find_platform(on_gpu: bool, use_torch: bool = True) -> Platform:
    """Through torch, with its peers, where it is installed and can use the device."""
    device = Gpu() if on_gpu else Cpu()
    if use_torch and importlib.util.find_spec("torch"):
        from blocksieve.cli.bench.torch_platform import TorchPlatform

        if TorchPlatform.can_use(device):
            return TorchPlatform(device)
    return Platform(device)


def _sweep(name: str, options: argparse.Namespace) -> dict[str, Any]:
    if options.no_torch or not importlib.util.find_spec("torch"):
        raise ValueError(f"{name} needs torch, which it compares with")
    if options.block or options.pass_ or options.backend:
        raise ValueError(f"{name} takes none of --block, --pass and --backend")
    from blocksieve.cli.bench.sweep.calls import CPU_CALLS, GPU_CALLS
    from blocksieve.cli.bench.sweep.report import run_sweep, show_sweep

    on_gpu = name == "gpu-sweep"
    if on_gpu and find_platform(on_gpu).dense_kernel is Kernel.OURS:
        raise ValueError(f"{name} needs a GPU that torch can use")
    report = run_sweep(
        GPU_CALLS if on_gpu else CPU_CALLS, on_gpu, options.burst_ms / 1000, options.dtype, terminal.progress
    )
    if not options.json:
        show_sweep(report)
    return report


def _workload_names() -> list[str]:
    return [*dict.fromkeys(case.workload.name for case in targets.CASES), *_SWEEPS]


def _choose_cases(options: argparse.Namespace) -> list[Case]:
    for name in options.workloads:
        if name not in _workload_names():
            raise ValueError(f"there is no workload {name!r}, expected one of {', '.join(_workload_names())}")
    return [
        case
        for case in targets.CASES
        if (not options.workloads or case.workload.name in options.workloads)
        and not (options.no_peers and case.needs_peer)
        and options.dtype in (None, case.workload.dtype)
        and options.block in (None, case.pattern and case.pattern.block)
        and options.pass_ in (None, case.workload.pass_name)
        and options.backend in (None, case.kernel.backend or _UNFORCED)
    ]


def _runnable(chosen: list[Case], insist: bool) -> list[Case]:
    """The cases that this machine can run. With `insist`, that must be all of them."""
    if need_gpu := [case.workload for case in chosen if case.workload.on_gpu]:
        try:
            rehearse(Gpu(), need_gpu[0].dtype, need_gpu[0].dim)
        except UnsupportedError as error:
            chosen = [case for case in chosen if not case.workload.on_gpu]
            if insist or not chosen:
                raise ValueError(f"{need_gpu[0].name} needs a GPU: {error}") from error
            terminal.progress(f"Leaving out the GPU workloads: {error}")
    if not chosen:
        raise ValueError("no case of these workloads has this --block, --dtype, --pass and --backend")
    return chosen


def _differentiable(chosen: list[Case], use_torch: bool) -> list[Case]:
    """Leaves out the backward cases of a device that torch does not serve, since gradients come from its autograd."""
    devices = {case.workload.on_gpu for case in chosen if case.workload.backward}
    unserved = {on_gpu for on_gpu in devices if find_platform(on_gpu, use_torch).dense_kernel is Kernel.OURS}
    kept = [case for case in chosen if not (case.workload.backward and case.workload.on_gpu in unserved)]
    if not kept:
        raise ValueError("the backward pass needs a torch that can use the device")
    if unserved:
        terminal.progress("Leaving out the backward pass: it needs a torch that can use the device")
    return kept
