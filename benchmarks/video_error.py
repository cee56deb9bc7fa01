"""Measure the error of `video_attention` beside that of SPADE's method, on files such as capture.py writes.

SPADE's method is the package `spade` with Wan's six schemes, estimator, sink and band. Its top-k is the smallest with
which each group of heads reaches the density, counted in pairs of real tokens with the sink and the band included.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from rich import box
from rich.table import Column, Table
from spade_call import BAND, BLOCKS, EXTREMES, SINK, estimate
from torch import Tensor

import blocksieve
from blocksieve._abi.header import VIDEO_BLOCK
from blocksieve.cli.bench.torch_platform import TorchDevice, TorchPlatform
from blocksieve.cli.common import outputs, terminal
from blocksieve.cli.common.devices import device_text
from blocksieve.cli.run import inputs, placement
from blocksieve.cli.run.trial import relative_errors
from spade._batches import form_batches
from spade._blocking import block_tokens
from spade._budget import Budget
from spade._groups import Group, checked_scheme
from spade._masks import choose_blocks
from spade._similarity import choose_schemes
from spade._tiling import EMPTY, slot_table
from spade.core import SparseHeadConfig
from spade.engine import SparseAttnEngine, SparseExecutorTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DENSITIES = 0.05, 0.1, 0.17, 0.3, 0.5
METHODS = {  # label, colour
    "spade": ("SPADE's method", "#d97706"),
    "no_tail": ("video_attention, tail=False", "#57606a"),
    "default": ("video_attention", "#1f6feb"),
}


def make_parser() -> terminal.Parser:
    parser = terminal.Parser(prog="video_error.py", description=__doc__)
    add, share = parser.add_argument, terminal.density_option
    add("files", nargs="+", type=Path, metavar="FILE", help="as for `blocksieve run`, with a `grid` in the metadata")
    add("--densities", nargs="+", type=share, default=DENSITIES, metavar="D", help="default: 0.05 0.1 0.17 0.3 0.5")
    add("--no-tail-at", nargs="*", type=share, metavar="D", help="the densities to try tail=False at (default: all)")
    add("--json", action="store_true", help="print JSON instead of a table")
    add("--out", type=Path, metavar="FILE", help="also write the JSON to this file")
    add("--plot", type=outputs.path_option((".png", ".svg", ".pdf")), metavar="FILE", help="draw error against density")
    placement.add_argument(parser)
    return parser


def execute(options: argparse.Namespace) -> int:
    if unknown := set(options.no_tail_at or ()) - set(options.densities):
        raise ValueError(f"--no-tail-at has {min(unknown)}, expected only values of --densities")
    if options.plot:
        outputs.require_matplotlib()
    with ExitStack() as stack:
        out_file, plot_file = (
            path and stack.enter_context(outputs.replacing(path, options.files)) for path in (options.out, options.plot)
        )
        files = [measure(path, options) for path in options.files]
        report = {"summary": summarise(files), "files": files}
        if out_file:
            out_file.write(terminal.json_text(report).encode())
        if plot_file:
            draw(report).savefig(plot_file, format=options.plot.suffix[1:].lower())
    if options.json:
        print(terminal.json_text(report), end="")
    else:
        show(report)
    return 0


class SpadeMethod:
    """On q, k and v of [1, heads, tokens, dim]. The engine does the attending; its stages only count pairs here."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, grid: tuple[int, int, int]) -> None:
        _, heads, self._tokens, dim = q.shape
        self._inputs = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        modes: dict[str, Any] = {
            "inter_select_mode": "topk",
            "q_inter_summarizer_mode": EXTREMES,
            "k_inter_summarizer_mode": EXTREMES,
            "symbol_inter_estimator": estimate_in_float32,
            "attn_dtype": q.dtype,
        }
        table = SparseExecutorTable()
        for block in BLOCKS:
            table.register_config(SparseHeadConfig(grid, dim, block, block, BAND, SINK, **modes))
        self._counts: list[int] = []  # for the groups that the engine has yet to ask about
        self._engine = SparseAttnEngine(table, lambda **_: (self._counts.pop(0), 0.99, BAND), 1, 1, 1, heads, grid)
        schemes = [checked_scheme(config, self._tokens) for config in table.sparse_configs]
        winners, similarities, _ = choose_schemes(q, [scheme.queries.tiling for scheme in schemes], None)
        self._counts = [0] * len(set(winners))
        self._groups = self._engine._form_groups(schemes, winners, similarities, q.device)
        self._blocked = block_tokens(*self._inputs, self._groups, self._tokens)

    def attend(self, density: float) -> tuple[Tensor, float]:
        """The result, and the density reached."""
        self._counts = [self._top_k(group, density) for group in self._groups]
        shares = [self._density(group, count) for group, count in zip(self._groups, self._counts)]
        self._engine.reset()
        out = self._engine(*self._inputs).transpose(1, 2)
        return out, float(np.average(shares, weights=[len(group.heads) for group in self._groups]))

    def _top_k(self, group: Group, density: float) -> int:
        low, high = 0, group.scheme.keys.tiling.blocks
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if self._density(group, middle) >= density else (middle + 1, high)
        return low

    def _density(self, group: Group, top_k: int) -> float:
        (batch,) = form_batches([group._replace(budget=Budget(top_k, None, BAND))], self._blocked.q.device)
        blocks = choose_blocks(self._blocked, batch, self._tokens)
        sizes = (slot_table(group.scheme.keys.tiling) != EMPTY).sum(1)
        return int(sizes @ blocks.to_dense().sum((0, 1)).cpu() @ sizes) / (len(group.heads) * self._tokens**2)


