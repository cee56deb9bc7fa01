"""The report of a trial or of a sweep, for people."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.table import Column, Table

from blocksieve.cli.common import grids, terminal
from blocksieve.cli.common.devices import device_text


def show_trial(report: dict[str, Any], written: Sequence[Path]) -> None:
    durations = {name: terminal.duration(seconds) for name, seconds in report["seconds"].items()}
    speedup = "{speedup:.2f}x over our dense attention".format(**report)
    if report["method"] == "video_attention":
        times = "whole call {sparse}, dense {dense}".format(**durations)
    else:
        times = "sparse {sparse}, selection {select}, dense {dense}".format(**durations)
        speedup += ", {speedup_with_select:.2f}x with selection".format(**report)
    errors = report["head_errors"]
    by_head = f" (heads: {min(errors):.3g} to {max(errors):.3g})" if len(errors) > 1 else ""
    results = [
        ("Density", "{:.1%} of the query-key pairs, in {} x {} blocks".format(report["density"], *report["block"])),
        ("Time", f"{times} ({_timings_text(report)})"),
        ("Speed-up", speedup),
        ("Relative error", f"{report['relative_error']:.3g} against dense attention{by_head}"),
    ]
    _show_facts(report, results, written)


def show_sweep(report: dict[str, Any], written: Sequence[Path]) -> None:
    dense = terminal.duration(report["sweep"][0]["seconds"]["dense"])
    times = f"dense {dense}; those below include the choice of blocks ({_timings_text(report)})"
    _show_facts(report, [("Time", times)], written)
    names = "--density", "pairs kept", "time", "speed-up", "relative error", "worst head"
    table = Table(*(Column(name, justify="right") for name in names), box=None, pad_edge=False)
    for row in report["sweep"]:
        table.add_row(
            f"{row['requested_density']:g}",
            f"{row['density']:.1%}",
            terminal.duration(row["seconds"]["sparse"] + row["seconds"].get("select", 0)),
            f"{row['speedup_with_select']:.2f}x",
            f"{row['relative_error']:.3g}",
            f"{max(row['head_errors']):.3g}",
        )
    print()
    terminal.show(table)


def _timings_text(report: dict[str, Any]) -> str:
    return "timed once" if report["timings"] == 1 else f"medians of {report['timings']}"


def _show_facts(report: dict[str, Any], results: Sequence[tuple[str, str]], written: Sequence[Path]) -> None:
    rows = [
        ("Input", report["source"]),
        *([("", report["description"])] if report["description"] else []),
        ("Shape", f"batch {report['batch']}, {terminal.shape_text(report)}"),
        ("Back end", f"{report['backend']} on {device_text(report['device'])}"),
        ("Method", _method_text(report) + "; in 8 bits" * (report["precision"] == "8bit")),
        *results,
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
