"""Generate videos with the small model, dense and sparse from one seed, and report PSNR against the call's speed.

Every layer of every step is sparse. The call is timed at the size of a Wan 720p video, on the model's own q, k and v
for that grid. The peers are SPADE's method, as the package `spade` runs it, and, where comfy-kitchen is installed and
can run, its Sol-Attn and Spark-Attn. plot_quality.py draws the report.
"""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import math
import statistics
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, Callable, NamedTuple

import numpy as np
import small_wan
import spade_call
import torch
from rich import box
from rich.table import Table
from small_wan import Attention, Grid, Weights
from torch import Tensor

import blocksieve
from blocksieve.cli.bench.torch_platform import TorchPlatform
from blocksieve.cli.common import outputs, terminal
from blocksieve.cli.common.devices import Cpu, Gpu, device_text
from blocksieve.cli.common.timing import Contender, add_burst_argument, time_bursts

DENSITIES = 0.02, 0.04, 0.08, 0.17, 0.3, 0.5
TARGET_DB = 35
BURSTS = 3


class Size(NamedTuple):
    grid: Grid
    heads: int


GENERATED, TIMED = Size(small_wan.GRID, small_wan.HEADS), Size((21, 45, 80), 40)
REHEARSAL = Size((4, 8, 16), small_wan.HEADS)


def ours(precision: str, size: Size, density: float) -> Attention:
    return partial(blocksieve.video_attention, grid=size.grid, density=density, precision=precision)


def on_tokens_first(function: Attention) -> Attention:
    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with torch.autocast("cuda", enabled=False):  # The peers do some of their work in torch, in float32.
            return function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2)

    return attend


def spade(size: Size, density: float) -> Attention:
    return on_tokens_first(partial(spade_call.call_first, spade_call.make_engine(*size, density)))


def sol_attn(_: Size, density: float) -> Attention:
    """With the threshold that keeps this density of normal scores, and the 256 single keys of ComfyUI's node."""
    tau = statistics.NormalDist().inv_cdf(max(1 - density, 1e-9))
    return on_tokens_first(partial(importlib.import_module("comfy_kitchen").sol_attn, tau=tau, token_aug=256))


def spark_attn(_: Size, density: float) -> Attention:
    function = importlib.import_module("comfy_kitchen").sol_attn
    return on_tokens_first(partial(function, topk_ratio=density, key_order_from=0))


METHODS: dict[str, tuple[str, Callable[[Size, float], Attention]]] = {
    "8bit": ("Blocksieve, 8 bits", partial(ours, "8bit")),
    "full": ("Blocksieve, 16 bits", partial(ours, "full")),
    "spark": ("Spark-Attn", spark_attn),
    "sol": ("Sol-Attn", sol_attn),
    "spade": ("SPADE's method", spade),
}


def available_methods(on_gpu: bool) -> list[str]:
    if not on_gpu:
        return ["full", "spade"]
    if importlib.util.find_spec("comfy_kitchen") and importlib.import_module("comfy_kitchen").sol_attn_is_available():
        return list(METHODS)
    terminal.progress("Sol-Attn and Spark-Attn are left out: comfy-kitchen is not installed, or cannot run here")
    return ["8bit", "full", "spade"]


def psnr(video: Tensor, reference: Tensor) -> float:
    """Of values in [-1, 1], and at most 126 dB."""
    return 10 * math.log10(4 / max((video - reference).square().mean().item(), 1e-12))


def speedup_at(target_db: float, rows: Sequence[dict[str, Any]]) -> float | None:
    """Between the two densities whose PSNR lie on either side, if there are such."""
    for low, high in zip(rows, rows[1:]):
        if low["psnr"] < target_db <= high["psnr"]:
            logs = np.log([low["speedup"], high["speedup"]])
            return float(np.exp(np.interp(target_db, [low["psnr"], high["psnr"]], logs)))
    return None