def estimate_in_float32(*summaries: dict[str, Tensor]) -> Tensor:
    """In float16 the scores could overflow, and in bfloat16 many would tie."""
    return estimate(*({label: values.float() for label, values in side.items()} for side in summaries))


def measure(path: Path, options: argparse.Namespace) -> dict[str, Any]:
    loaded = inputs.load(path)
    shape = loaded.q.shape
    if shape[0] != 1 or loaded.k.shape != shape:
        shapes = f"q {list(shape)} and k {list(loaded.k.shape)}"
        raise ValueError(f"{path} has {shapes}, expected equal shapes and a batch of 1, as SPADE does")
    if loaded.whole_grid is None:
        raise ValueError(f"the `grid` in the metadata of {path} is {loaded.grid}, expected one of {shape[2]} tokens")
    grid = loaded.whole_grid.sizes
    where = placement.choose(loaded, options.device, VIDEO_BLOCK, video=True)
    if not TorchPlatform.can_use(where.device):
        raise ValueError("`spade` runs on torch, and this torch cannot use the GPU: pass --device cpu")
    device = TorchDevice(where.device)
    q, k, v = (device.upload(values) for values in where.cast(loaded))

    terminal.progress(f"{path.name}: dense attention")
    dense = device.download(blocksieve.attention(q, k, v))
    spade, rows = SpadeMethod(q, k, v, grid), []

    def record(method: str, requested: float, out: Tensor, reached: float) -> None:
        error, head_errors = relative_errors(device.download(out), dense)
        terminal.progress(f"{path.name}: {METHODS[method][0]}, density {reached:.2%}, error {error:.4f}")
        figures = {"density": reached, "relative_error": error, "head_errors": head_errors}
        rows.append({"method": method, "requested_density": requested, **figures})

    for density in sorted(set(options.densities)):
        record("spade", density, *spade.attend(density))
        for method in "no_tail", "default":
            if method == "default" or options.no_tail_at is None or density in options.no_tail_at:
                out, choice = blocksieve.video_attention(
                    q, k, v, grid, density, tail=method == "default", return_choice=True
                )
                record(method, density, out, choice.density())
    setting = {"dtype": where.dtype, "backend": where.backend, "device": device.describe(), "notes": where.notes}
    return {
        "file": path.name,
        "description": loaded.description,
        "q_shape": shape,
        "grid": grid,
        **setting,
        "rows": rows,
    }


