"""Time a call through the package block_sparse_attn against the same work through blocksieve.attention.

All get the same tensors, laid out as [tokens, heads, dim], and must give the same bits. The package and `from_dense`
start from a bool mask in each call; `ready` is given its BlockMask.
"""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

import blocksieve
from block_sparse_attn import block_sparse_attn_func
from blocksieve.cli.bench.masks import Pattern, make_blocks
from blocksieve.cli.bench.torch_platform import TorchDevice
from blocksieve.cli.common import terminal
from blocksieve.cli.common.devices import Cpu, Device, Gpu, device_text
from blocksieve.cli.common.timing import BURSTS, Contender, time_bursts
from blocksieve.cli.common.workloads import FLASHVSR, LLM_PREFILL, Workload

BLOCK = (128, 128)
CASES = (
    (FLASHVSR, Pattern(0.125, BLOCK, "uneven")),
    (FLASHVSR, Pattern(0.5, BLOCK, "uneven")),
    (LLM_PREFILL, Pattern(0.2, BLOCK)),
)
BURST_SECONDS = 0.06
# Few enough that the GPU's queue of launches does not fill and hold the host back.
HOST_REPEATS = 10

Calls = dict[str, Callable[[], Tensor]]


def make_calls(workload: Workload, pattern: Pattern, device: Device) -> Calls:
    packed = [tensor[0].transpose(0, 1).contiguous() for tensor in workload.inputs(device)]
    q, k, v = (tensor.transpose(0, 1)[None] for tensor in packed)
    blocks = device.upload(make_blocks(workload, pattern))
    tokens = workload.q_tokens, workload.kv_tokens
    lists = [q.new_tensor(values, dtype=torch.int32) for values in ([0, tokens[0]], [0, tokens[1]], [1] * q.shape[1])]
    attend = partial(blocksieve.attention, q, k, v, causal=workload.causal)
    arguments: list[Any] = [*packed, *lists, None, blocks, *tokens]
    options: dict[str, Any] = {"is_causal": workload.causal}
    return {
        "package": lambda: block_sparse_attn_func(*arguments, **options),
        "from_dense": lambda: attend(blocksieve.BlockMask.from_dense(blocks, BLOCK)),
        "ready": partial(attend, blocksieve.BlockMask.from_dense(blocks, BLOCK)),
    }


def make_contenders(calls: Calls, device: Device) -> dict[tuple[str, str], Contender]:
    def waited(call: Callable[[], Tensor]) -> None:
        call()
        device.wait()

    def host_seconds(work: Callable[[], object]) -> float:
        device.wait()
        return Cpu().seconds(work)

    contenders = {}
    for name, call in calls.items():
        contenders["queued", name] = Contender(call, device.seconds)
        contenders["waited for", name] = Contender(partial(waited, call), host_seconds)
        contenders["host", name] = Contender(call, host_seconds, repeats=HOST_REPEATS)
    return contenders


def kernel_names(call: Callable[[], Tensor]) -> list[str]:
    """In the order of their launches, each with its microseconds."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA], acc_events=True) as profile:
        call()
        torch.cuda.synchronize()
    events: Any = profile.events()
    kernels = [event for event in events if event.device_type.name == "CUDA"]
    noise = re.compile(r"^void |blocksieve::|\(anonymous namespace\)::")
    return [f"{noise.sub('', kernel.name)[:120]}: {kernel.time_range.elapsed_us():.1f} us" for kernel in kernels]


def show_times(calls: Calls, device: Device) -> None:
    timings = time_bursts(make_contenders(calls, device), BURSTS, BURST_SECONDS)
    for watch in dict.fromkeys(watch for watch, _ in timings):
        us = {name: 1e6 * timings[watch, name].median for name in calls}
        ratios = ", ".join(f"{us['package'] / us[name]:.3f} of {name} ({us[name]:.1f} us)" for name in list(calls)[1:])
        print(f"  {watch + ':':12}{us['package']:.1f} us, {ratios}")


def execute(options: argparse.Namespace) -> int:
    device = TorchDevice(Gpu())
    print(device_text(device.describe()))
    cases = {f"{load.name}, {pattern.density:.1%}": make_calls(load, pattern, device) for load, pattern in CASES}
    for title, calls in cases.items():
        out = calls["package"]().transpose(0, 1)[None]
        if not (torch.equal(out, calls["from_dense"]()) and torch.equal(out, calls["ready"]())):
            terminal.progress(f"{title}: the results differ")
            return 1
        print(f"{title}: the results are equal")
        show_times(calls, device)
    # Last, because launches stay slower once the profiler has run.
    for title, calls in cases.items():
        print(f"{title}: the package's kernels", *kernel_names(calls["package"]), sep="\n  ")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    return terminal.execute(terminal.Parser(description=__doc__), execute, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