def timed_inputs(weights: Weights, size: Size, seed: int) -> list[Tensor]:
    """The first heads that the model attends with, layer after layer, laid out as a host has them."""
    calls: list[tuple[Tensor, Tensor, Tensor]] = []

    def record(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        calls.append((q, k, v))
        return torch.nn.functional.scaled_dot_product_attention(q, k, v)

    small_wan.generate(weights, seed, record, math.ceil(size.heads / (small_wan.LAYERS * small_wan.HEADS)), size.grid)
    joined = (torch.cat(heads, 1)[:, : size.heads] for heads in zip(*calls))
    return [values.transpose(1, 2).contiguous().transpose(1, 2) for values in joined]


def measure(options: argparse.Namespace) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The report; and the first seed's videos, by their captions."""
    platform = TorchPlatform(Cpu() if options.rehearse else Gpu())
    generated, timed = (REHEARSAL, REHEARSAL) if options.rehearse else (GENERATED, TIMED)
    usable = available_methods(not options.rehearse)
    if unusable := [method for method in options.methods or () if method not in usable]:
        raise ValueError(f"--methods has {unusable[0]}, which cannot run here")
    cases = [(method, density) for method in options.methods or usable for density in sorted(set(options.densities))]
    weights = small_wan.load(options.weights, "cpu" if options.rehearse else "cuda")

    def videos(attend: Attention) -> list[Tensor]:
        return [small_wan.generate(weights, seed, attend, options.steps, generated.grid) for seed in options.seeds]

    references = videos(torch.nn.functional.scaled_dot_product_attention)
    floors = {
        precision: statistics.mean(map(psnr, videos(partial(blocksieve.attention, precision=precision)), references))
        for precision in ("full", "8bit")
        if precision in usable
    }
    rows, shown = [], {"dense": references[0]}
    for method, density in cases:
        label, make = METHODS[method]
        results = videos(make(generated, density))
        of_seeds = list(map(psnr, results, references))
        terminal.progress(f"{label} at {density:.0%}: {statistics.mean(of_seeds):.1f} dB")
        rows.append({"method": label, "density": density, "psnr": statistics.mean(of_seeds), "psnr_of_seeds": of_seeds})
        if density == options.frames_at and method != "8bit":
            shown[f"{label.partition(',')[0]}\n{of_seeds[0]:.1f} dB"] = results[0]

    inputs = timed_inputs(weights, timed, options.seeds[0])
    contenders: dict[Any, Contender] = {"dense": platform.peer(platform.dense_kernel, inputs)}
    for method, density in cases:
        call = partial(METHODS[method][1](timed, density), *inputs)
        contenders[method, density] = Contender(call, platform.device.seconds)
    timings = time_bursts(contenders, BURSTS, options.burst_ms / 1000, terminal.progress)
    for row, case in zip(rows, cases):
        row.update(seconds=timings[case].median, speedup=timings["dense"].median / timings[case].median)
    methods = {row["method"]: [other for other in rows if other["method"] == row["method"]] for row in rows}
    return {
        "device": platform.device.describe(),
        "seeds": options.seeds,
        "steps": options.steps,
        "generated": generated._asdict(),
        "timed": timed._asdict(),
        "dense": {"kernel": platform.dense_kernel.value, "seconds": timings["dense"].median},
        "noise_floor": floors,
        "target_db": TARGET_DB,
        "speedup_at_target": {label: speedup_at(TARGET_DB, own) for label, own in methods.items()},
        "rows": rows,
    }, shown


def show(report: dict[str, Any]) -> None:
    print(device_text(report["device"]))
    densities = sorted({row["density"] for row in report["rows"]})
    table = Table("", *(f"{100 * density:g}%" for density in densities), f"At {TARGET_DB} dB", box=box.SIMPLE)
    for label, speedup in report["speedup_at_target"].items():
        cells = ("{psnr:.1f} dB\n{speedup:.1f}x".format(**row) for row in report["rows"] if row["method"] == label)
        table.add_row(label, *cells, "" if speedup is None else f"\n{speedup:.1f}x")
    terminal.show(table)
    for precision, floor in report["noise_floor"].items():
        print(f"The noise floor, from our dense attention with precision={precision!r}: {floor:.1f} dB")


def draw_frames(videos: dict[str, Tensor], file: BinaryIO) -> None:
    """Each video's middle frame, above its distance from the dense one."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(2.2 * len(videos), 3.1), layout="constrained")
    frames = {name: (video[len(video) // 2].permute(1, 2, 0).cpu() + 1) / 2 for name, video in videos.items()}
    for (above, below), (name, frame) in zip(figure.subplots(2, len(videos), squeeze=False).T, frames.items()):
        above.imshow(frame, interpolation="none")
        above.set_title(name, fontsize=10)
        if name == "dense":
            below.text(1, 0.5, "the difference,\nfour times as bright", ha="right", va="center", fontsize=10)
        else:
            below.imshow((4 * (frame - frames["dense"]).abs()).clamp(max=1), interpolation="none")
        above.set_axis_off()
        below.set_axis_off()
    figure.savefig(file, format="png", dpi=100)


def execute(options: argparse.Namespace) -> int:
    if options.steps < 1:
        raise ValueError(f"--steps is {options.steps}, expected at least 1")
    if options.frames:
        outputs.require_matplotlib()
        if options.frames_at not in options.densities:
            raise ValueError(f"--frames-at is {options.frames_at}, expected one of --densities")
    with ExitStack() as stack:
        out_file, frames_file = (
            path and stack.enter_context(outputs.replacing(path, [options.weights]))
            for path in (options.out, options.frames)
        )
        report, videos = measure(options)
        if out_file:
            out_file.write(terminal.json_text(report).encode())
        if frames_file:
            draw_frames(videos, frames_file)
    show(report)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = terminal.Parser(prog="video_quality.py", description=__doc__)
    add, share = parser.add_argument, terminal.density_option
    add("weights", type=Path, metavar="WEIGHTS", help="what train_small_wan.py wrote")
    add("--seeds", nargs="+", type=int, default=[100, 101, 102, 103], metavar="N", help="default: %(default)s")
    add("--steps", type=int, default=10, help="default: %(default)s")
    add("--densities", nargs="+", type=share, default=DENSITIES, metavar="D", help="default: %(default)s")
    add("--methods", nargs="+", choices=METHODS, help="default: all that can run")
    add("--out", type=Path, metavar="FILE", help="also write the report as JSON")
    add("--frames", type=outputs.path_option([".png"]), metavar="FILE", help="draw a frame of each method")
    add("--frames-at", type=share, default=0.08, metavar="D", help="their density (default: %(default)s)")
    add("--rehearse", action="store_true", help="run a tiny grid on the CPU, whose figures mean nothing")
    add_burst_argument(parser)
    return terminal.execute(parser, execute, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
