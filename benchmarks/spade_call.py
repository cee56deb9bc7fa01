"""Time a sparse call through the package spade, as its Wan2.1 text-to-video patch sets it up, beside dense attention.

The input is synthetic: normal values, with each head's queries made alike within the blocks of one of the six schemes,
so that a call has six groups. The dense kernel is cuDNN's on a GPU, and is always given bfloat16.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from blocksieve.cli.bench.torch_platform import TorchPlatform
from blocksieve.cli.common import terminal
from blocksieve.cli.common.devices import Cpu, Device, Gpu, device_text
from blocksieve.cli.common.timing import BURSTS, Contender, add_burst_argument, time_bursts
from spade.core import SparseHeadConfig
from spade.engine import SparseAttnEngine, SparseExecutorTable

Grid = tuple[int, int, int]

WAN = (16, 45, 80), 40  # grid, heads
REHEARSAL = (4, 9, 32), 6
DIM = 128
BLOCKS = (1, 4, 16), (1, 8, 8), (16, 1, 4), (8, 1, 8), (4, 2, 8), (2, 4, 8)
DENSITY, BAND, SINK = 0.17, 2, 10
EXTREMES = {"Max": "max", "Min": "min"}


def estimate(block_q: dict[str, Tensor], block_k: dict[str, Tensor]) -> Tensor:
    ends = block_q["Max"] + block_q["Min"]
    return torch.maximum(ends @ block_k["Max"].mT, ends @ block_k["Min"].mT)


def make_engine(grid: Grid, heads: int, density: float = DENSITY) -> SparseAttnEngine:
    """Of one timestep and one layer, which `call_first` repeats."""
    modes: dict[str, Any] = {
        "inter_select_mode": "topk",
        "intra_select_mode": "topp",
        "q_inter_summarizer_mode": EXTREMES,
        "k_inter_summarizer_mode": EXTREMES,
        "q_intra_summarizer_mode": "MeanSim",
        "symbol_inter_estimator": estimate,
        "attn_dtype": torch.bfloat16,
    }
    table = SparseExecutorTable()
    for block in BLOCKS:
        table.register_config(SparseHeadConfig(grid, DIM, block, block, 40, SINK, **modes))
    policy = int(density * (math.prod(grid) // 64)), 0.99, BAND
    return SparseAttnEngine(table, lambda **_: policy, 1, 1, 1, heads, grid, backend="cuda", is_record_sparse_rate=True)


def call_first(engine: SparseAttnEngine, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    engine.reset()
    return engine(q=q, k=k, v=v)


def make_inputs(grid: Grid, heads: int, device: Device) -> list[Tensor]:
    q, k, v = (device.normal((1, math.prod(grid), heads, DIM), "bfloat16", seed) for seed in range(3))
    for scheme, block in enumerate(BLOCKS):
        queries = q.view(*grid, heads, DIM)[:, :, :, scheme :: len(BLOCKS)]
        counts = (math.ceil(size / side) for size, side in zip(grid, block))
        shared = device.normal((*counts, *queries.shape[3:]), "bfloat16", 3 + scheme)
        for axis, side in enumerate(block):
            shared = shared.repeat_interleave(side, axis).narrow(axis, 0, grid[axis])
        queries.add_(shared).mul_(math.sqrt(0.5))
    return [q, k, v]


def kernel_times(call: Contender) -> list[str]:
    """The GPU's kernels and copies of one call, the slowest first."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        call.result()
        torch.cuda.synchronize()
    kernels = [event for event in profile.key_averages() if event.device_type.name == "CUDA"]
    kernels.sort(key=lambda kernel: -kernel.device_time_total)
    return [f"{kernel.device_time_total / 1000:7.3f} ms in {kernel.count:3}: {kernel.key[:150]}" for kernel in kernels]


def execute(options: argparse.Namespace) -> int:
    grid, heads = REHEARSAL if options.rehearse else WAN
    platform = TorchPlatform(Cpu() if options.rehearse else Gpu())
    device, engine = platform.device, make_engine(grid, heads)
    print(device_text(device.describe()))
    q, k, v = make_inputs(grid, heads, device)
    contenders = {
        "dense": platform.peer(platform.dense_kernel, [tensor.transpose(1, 2) for tensor in (q, k, v)]),
        "spade, bfloat16": Contender(partial(call_first, engine, q, k, v), device.seconds),
        "spade, float32 q and k": Contender(partial(call_first, engine, q.float(), k.float(), v), device.seconds),
    }
    out, from_float32 = (contender.result() for contender in list(contenders.values())[1:])
    if not (out.isfinite().all() and torch.equal(out.float(), from_float32)):
        terminal.progress("the results differ, or are not finite")
        return 1
    del out, from_float32
    groups, kept = len(set(engine.sparse_pattern.flatten().tolist())), 1 - engine.sparse_rate.float().mean().item()
    print(f"synthetic input, grid {grid}, {heads} heads in {groups} groups, {kept:.1%} of the blocks kept")
    timings = time_bursts(contenders, BURSTS, options.burst_ms / 1000)
    for name, timing in timings.items():
        ratio = timings["dense"].median / timing.median
        print(f"  {name + ':':25}{1000 * timing.median:7.2f} ms, spread {timing.spread:.1%}, {ratio:.2f} x dense")
    if options.kernels and not options.rehearse:  # Last, because launches stay slower once the profiler has run.
        print("kernels, with float32 q and k", *kernel_times(contenders["spade, float32 q and k"]), sep="\n  ")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = terminal.Parser(description=__doc__)
    add_burst_argument(parser)
    parser.add_argument("--kernels", action="store_true", help="also list the time of each kernel on the GPU")
    parser.add_argument("--rehearse", action="store_true", help="run a tiny grid on the CPU, whose times mean nothing")
    return terminal.execute(parser, execute, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
