"""Report: the calls of self-attention in one video, and their sums by step and by layer."""

from __future__ import annotations

import json
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Call:
    """One call of self-attention.

    Attributes:
        step, layer: from 0.
        model: its name in the pipeline, such as "transformer_2"; empty for a model on its own.
        dense_reason: why the host's attention ran; None for a sparse call.
        density: the share of the pairs of a query and a visible key that were computed exactly.
        seconds: on the device; None where that is neither the CPU nor a CUDA device, or a CUDA graph was captured.
    """

    step: int
    layer: int
    model: str
    dense_reason: str | None
    density: float
    seconds: float | None


@dataclass(frozen=True, repr=False)
class Report:
    """Prints as a table.

    Attributes:
        calls: those of the latest video, in order.
        videos: how many have been started since `apply`.
        forgotten_calls: how many of the latest video's first calls there was no room for.
    """

    calls: tuple[Call, ...]
    videos: int
    forgotten_calls: int

    def to_json(self) -> str:
        """Every call, and the sums for the whole video, for each step and for each layer."""
        return json.dumps({**self._sums(), "calls": [asdict(call) for call in self.calls]}, indent=2, allow_nan=False)

    def plot(self) -> Figure:
        """Draws density and time over steps and layers, on a new figure. Needs matplotlib."""
        if not self.calls:
            raise ValueError("there is nothing to plot: the model has not run since blocksieve.apply")
        from blocksieve.integrations.report.plot import draw

        return draw(self.calls)

    def __repr__(self) -> str:
        from blocksieve.integrations.report.table import text

        return text(self._sums())

    def _sums(self) -> dict[str, Any]:
        return {
            "videos": self.videos,
            "forgotten_calls": self.forgotten_calls,
            "total": sums_of(self.calls),
            "steps": _sums_by("step", self.calls),
            "layers": _sums_by("layer", self.calls),
        }


def _sums_by(axis: str, calls: Sequence[Call]) -> list[dict[str, Any]]:
    groups = defaultdict(list)
    for call in calls:
        groups[getattr(call, axis)].append(call)
    return [{axis: index, **sums_of(group)} for index, group in sorted(groups.items())]


def sums_of(calls: Sequence[Call]) -> dict[str, Any]:
    sparse = [call for call in calls if call.dense_reason is None]
    dense = [call for call in calls if call.dense_reason is not None]
    return {
        "models": list(dict.fromkeys(call.model for call in calls if call.model)),
        "sparse_calls": len(sparse),
        "sparse_density": fmean(call.density for call in sparse) if sparse else None,
        "sparse_seconds": _seconds(sparse),
        "dense_calls": len(dense),
        "dense_seconds": _seconds(dense),
        "dense_reasons": Counter(call.dense_reason for call in dense),
    }


def _seconds(calls: Sequence[Call]) -> float | None:
    known = [call.seconds for call in calls if call.seconds is not None]
    return sum(known, 0.0) if len(known) == len(calls) else None
