"""The benchmark's report, for people."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.table import Column, Table
from rich.text import Text

from blocksieve.cli.bench.cases import Kernel
from blocksieve.cli.common import terminal
from blocksieve.cli.common.devices import device_text
from blocksieve.cli.common.grids import sizes_text
from blocksieve.cli.common.workloads import passes_text

_HEADERS = "kernel", "mask", "block", "density", "ms", "spread", "TFLOP/s", "measure", "value", "must", "goal", "met"
_WORDS = "kernel", "mask", "measure", "met"


def show_group(group: dict[str, Any]) -> None:
    """Prints what `run_cases` returned."""
    console = terminal.console()
    name = group["name"] + passes_text(group["video"], group["backward"])
    if group["grid"]:
        name += f" of {sizes_text(group['grid'])}"
    console.print(f"{name}: {terminal.shape_text(group)}", style="bold")
    console.print(f"Back end {group['backend']} on {device_text(group['device'])}")
    columns = (Column(name, justify="left" if name in _WORDS else "right", overflow="fold") for name in _HEADERS)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for row in group["cases"]:
        table.add_row(*_cells(row))
    terminal.show(table)
    if group["dense_kernel"] == Kernel.OURS.value:
        console.print("Without torch, the baseline is our own dense attention, and targets set against torch are open.")
    for note in dict.fromkeys(row["note"] for row in group["cases"] if row["note"]):
        console.print(note)
    console.print()


def summarise(groups: Sequence[dict[str, Any]]) -> dict[str, int]:
    rows = [row for group in groups for row in group["cases"]]
    verdicts = [row["must_met"] for row in rows if row["must"] is not None]
    return {
        "musts_met": verdicts.count(True),
        "musts_missed": verdicts.count(False),
        "musts_not_judged": verdicts.count(None),
        "wrong_results": sum(row["wrong_result"] for row in rows),
    }


def summary_text(summary: dict[str, int]) -> str:
    musts = "{musts_met} met, {musts_missed} missed, {musts_not_judged} not judged".format(**summary)
    faults = "Wrong results: {wrong_results}. Failed workloads: {failed_workloads}.".format(**summary)
    return f"Synthetic input. Musts: {musts}. {faults}"


def _cells(row: dict[str, Any]) -> list[str | Text]:
    def number(name: str, form: str, scale: float = 1) -> str:
        return "" if row[name] is None else format(row[name] * scale, form)

    return [
        f"  {row['stage']}" if row["stage"] else row["kernel"],
        row["mask"],
        "{}x{}".format(*row["block"]) if row["block"] else "",
        number("density", ".1%"),
        number("seconds", ".3f", 1000),
        number("spread", ".1%"),
        number("tflops", ".4g"),
        row["measure"],
        number("value", ".3f"),
        number("must", ".2f"),
        number("goal", ".2f"),
        _verdict(row),
    ]


def _verdict(row: dict[str, Any]) -> Text:
    if row["wrong_result"]:
        return Text("WRONG", "bold red")
    if row["must_met"] is None:
        return Text()
    return Text("goal" if row["goal_met"] else "must", "green") if row["must_met"] else Text("MISSED", "red")
