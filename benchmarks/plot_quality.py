"""Draw PSNR against speed-up, from the JSON of video_quality.py. Needs no GPU."""

from __future__ import annotations

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from blocksieve.cli.common import outputs, terminal

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MARKED_DENSITY = 0.17
COLOURS = {
    "Blocksieve, 8 bits": "#0a3069",
    "Blocksieve, 16 bits": "#1f6feb",
    "Spark-Attn": "#1a7f37",
    "Sol-Attn": "#8250df",
    "SPADE's method": "#d97706",
}


def draw(report: dict[str, Any]) -> Figure:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.6), layout="constrained")
    ax = figure.subplots()
    for label in report["speedup_at_target"]:
        rows = [row for row in report["rows"] if row["method"] == label]
        points = [(row["speedup"], row["psnr"]) for row in rows]
        ax.plot(*zip(*points), "o-", color=COLOURS[label], label=label, markersize=4)
        for row, point in zip(rows, points):
            if not label.startswith("Blocksieve") and row["density"] != MARKED_DENSITY:
                continue  # The peers' points lie too close together.
            text = f"{100 * row['density']:g}%"
            ax.annotate(text, point, (3, 3), textcoords="offset points", fontsize=7, color=COLOURS[label])
    ax.axhline(min(report["noise_floor"].values()), color="grey", linestyle=":", label="noise floor of dense kernels")
    ax.set(xscale="log", ylabel="PSNR against the dense video, dB")
    ax.set_xlabel(f"speed-up of the whole call over {report['dense']['kernel']}")
    low, high = ax.get_xlim()
    ax.set_xticks([tick for tick in (0.5, 1, 2, 3, 5, 7, 10, 15, 20, 30) if low <= tick <= high])
    ax.xaxis.set_major_formatter("{x:g}x")
    ax.minorticks_off()
    ax.grid(color="#eef1f5")
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(frameon=False, fontsize=9, loc="upper left", bbox_to_anchor=(0, 0.94))
    ax.set_title(f"A small video model, {report['steps']} steps, on {report['device']['name']}", parse_math=False)
    return figure


def execute(options: argparse.Namespace) -> int:
    outputs.require_matplotlib()
    try:
        figure = draw(json.loads(options.report.read_bytes()))
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{options.report} is not a report of video_quality.py: {error!r}") from error
    with outputs.replacing(options.picture, [options.report]) as file:
        figure.savefig(file, format=options.picture.suffix[1:].lower(), dpi=120)
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = terminal.Parser(prog="plot_quality.py", description=__doc__)
    add = parser.add_argument
    add("report", type=Path, metavar="REPORT", help="what `video_quality.py --out` wrote")
    add("picture", type=outputs.path_option(outputs.PICTURE_SUFFIXES), metavar="PICTURE", help="the file to write")
    return terminal.execute(parser, execute, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
