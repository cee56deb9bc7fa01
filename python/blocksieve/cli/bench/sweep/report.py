"""Checks and times the sweep's calls, and shows them with the lowest speed-up first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from rich import box
from rich.table import Column, Table

from blocksieve.cli.bench.sweep.pairs import Call, Pair
from blocksieve.cli.bench.sweep.shapes import Shape
from blocksieve.cli.bench.torch_platform import TorchDevice
from blocksieve.cli.common import terminal
from blocksieve.cli.common.devices import Cpu, Device, Gpu, device_text
from blocksieve.cli.common.reference import TOLERANCE
from blocksieve.cli.common.timing import Contender, time_bursts

# Both sides are rounded, and a gradient several times.
_TOLERANCES = 4
# Of the other workloads' bursts, since there are many more calls.
_BURST_SHARE = 0.1


def run_sweep(
    calls: Sequence[Call], on_gpu: bool, burst_seconds: float, dtype: str | None, progress: terminal.Progress
) -> dict[str, Any]:
    """The report, as JSON values."""
    name, device = "gpu-sweep" if on_gpu else "cpu-sweep", TorchDevice(Gpu() if on_gpu else Cpu())
    rows, left_out = [], {}
    for call in calls:
        progress(f"{name}: {call.name}")
        cases = [(shape, its) for its in call.dtypes if dtype in (None, its) for shape in call.shapes]
        try:
            rows += [_measure(device, call, *case, _BURST_SHARE * burst_seconds) for case in cases]
        except ImportError as error:
            left_out[call.name] = str(error)
    rows.sort(key=lambda row: row["speedup"])
    return {"name": name, "device": device.describe(), "calls": rows, "left_out": left_out}


def show_sweep(report: dict[str, Any]) -> None:
    console = terminal.console()
    console.print(f"{report['name']}: shapes are batch x heads x queries x keys x dim", style="bold")
    console.print("The input is synthetic, and models have random weights.")
    console.print(device_text(report["device"]))
    numbers = (Column(name, justify="right") for name in ("ms", "torch's", "spread", "speed-up"))
    table = Table("call", "shape", "dtype", *numbers, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for row in report["calls"]:
        times = (f"{1000 * row[name]:.3f}" for name in ("seconds", "torch_seconds"))
        speedup = "WRONG" if row["wrong_result"] else f"{row['speedup']:.2f}"
        table.add_row(row["call"], str(Shape(**row["shape"])), row["dtype"], *times, f"{row['spread']:.0%}", speedup)
    terminal.show(table)
    for call, reason in report["left_out"].items():
        console.print(f"Left out {call}: {reason}")
    console.print()


def _measure(device: Device, call: Call, shape: Shape, dtype: str, burst_seconds: float) -> dict[str, Any]:
    of_q, of_k = (shape.heads, shape.q_tokens), (shape.kv_heads, shape.kv_tokens)
    inputs = [
        device.normal((shape.batch, *sizes, shape.dim), dtype, seed) for seed, sizes in enumerate((of_q, of_k, of_k))
    ]
    tolerance, is_right = _TOLERANCES * TOLERANCE[dtype], True
    if call.unabridged:
        with (pair := call.unabridged(*inputs)).setting:
            is_right = _difference(pair) <= tolerance
    with (pair := call.make(*inputs)).setting:
        difference = _difference(pair)
        is_right &= difference <= tolerance if call.equals_torch else math.isfinite(difference)
        contenders = {"ours": Contender(pair.ours, device.seconds), "theirs": Contender(pair.theirs, device.seconds)}
        timings = time_bursts(contenders, burst_seconds=burst_seconds)
    ours, theirs = timings["ours"], timings["theirs"]
    return {
        "call": call.name,
        "shape": shape._asdict(),
        "dtype": dtype,
        "wrong_result": not is_right,
        "seconds": ours.median,
        "torch_seconds": theirs.median,
        "spread": max(ours.spread, theirs.spread),
        "speedup": theirs.median / ours.median,
    }


def _difference(pair: Pair) -> float:
    result, expected = _flat(pair.ours()), _flat(pair.theirs())
    return float((result - expected).norm() / expected.norm())


def _flat(result: Any) -> torch.Tensor:
    parts = result if isinstance(result, tuple) else (result,)
    device = torch.as_tensor(parts[0]).device  # A number among them is on none.
    return torch.cat([torch.as_tensor(part, device=device).double().flatten() for part in parts])
