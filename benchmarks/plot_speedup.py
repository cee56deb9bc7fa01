"""Draw the speed-up over dense attention against density, from the JSON of `blocksieve bench`. Needs no GPU."""

from __future__ import annotations

import argparse
import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blocksieve.cli.bench.cases import Kernel
from blocksieve.cli.common import outputs, terminal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Points = dict[float, float]  # the speed-up at each density

OUR_BLOCK = [128, 64]
# Each kernel's label, colour and marker.
STYLES = {
    Kernel.EIGHT_BIT: ("attention, 8 bits", "tab:orange", "o"),
    Kernel.OURS: ("attention, 16 bits", "tab:blue", "o"),
    Kernel.VIDEO_EIGHT_BIT: ("video_attention, 8 bits", "tab:orange", "*"),
    Kernel.VIDEO: ("video_attention, 16 bits", "tab:blue", "*"),
    Kernel.FLEX: ("FlexAttention, 128 x 128", "tab:green", "s"),
    Kernel.FLASH2: ("FlashAttention-2", "tab:grey", "D"),
}


def make_parser() -> terminal.Parser:
    parser = terminal.Parser(prog="plot_speedup.py", description=__doc__)
    add = parser.add_argument
    add("report", type=Path, metavar="REPORT", help="what `blocksieve bench --out` wrote")
    add("picture", type=outputs.path_option(outputs.PICTURE_SUFFIXES), metavar="PICTURE", help="the file to write")
    add("--workload", default="wan-720p", help="default: %(default)s")
    return parser


def execute(options: argparse.Namespace) -> int:
    outputs.require_matplotlib()
    try:
        groups = forward_groups(json.loads(options.report.read_bytes()), options.workload)
        curves = speedups(groups)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{options.report} is not a report of `blocksieve bench`: {error!r}") from error
    if not curves:
        raise ValueError(f"{options.report} has no forward times of {options.workload} in bfloat16")
    with outputs.replacing(options.picture, [options.report]) as file:
        draw(curves, groups[0]).savefig(file, format=options.picture.suffix[1:].lower(), dpi=130)
    return 0


def forward_groups(report: Any, workload: str) -> list[dict[str, Any]]:
    """That of attention and that of video_attention, at the workload's first head size."""
    groups = [
        group
        for group in report["workloads"]
        if (group["name"], group["dtype"], group["backward"]) == (workload, "bfloat16", False)
    ]
    return [group for group in groups if group["dim"] == groups[0]["dim"]]


def speedups(groups: Sequence[dict[str, Any]]) -> dict[Kernel, Points]:
    """Each over its own group's dense kernel, which was timed in the same rounds."""
    curves: dict[Kernel, Points] = defaultdict(dict)
    for group in groups:
        rows = [row for row in group["cases"] if row["tflops"] and row["measure"] in ("efficiency", "speed-up")]
        dense = [row["seconds"] for row in rows if (row["kernel"], row["mask"]) == (group["dense_kernel"], "none")]
        for row in rows if dense else ():
            kernel = Kernel(row["kernel"])
            if kernel in STYLES and (row["block"] in (None, OUR_BLOCK) or kernel is Kernel.FLEX):
                curves[kernel][row["density"]] = dense[0] / row["seconds"]
    return curves


def draw(curves: dict[Kernel, Points], group: dict[str, Any]) -> Figure:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 5), layout="constrained")
    ax = figure.subplots()
    for kernel in filter(curves.__contains__, STYLES):
        label, colour, marker = STYLES[kernel]
        points = sorted((100 * density, speedup) for density, speedup in curves[kernel].items())
        line = "-" if len(points) > 1 else ""
        ax.plot(*zip(*points), color=colour, marker=marker, markersize=11 if marker == "*" else 6, ls=line, label=label)
    least = min(min(points) for points in curves.values())
    ax.plot([100 * least, 100], [1 / least, 1], ":", color="black", label=f"{group['dense_kernel']}'s rate")
    ax.set(xscale="log", yscale="log", xlabel="density", ylabel=f"speed-up over {group['dense_kernel']}, dense")
    for axis, form in (ax.xaxis, "{x:g}%"), (ax.yaxis, "{x:g}x"):
        low, high = axis.get_view_interval()
        axis.set_ticks([tick for tick in (0.5, 1, 2, 5, 10, 15, 20, 50, 100) if low <= tick <= high])
        axis.set_major_formatter(form)
    ax.minorticks_off()
    ax.grid(alpha=0.3)
    ax.legend()
    ax.set_title(f"{group['name']} on {group['device']['name']}, synthetic input", parse_math=False)
    return figure


def main(arguments: Sequence[str] | None = None) -> int:
    return terminal.execute(make_parser(), execute, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
