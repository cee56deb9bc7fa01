"""The picture of a sweep: error against time."""

from __future__ import annotations

from typing import Any

from matplotlib.figure import Figure

from blocksieve.cli.run.picture import caption


def draw(report: dict[str, Any]) -> Figure:
    rows = report["sweep"]
    times = [1000 * (row["seconds"]["sparse"] + row["seconds"].get("select", 0)) for row in rows]
    errors = [row["relative_error"] for row in rows]
    figure = Figure(figsize=(12, 6), dpi=130, layout="constrained")
    ax = figure.subplots()
    ax.plot(times, errors, "o-", label="all heads, at each density", clip_on=False)
    if report["heads"] > 1:
        ax.plot(times, [max(row["head_errors"]) for row in rows], ".:", label="the worst head", clip_on=False)
    ax.axvline(1000 * rows[0]["seconds"]["dense"], color="grey", linestyle="--", label="our dense attention")
    for row, time, error in zip(rows, times, errors):
        ax.annotate(f"{row['requested_density']:g}", (time, error), xytext=(6, 6), textcoords="offset points")
    ax.set(xlabel="time of a call, with the choice of blocks (ms)", ylabel="relative error")
    ax.set(xlim=(0, None), ylim=(0, None))
    ax.spines[["top", "right"]].set_visible(False)
    ax.grid(alpha=0.3)
    ax.legend()
    figure.suptitle("Error against time", fontsize=16, fontweight="bold")
    figure.supxlabel(caption(report), fontsize=9, color="dimgrey", parse_math=False)
    return figure
