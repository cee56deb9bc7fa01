"""Measure selection and the kernel on files of real q, k and v, such as capture.py writes.

At each density: the relative error of `select`, with and without its spread, beside a random mask and a diagonal band
that keep as many blocks in each row; the speed-up over dense attention; and the kernel's time on these values over its
time on normal random values under the same mask.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from rich import box
from rich.table import Column, Table

import blocksieve
from blocksieve.cli.bench.cases import Kernel
from blocksieve.cli.bench.command import find_platform
from blocksieve.cli.bench.masks import keep_lowest
from blocksieve.cli.bench.platform import UnavailableError
from blocksieve.cli.common import outputs, pairs, terminal
from blocksieve.cli.common.devices import Gpu, device_text
from blocksieve.cli.common.timing import BURSTS, Contender, add_burst_argument, time_bursts
from blocksieve.cli.run import inputs, placement
from blocksieve.cli.run.trial import relative_errors

COLUMNS = {
    "density": ("density", ".1%"),
    "select_error": ("error:\nselect", ".4f"),
    "best_only_error": ("error:\nno spread", ".4f"),
    "random_error": ("error:\nrandom", ".4f"),
    "band_error": ("error:\nband", ".4f"),
    "sparse_ms": ("attention\nms", ".3f"),
    "select_ms": ("select\nms", ".3f"),
    "speedup": ("speed-up", ".2f"),
    "speedup_with_select": ("with\nselect", ".2f"),
    "speedup_over_cudnn": ("the same,\nover cuDNN", ".2f"),
    "real_over_random": ("time, real /\nrandom values", ".3f"),
}


def make_parser() -> terminal.Parser:
    parser = terminal.Parser(prog="real_input.py", description=__doc__)
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="FILE", help="as for `blocksieve run`, with heads before tokens")
    add("--densities", nargs="+", type=terminal.density_option, default=[0.1, 0.2, 0.5], help="default: 0.1 0.2 0.5")
    add("--block", type=terminal.block_option, default="128x64", metavar="QxK", help="default: %(default)s")
    add("--rounds", type=int, default=BURSTS, help="timings of each call (default: %(default)s)")
    add_burst_argument(parser)
    add("--no-torch", action="store_true", help="leave out cuDNN, which is timed on a GPU if torch is installed")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--out", type=Path, metavar="FILE", help="also write the JSON to this file")
    placement.add_argument(parser)
    return parser


def execute(options: argparse.Namespace) -> int:
    if options.rounds < 1:
        raise ValueError(f"--rounds is {options.rounds}, expected at least 1")
    with outputs.replacing(options.out, options.files) if options.out else nullcontext() as file:
        files = [measure(path, options) for path in options.files]
        method = {"block": options.block, "rounds": options.rounds, "burst_seconds": options.burst_ms / 1000}
        report = {**method, "summary": summarise(files), "files": files}
        if file:
            file.write(terminal.json_text(report).encode())
    if options.json:
        print(terminal.json_text(report), end="")
    else:
        show(report)
    return 0


def random_blocks(counts: NDArray[Any], kv_blocks: int) -> NDArray[np.bool_]:
    """counts[..., row] blocks in each row, drawn at random."""
    return keep_lowest(np.random.default_rng(0).random((*counts.shape, kv_blocks)), counts)


def band_blocks(counts: NDArray[Any], kv_blocks: int) -> NDArray[np.bool_]:
    """counts[..., row] blocks in each row, around the diagonal. At the ends the band shifts, and does not narrow."""
    q_blocks = counts.shape[-1]
    diagonal = (np.arange(q_blocks) + 0.5) * kv_blocks / q_blocks
    first = np.clip(np.rint(diagonal - counts / 2), 0, kv_blocks - counts)[..., None]
    return np.asarray((first <= np.arange(kv_blocks)) & (np.arange(kv_blocks) < first + counts[..., None]))


def measure(path: Path, options: argparse.Namespace) -> dict[str, Any]:
    def progress(text: str) -> None:
        terminal.progress(f"{path.name}: {text}")

    loaded = inputs.load(path)
    where = placement.choose(loaded, options.device, options.block)
    on_gpu = isinstance(where.device, Gpu)
    platform = find_platform(on_gpu, use_torch=on_gpu and not options.no_torch)
    device, block, notes = platform.device, options.block, list(where.notes)
    real = q, k, v = tuple(device.upload(values) for values in where.cast(loaded))
    normal = [device.normal(tuple(values.shape), where.dtype, seed) for seed, values in enumerate(real)]

    progress("computing errors")
    dense = device.download(blocksieve.attention(q, k, v))
    contenders: dict[Any, Contender] = {"dense": Contender(partial(blocksieve.attention, q, k, v), device.seconds)}
    rows = {}
    for density in options.densities:
        select = partial(blocksieve.select, q, k, density, block)
        blocks = device.download(select().to_dense())
        row = {"requested_density": density}
        row["density"] = pairs.kept_share(blocks, pairs.block_pairs(q.shape[2], k.shape[2], block, causal=False))
        shape = blocks.sum(-1), blocks.shape[-1]
        best = device.download(select(spread=False).to_dense())
        masks = {"select": blocks, "best_only": best, "random": random_blocks(*shape), "band": band_blocks(*shape)}
        for name, kept in masks.items():
            out = blocksieve.attention(q, k, v, blocksieve.BlockMask.from_dense(device.upload(kept), block))
            row[f"{name}_error"] = relative_errors(device.download(out), dense)[0]
        rows[density] = row
        contenders["select", density] = Contender(select, device.seconds, repeats=20)
        for name, values in ("real", real), ("normal", normal):
            attend: Any = blocksieve.attention
            contenders[name, density] = Contender(partial(attend, *values, select()), device.seconds)
    if platform.dense_kernel is Kernel.CUDNN:
        try:
            contenders["cudnn"] = platform.peer(Kernel.CUDNN, (q, k, v))
        except UnavailableError as error:
            notes.append(f"cuDNN: {error}")

    timings = time_bursts(contenders, options.rounds, options.burst_ms / 1000, progress)
    ms = {name: 1000 * timing.median for name, timing in timings.items()}
    for density, row in rows.items():
        whole = ms["real", density] + ms["select", density]
        row.update(
            sparse_ms=ms["real", density],
            select_ms=ms["select", density],
            spread=timings["real", density].spread,
            speedup=ms["dense"] / ms["real", density],
            speedup_with_select=ms["dense"] / whole,
            speedup_over_cudnn=ms["cudnn"] / whole if "cudnn" in ms else None,
            real_over_random=ms["real", density] / ms["normal", density],
        )
    return {
        "file": path.name,
        "description": loaded.description,
        "q_shape": list(q.shape),
        "dtype": where.dtype,
        "backend": where.backend,
        "device": device.describe(),
        "dense_ms": ms["dense"],
        "cudnn_ms": ms.get("cudnn"),
        "notes": notes,
        "rows": list(rows.values()),
    }


def summarise(files: Sequence[dict[str, Any]]) -> dict[str, Any]:
    rows = [row for file in files for row in file["rows"]]
    means = []
    for same_density in zip(*(file["rows"] for file in files)):
        values = {name: [row[name] for row in same_density] for name in COLUMNS}
        means.append({name: None if None in found else float(np.mean(found)) for name, found in values.items()})
    return {
        "cases": len(rows),
        "select_beats_random": sum(row["select_error"] < row["random_error"] for row in rows),
        "select_beats_band": sum(row["select_error"] < row["band_error"] for row in rows),
        "worst_real_over_random": max(row["real_over_random"] for row in rows),
        "means": means,
    }


def show(report: dict[str, Any]) -> None:
    files, summary = report["files"], report["summary"]
    columns = (Column(title, justify="right") for title, _ in COLUMNS.values())
    table = Table("file", *columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    groups = [(Path(file["file"]).stem, file["rows"]) for file in files]
    for label, rows in groups + [("mean", summary["means"])] * (len(files) > 1):
        for row in rows:
            cells = ("" if row[name] is None else format(row[name], form) for name, (_, form) in COLUMNS.items())
            table.add_row(terminal.printable(label), *cells)
    settings = [
        f"q {file['q_shape']}, {file['dtype']}; back end {file['backend']} on {device_text(file['device'])}"
        for file in files
    ]
    print(*dict.fromkeys(settings), "Blocks of {} x {}".format(*report["block"]), sep="\n")
    terminal.show(table)
    for note in dict.fromkeys(note for file in files for note in file["notes"]):
        print(note)
    print(
        "Of {cases} cases, select has a smaller error than the random mask in {select_beats_random}, and than the band "
        "in {select_beats_band}.\nReal values take at most {worst_real_over_random:.3f} times as long as random "
        "ones. Speed-ups are over our own dense attention unless cuDNN is named.".format(**summary)
    )


def main(arguments: Sequence[str] | None = None) -> int:
    return terminal.execute(make_parser(), execute, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
