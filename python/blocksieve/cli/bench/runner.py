"""Checks, times and judges the cases of one workload."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import blocksieve
from blocksieve._abi.errors import UnsupportedError
from blocksieve.cli.bench.cases import MIB, Case, Kernel, Measure
from blocksieve.cli.bench.contenders import Bench
from blocksieve.cli.bench.entries import Entry, Prepared, Watch
from blocksieve.cli.bench.platform import Platform, UnavailableError
from blocksieve.cli.bench.sol_attn_reference import BLOCK as SOL_ATTN_BLOCK
from blocksieve.cli.bench.video_contenders import ATTENDING_STAGE
from blocksieve.cli.common.reference import WrongResultError
from blocksieve.cli.common.terminal import Progress, silence
from blocksieve.cli.common.timing import BURST_SECONDS, Timing, time_bursts

_WATCHES = {Measure.WALL_SPEEDUP: Watch.WALL, Measure.HOST_MICROSECONDS: Watch.HOST}
_AGAINST_OURSELVES = Measure.AGAINST_UNIFORM, Measure.AGAINST_NO_DROPOUT, Measure.SPEEDUP_OVER_TWIN


def run_cases(
    cases: Sequence[Case], platform: Platform, burst_seconds: float = BURST_SECONDS, progress: Progress = silence
) -> dict[str, Any]:
    """The report, as JSON values, on cases that share a workload. What they are compared with gets rows too."""
    workload = cases[0].workload

    def step(text: str) -> None:
        progress(f"{workload.title}: {text}")

    step("checking results against float64")
    run = _Run(Bench(workload, platform))
    cases = run.with_baselines(cases)
    for entry in dict.fromkeys(entry for case in cases for entry in run.entries(case)):
        if entry.kernel in (Kernel.FLEX, Kernel.FLASH4) and platform.dense_kernel is not Kernel.OURS:
            step(f"preparing {entry.kernel.value}, which compiles its kernel")
        try:
            run.prepared[entry] = run.bench.prepare(entry)
        except (UnavailableError, UnsupportedError, WrongResultError) as error:
            run.failures[entry] = error.with_traceback(None)  # its frames would keep the tensors alive
    contenders = {entry: prepared.contender for entry, prepared in run.prepared.items()}
    run.timings = time_bursts(contenders, burst_seconds=burst_seconds, progress=step)
    device = platform.device.describe()
    device["versions"].update(platform.peer_versions)
    return {
        **asdict(workload),
        "device": device,
        "backend": blocksieve.backends(run.bench.inputs[0])[0],
        "dense_kernel": platform.dense_kernel.value,
        "cases": [run.row(case) for case in cases],
    }


def _baseline_measure(entry: Entry) -> Measure:
    if entry.watch is Watch.WALL:
        return Measure.WALL_SPEEDUP
    return Measure.SPEEDUP if entry.kernel.selects else Measure.EFFICIENCY


@dataclass
class _Run:
    bench: Bench
    prepared: dict[Entry, Prepared] = field(default_factory=dict)
    failures: dict[Entry, Exception] = field(default_factory=dict)
    timings: dict[Entry, Timing] = field(default_factory=dict)

    def entries(self, case: Case) -> list[Entry]:
        """The case's own entry, then those that its figure depends on."""
        own = Entry(case.kernel, case.pattern, _WATCHES.get(case.measure, Watch.QUEUED), case.stage)
        dense = Entry(self.bench.platform.dense_kernel, None, own.watch)
        if case.measure.is_memory or case.measure is Measure.HOST_MICROSECONDS:
            return [own]
        if case.measure is Measure.SHARE_OF_CALL:
            return [own, own._replace(stage=None)]
        if case.measure is Measure.AGAINST_UNIFORM and case.pattern:
            return [own, Entry(Kernel.OURS, replace(case.pattern, kind="uniform"))]
        if case.measure is Measure.AGAINST_NO_DROPOUT:
            return [own, own._replace(kernel=Kernel.OURS)]
        if case.measure is Measure.SPEEDUP_OVER_EFFICIENT:
            return [own, Entry(Kernel.EFFICIENT)]
        if case.measure is Measure.SPEEDUP_OVER_TWIN:
            return [own, own._replace(kernel=case.kernel.twin)]
        if case.measure is Measure.SPEEDUP_OVER_SOL_ATTN and case.pattern:
            return [own, Entry(Kernel.SOL_ATTN, replace(case.pattern, block=(SOL_ATTN_BLOCK,) * 2))]
        if case.measure is Measure.SPEEDUP_WITH_SELECT:
            return [own, dense, Entry(Kernel.OURS, case.pattern)]
        return [own, dense]

    def with_baselines(self, cases: Sequence[Case]) -> list[Case]:
        own = {self.entries(case)[0] for case in cases}
        dense = Entry(self.bench.platform.dense_kernel)
        needed = dict.fromkeys([dense, *(entry for case in cases for entry in self.entries(case))])
        baselines = [
            Case(self.bench.workload, entry.pattern, _baseline_measure(entry), kernel=entry.kernel)
            for entry in needed
            if entry not in own
        ]
        return [*baselines, *cases]

    def row(self, case: Case) -> dict[str, Any]:
        entries = self.entries(case)
        row: dict[str, Any] = {
            "kernel": case.kernel.value,
            "stage": case.stage,
            "mask": "selected" if case.kernel.selects else case.pattern.kind if case.pattern else "none",
            "block": case.pattern.block if case.pattern else None,
            "measure": case.measure.value,
            "must": case.must,
            "goal": case.goal,
            "wrong_result": (case.kernel.is_our_attention or case.kernel.is_our_video)
            and isinstance(self.failures.get(entries[0]), WrongResultError),
            **dict.fromkeys(
                ("density", "error", "seconds", "spread", "tflops", "value", "must_met", "goal_met", "note")
            ),
        }
        if entries[0] in self.timings:
            row.update(self._measurements(case, entries[0]))
        if failed := next((entry for entry in entries if entry in self.failures), None):
            row["note"] = f"{failed.kernel.value}: {self.failures[failed]}"
            if row["wrong_result"] and case.must is not None:
                row["must_met"] = row["goal_met"] = False
            return row
        try:
            row["value"] = self._value(case.measure, *entries)
        except UnavailableError as error:
            row["note"] = f"{case.measure.value}: {error}"
            return row
        # The other targets are set against torch's kernels, or for a call from torch.
        if self.bench.platform.dense_kernel is not Kernel.OURS or case.measure in _AGAINST_OURSELVES:
            for name, target in ("must_met", case.must), ("goal_met", case.goal):
                row[name] = None if target is None else case.measure.meets(row["value"], target)
        return row

    def _measurements(self, case: Case, entry: Entry) -> dict[str, Any]:
        found = {"density": self.prepared[entry].density, "error": self.prepared[entry].error}
        if not case.measure.is_memory:
            found.update(seconds=self.timings[entry].median, spread=self.timings[entry].spread)
            if (
                entry.kernel is not Kernel.SELECT
                and entry.watch is not Watch.HOST
                and entry.stage in (None, ATTENDING_STAGE)
            ):
                found.update(tflops=self._tflops(entry))
        return found

    def _tflops(self, entry: Entry) -> float:
        return self.bench.workload.dense_flops * self.prepared[entry].density / self.timings[entry].median / 1e12

    def _value(self, measure: Measure, own: Entry, *others: Entry) -> float:
        if measure.is_memory:
            unit = MIB if measure is Measure.EXTRA_MIB else sum(tensor.nbytes for tensor in self.bench.inputs)
            return self.bench.platform.extra_bytes(self.prepared[own].contender.result) / unit
        if measure is Measure.HOST_MICROSECONDS:
            return self.timings[own].median * 1e6
        baseline, *companions = others
        if measure is Measure.SHARE_OF_CALL:
            return self.timings[own].median / self.timings[baseline].median
        if measure in (Measure.EFFICIENCY, Measure.AGAINST_UNIFORM):
            return self._tflops(own) / self._tflops(baseline)
        return self.timings[baseline].median / sum(self.timings[entry].median for entry in (own, *companions))
