"""What `run` and `demo` share: their options, their output files and their report."""

from __future__ import annotations

import argparse
import math
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Callable

from rich.table import Column, Table

from blocksieve._arguments.defaults import DEFAULT_DENSITY, LEAST_SPARSE_KEYS
from blocksieve._types.options import PRECISIONS
from blocksieve.cli.common import grids, outputs, terminal
from blocksieve.cli.common.devices import device_text
from blocksieve.cli.run import method, placement, ranges, tensor_files
from blocksieve.cli.run.inputs import Inputs
from blocksieve.cli.run.trial import run_trial


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--density",
        type=terminal.density_option,
        metavar="D",
        help=f"share of the blocks to keep, in (0, 1]; exact tokens come on top (default: {DEFAULT_DENSITY}, "
        f"but video_attention attends fewer than {LEAST_SPARSE_KEYS:,} keys exactly)",
    )
    grids.add_arguments(parser)
    ranges.add_argument(parser)
    parser.add_argument(
        "--block",
        type=terminal.block_option,
        default="128x64",
        metavar="QxK",
        help="queries and keys in a block (default: %(default)s; any other means select)",
    )
    parser.add_argument(
        "--precision",
        type=str.lower,
        choices=PRECISIONS,
        default="full",
        help="of the sparse attention; the dense one stays in full (default: %(default)s)",
    )
    parser.add_argument(
        "--out",
        type=outputs.path_option(tensor_files.SUFFIXES),
        metavar="FILE",
        help="store the result as the tensor `out` of a .safetensors or .npz file",
    )
    parser.add_argument(
        "--plot",
        type=outputs.path_option(outputs.PICTURE_SUFFIXES),
        metavar="FILE",
        help="draw the attention, the kept blocks, the error and the times in a .png, .svg, .pdf or .jpg file",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    placement.add_argument(parser)


def execute(
    options: argparse.Namespace, get_inputs: Callable[[], Inputs], sources: Sequence[Path] = (), causal: bool = False
) -> int:
    """Whatever can fail early does so before the long work. `sources` are files that must not be overwritten."""
    if options.plot:
        outputs.require_matplotlib()
        from blocksieve.cli.run import picture
    with ExitStack() as stack:
        out_file, plot_file = (
            path and stack.enter_context(outputs.replacing(path, sources)) for path in (options.out, options.plot)
        )
        inputs = get_inputs()
        how = method.choose(options, inputs, causal)
        where = placement.choose(inputs, options.device, how.block, video=how.video is not None)
        if options.precision == "8bit":
            where = where.in_8_bits(inputs.q.shape[3])
        trial = run_trial(inputs, where, how, terminal.progress)
        if out_file:
            metadata = {"density": str(trial.report["density"]), "backend": where.backend}
            tensor_files.write(out_file, options.out.suffix, {"out": inputs.as_saved(trial.out)}, metadata)
        if plot_file:
            terminal.progress("drawing")
            picture.draw(inputs, trial).savefig(plot_file, format=options.plot.suffix[1:].lower())
    if options.json:
        print(terminal.json_text(trial.report), end="")
    else:
        _show(trial.report, [path for path in (options.out, options.plot) if path])
    return 0


def _show(report: dict[str, Any], written: Sequence[Path]) -> None:
    durations = {name: terminal.duration(seconds) for name, seconds in report["seconds"].items()}
    timings = "timed once" if report["timings"] == 1 else f"medians of {report['timings']}"
    speedup = "{speedup:.2f}x over our dense attention".format(**report)
    if report["method"] == "video_attention":
        times = "whole call {sparse}, dense {dense}".format(**durations)
    else:
        times = "sparse {sparse}, selection {select}, dense {dense}".format(**durations)
        speedup += ", {speedup_with_select:.2f}x with selection".format(**report)
    errors = report["head_errors"]
    by_head = f" (heads: {min(errors):.3g} to {max(errors):.3g})" if len(errors) > 1 else ""
    rows = [
        ("Input", report["source"]),
        *([("", report["description"])] if report["description"] else []),
        ("Shape", f"batch {report['batch']}, {terminal.shape_text(report)}"),
        ("Back end", f"{report['backend']} on {device_text(report['device'])}"),
        ("Method", _method_text(report) + "; in 8 bits" * (report["precision"] == "8bit")),
        ("Density", "{:.1%} of the query-key pairs, in {} x {} blocks".format(report["density"], *report["block"])),
        ("Time", f"{times} ({timings})"),
        ("Speed-up", speedup),
        ("Relative error", f"{report['relative_error']:.3g} against dense attention{by_head}"),
        *(("Note", note) for note in report["notes"]),
        *(("Wrote", str(path)) for path in written),
    ]
    table = Table.grid(Column(style="bold", no_wrap=True), Column(overflow="fold"), padding=(0, 2))
    for label, text in rows:
        table.add_row(label, terminal.printable(text))
    terminal.show(table)


def _method_text(report: dict[str, Any]) -> str:
    if report["method"] == "select":
        return "select, then attention on the kept blocks"
    grid, before, exact = report["grid"], report["grid_start"], report["exact"]
    parts = [f"video_attention on a grid of {grids.sizes_text(grid)}" if grid else "video_attention with no grid"]
    if grid:
        after = report["kv_tokens"] - before - math.prod(grid)
        if before or after:
            parts.append(f"{before:,} tokens before it and {after:,} after it are attended exactly")
    elif before:
        parts.append(f"the first {before:,} tokens are attended exactly")
    if exact:
        tokens = sum(stop - start for start, stop in exact)
        parts.append(f"{len(exact)} exact range{'s' * (len(exact) > 1)} of {tokens:,} token{'s' * (tokens > 1)}")
    if report["q_tokens"] < report["kv_tokens"]:
        parts.append("the queries are the last keys")
    return "; ".join(parts)
