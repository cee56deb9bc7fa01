"""A report's sums as text."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.table import Column, Table

Sums = Mapping[str, Any]
_NUMBERS = "sparse calls", "density", "sparse ms", "dense calls", "dense ms"


def text(report: Sums) -> str:
    total = report["total"]
    if not report["steps"]:
        return "No self-attention has run since blocksieve.apply."
    page = io.StringIO()
    console = Console(file=page, width=400, color_system=None, markup=False, emoji=False, force_jupyter=False)
    console.print(f"Video {report['videos']}: {_overview(total)}")
    if report["forgotten_calls"]:
        console.print(f"Its first {report['forgotten_calls']:,} calls are left out.")
    console.print("", _table("step", report["steps"], with_models=len(total["models"]) > 1))
    console.print("", _table("layer", report["layers"], with_models=False))
    return "\n".join(line.rstrip() for line in page.getvalue().splitlines())


def _overview(total: Sums) -> str:
    parts = []
    for kind in "sparse", "dense":
        calls, seconds = total[f"{kind}_calls"], total[f"{kind}_seconds"]
        part = f"{calls:,} {kind} call{'s' * (calls != 1)}"
        if calls and kind == "sparse":
            part += f" at a density of {total['sparse_density']:.1%}"
        if calls and seconds is not None:
            part += f", {_milliseconds(seconds / calls)} ms each"
        parts.append(part)
    return "; ".join(parts)


def _table(axis: str, rows: Sequence[Sums], with_models: bool) -> Table:
    numbers = (Column(name, justify="right") for name in (axis, *_NUMBERS))
    table = Table(*numbers, "dense because", *["model"] * with_models, box=None, pad_edge=False)
    for row in rows:
        sparse, dense = row["sparse_calls"], row["dense_calls"]
        table.add_row(
            str(row[axis]),
            f"{sparse:,}",
            f"{row['sparse_density']:.1%}" if sparse else "-",
            _milliseconds(row["sparse_seconds"] if sparse else None),
            f"{dense:,}",
            _milliseconds(row["dense_seconds"] if dense else None),
            ", ".join(row["dense_reasons"]),
            *[", ".join(row["models"])] * with_models,
        )
    return table


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.1f}"
