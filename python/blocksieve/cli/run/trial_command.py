"""What `run` and `demo` share: their options, their output files and their report."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Callable

from blocksieve._arguments.defaults import DEFAULT_DENSITY, LEAST_SPARSE_KEYS
from blocksieve._types.options import PRECISIONS
from blocksieve.cli.common import grids, outputs, terminal
from blocksieve.cli.run import method, placement, ranges, tables, tensor_files
from blocksieve.cli.run.inputs import Inputs
from blocksieve.cli.run.trial import run_sweep, run_trial

_SWEEP = 0.05, 0.1, 0.15, 0.2, 0.3, 0.5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    budget = parser.add_mutually_exclusive_group()
    budget.add_argument(
        "--density",
        type=_density_option,
        metavar="D[,D...]",
        help="share of the blocks to keep, in (0, 1]; exact tokens come on top; several make a sweep (default: a saved "
        f"call's, or {DEFAULT_DENSITY}, but video_attention attends fewer than {LEAST_SPARSE_KEYS:,} keys exactly)",
    )
    budget.add_argument(
        "--sweep",
        action="store_const",
        const=_SWEEP,
        dest="density",
        help=f"compare error and time at several densities: short for --density {','.join(map(str, _SWEEP))}",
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
        help="of the sparse attention; the dense one stays in full (default: a saved call's, or full)",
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
        help="draw the attention, the kept blocks, the error and the times, or a sweep's error against time, "
        "in a .png, .svg, .pdf or .jpg file",
    )
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    placement.add_argument(parser)


def execute(
    options: argparse.Namespace, get_inputs: Callable[[], Inputs], sources: Sequence[Path] = (), causal: bool = False
) -> int:
    """Whatever can fail early does so before the long work. `sources` are files that must not be overwritten."""
    is_sweep = len(options.density or ()) > 1
    if is_sweep and options.out:
        raise ValueError(f"--out stores one result, and there are {len(options.density)} densities; pass one --density")
    if options.plot:
        outputs.require_matplotlib()
        from blocksieve.cli.run import picture, sweep_picture
    with ExitStack() as stack:
        out_file, plot_file = (
            path and stack.enter_context(outputs.replacing(path, sources)) for path in (options.out, options.plot)
        )
        inputs = get_inputs()
        how = method.choose(options, inputs, causal)
        where = placement.choose(inputs, options.device, how.block, video=how.video is not None)
        if (options.precision or (inputs.call and inputs.call.precision)) == "8bit":
            where = where.in_8_bits(inputs.q.shape[3])
        if is_sweep:
            report = run_sweep(inputs, where, how, options.density, terminal.progress)
        else:
            trial = run_trial(inputs, where, how, terminal.progress)
            report = trial.report
            if out_file:
                metadata = {"density": str(report["density"]), "backend": where.backend}
                tensor_files.write(out_file, options.out.suffix, {"out": inputs.as_saved(trial.out)}, metadata)
        if plot_file:
            terminal.progress("drawing")
            figure = sweep_picture.draw(report) if is_sweep else picture.draw(inputs, trial)
            figure.savefig(plot_file, format=options.plot.suffix[1:].lower())
    if options.json:
        print(terminal.json_text(report), end="")
    else:
        show = tables.show_sweep if is_sweep else tables.show_trial
        show(report, [path for path in (options.out, options.plot) if path])
    return 0


def _density_option(text: str) -> tuple[float, ...]:
    return tuple(sorted({terminal.density_option(part) for part in text.split(",")}))
