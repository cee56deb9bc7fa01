"""Compare two videos, or two folders of them, by PSNR, SSIM and LPIPS."""

from __future__ import annotations

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from rich.table import Column, Table

from blocksieve.cli.common import outputs, terminal


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("a", type=Path, metavar="A", help="a video, or a folder of videos")
    parser.add_argument("b", type=Path, metavar="B", help="another video, or a folder with videos of the same names")
    picture = outputs.path_option(outputs.PICTURE_SUFFIXES)
    parser.add_argument(
        "--plot", type=picture, metavar="FILE", help="draw each frame's scores in a .png, .svg, .pdf or .jpg file"
    )
    parser.add_argument(
        "--sheet", type=picture, metavar="FILE", help="draw some frames side by side, the worst among them, likewise"
    )
    parser.add_argument(
        "--lpips",
        action=argparse.BooleanOptionalAction,
        help="insist on LPIPS, or leave it out (default: measure it where lpips is installed)",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with each frame's scores, instead of a table")


def execute(options: argparse.Namespace) -> int:
    """Whatever can fail early does so before the long work."""
    try:
        from blocksieve.cli.compare import scores, videos

        if options.plot or options.sheet:
            from blocksieve.cli.compare import pictures
    except ImportError as error:
        raise ValueError(f"compare needs more packages: pip install av scikit-image matplotlib ({error})") from error
    if options.plot and options.sheet and options.plot.resolve() == options.sheet.resolve():
        raise ValueError(f"--plot and --sheet are both {options.plot}, expected two files")
    pairs = videos.find_pairs(options.a, options.b)
    sources = [path for pair in pairs for path in pair]
    with ExitStack() as stack:
        plot_file, sheet_file = (
            path and stack.enter_context(outputs.replacing(path, sources)) for path in (options.plot, options.sheet)
        )
        report = scores.measure(pairs, options.lpips, terminal.progress)
        if plot_file:
            pictures.plot(report).savefig(plot_file, format=options.plot.suffix[1:].lower())
        if sheet_file:
            pictures.sheet(report).savefig(sheet_file, format=options.sheet.suffix[1:].lower())
    if options.json:
        print(terminal.json_text(report), end="")
    else:
        _show(report, [path for path in (options.plot, options.sheet) if path])
    return 0


def _show(report: dict[str, Any], written: list[Path]) -> None:
    names = "Size", "Frames", "Identical", "PSNR (dB)", "SSIM", *["LPIPS"] * (report["lpips"] is not None)
    numbers = (Column(name, justify="right", no_wrap=True) for name in names)
    table = Table(Column("Video", overflow="fold"), *numbers, box=None, pad_edge=False)
    for video in report["videos"]:
        counts = "{width}x{height}".format(**video), f"{video['frames']:,}", f"{video['identical_frames']:,}"
        table.add_row(terminal.printable(Path(video["b"]).name), *counts, *_scores(video))
    if len(report["videos"]) > 1:
        table.add_row("Mean", "", "", "", *_scores(report), style="bold")
    terminal.show(table)
    for line in *report["notes"], *(f"Wrote {path}" for path in written):
        print(terminal.printable(line))


def _scores(means: dict[str, Any]) -> list[str]:
    psnr = "inf" if means["psnr"] is None else f"{means['psnr']:.2f}"
    return [psnr, *(f"{means[name]:.4f}" for name in ("ssim", "lpips") if means[name] is not None)]
