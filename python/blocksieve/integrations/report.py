"""Report: the calls of self-attention in one video."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Call:
    """One call of self-attention. `dense_reason` is None if it was sparse."""

    step: int
    layer: int
    model: str
    dense_reason: str | None
    density: float
    seconds: float | None


@dataclass(frozen=True)
class Report:
    """The latest video's calls, in order; the number of videos so far; and the calls that there was no room for."""

    calls: tuple[Call, ...]
    videos: int
    forgotten_calls: int