def summarise(files: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Over the files, for each method and density. A ratio is to SPADE's error: of the means, and on the worst file."""
    summary, baselines = [], {}
    for rows in zip(*(file["rows"] for file in files)):
        method, requested = rows[0]["method"], rows[0]["requested_density"]
        errors = np.array([row["relative_error"] for row in rows])
        if method == "spade":
            baselines[requested] = errors
        baseline = baselines[requested]
        summary.append(
            {
                "method": method,
                "requested_density": requested,
                "density": float(np.mean([row["density"] for row in rows])),
                "relative_error": float(errors.mean()),
                "error_range": [float(errors.min()), float(errors.max())],
                "ratio": float(errors.mean() / baseline.mean()) if baseline.all() else None,
                "worst_ratio": float((errors / baseline).max()) if baseline.all() else None,
            }
        )
    return summary


def show(report: dict[str, Any]) -> None:
    files = report["files"]
    settings = [
        f"q {list(file['q_shape'])}, {file['dtype']}; back end {file['backend']} on {device_text(file['device'])}"
        for file in files
    ]
    print(*dict.fromkeys(settings + [note for file in files for note in file["notes"]]), sep="\n")
    print("Relative error against dense attention, and in brackets the density reached")
    titles = (Column(label, justify="right") for label, _ in METHODS.values())
    table = Table("file", "density", *titles, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    groups = [(Path(file["file"]).stem, file["rows"]) for file in files]
    for label, rows in groups + [("mean", report["summary"])] * (len(files) > 1):
        cells: dict[float, dict[str, str]] = {}
        for row in rows:
            text = "{relative_error:.4f} ({density:.1%})".format(**row)
            cells.setdefault(row["requested_density"], dict.fromkeys(METHODS, ""))[row["method"]] = text
        for density, by_method in cells.items():
            table.add_row(terminal.printable(label), f"{100 * density:g}%", *by_method.values())
    terminal.show(table)
    for row in report["summary"]:
        if row["method"] == "default" and row["ratio"] is not None and row["requested_density"] < 1:
            print(
                "At {requested_density:.0%}, video_attention has {ratio:.2f} of SPADE's mean error, "
                "and {worst_ratio:.2f} of its error on the least favourable file.".format(**row)
            )


def draw(report: dict[str, Any]) -> Figure:
    from matplotlib.figure import Figure
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter, PercentFormatter

    figure = Figure(figsize=(6, 3.8), dpi=110, layout="constrained")
    ax = figure.subplots()
    for method, (label, colour) in METHODS.items():
        if rows := [row for row in report["summary"] if row["method"] == method]:
            densities, errors = ([row[name] for row in rows] for name in ("density", "relative_error"))
            lows, highs = zip(*(row["error_range"] for row in rows))
            ax.plot(densities, errors, "o-" if len(rows) > 1 else "o", color=colour, label=label, markersize=4)
            if len(rows) > 1:
                ax.fill_between(densities, lows, highs, color=colour, alpha=0.15, linewidth=0)
            else:
                ax.vlines(densities, lows, highs, color=colour, linewidth=1)
    ax.set(yscale="log", xlabel="density: the share of pairs computed exactly", ylabel="relative error", xlim=(0, None))
    ax.set_title(f"Error against dense attention: mean and range of {len(report['files'])} captures", fontsize=10)
    ax.xaxis.set_major_formatter(PercentFormatter(1, 0))
    ax.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    ax.yaxis.set_minor_formatter(NullFormatter())
    ax.grid(color="#eef1f5")
    ax.set_axisbelow(True)
    ax.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, fontsize=9, loc="outside lower center", ncols=len(METHODS))
    return figure


def main(arguments: Sequence[str] | None = None) -> int:
    return terminal.execute(make_parser(), execute, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
