"""Fair timing of several calls against each other."""

from __future__ import annotations

import argparse
import math
import random
import statistics
from collections.abc import Hashable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Callable, TypeVar

from blocksieve.cli.common.terminal import Progress, burst_option, silence

BURSTS = 7
BURST_SECONDS = 0.4

Clock = Callable[[Callable[[], object]], float]
Name = TypeVar("Name", bound=Hashable)


@dataclass(frozen=True)
class Contender:
    call: Callable[[], Any]
    clock: Clock  # such as Device.seconds
    setting: Callable[[], AbstractContextManager[Any]] = nullcontext  # entered outside the clock
    repeats: int | None = None  # calls in a burst; by default as many as fill it

    def result(self) -> Any:
        with self.setting():
            return self.call()

    def seconds_per_call(self, repeats: int) -> float:
        def burst() -> None:
            for _ in range(repeats):
                self.call()

        with self.setting():
            return self.clock(burst) / repeats


@dataclass(frozen=True)
class Timing:
    """Seconds per call, in each burst."""

    samples: tuple[float, ...]

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float:
        """From the fastest burst to the slowest, as a share of the median."""
        return (max(self.samples) - min(self.samples)) / self.median


def add_burst_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--burst-ms",
        type=burst_option,
        default=1000 * BURST_SECONDS,
        metavar="MS",
        help="length of a timed burst (default: %(default).0f; shorter ones flatter a GPU)",
    )


def time_bursts(
    contenders: Mapping[Name, Contender],
    bursts: int = BURSTS,
    burst_seconds: float = BURST_SECONDS,
    progress: Progress = silence,
) -> dict[Name, Timing]:
    """Warms up, then times each contender once a round, in shuffled order: a GPU slows as it heats and draws power."""
    estimates = {name: _warm_up(contender, burst_seconds) for name, contender in contenders.items()}
    repeats = {name: contenders[name].repeats or max(1, round(burst_seconds / estimates[name])) for name in contenders}
    samples: dict[Name, list[float]] = {name: [] for name in contenders}
    round_seconds = sum(repeats[name] * seconds for name, seconds in estimates.items())
    progress(f"timing {bursts} rounds, about {math.ceil(bursts * round_seconds)} s")
    for _ in range(bursts):
        for name in random.sample(list(contenders), len(contenders)):
            samples[name].append(contenders[name].seconds_per_call(repeats[name]))
    return {name: Timing(tuple(seconds)) for name, seconds in samples.items()}


def _warm_up(contender: Contender, burst_seconds: float) -> float:
    """Returns roughly the seconds that a call takes."""
    seconds = contender.seconds_per_call(1)
    if seconds < burst_seconds / 2:
        seconds = contender.seconds_per_call(1)
    # A short call made alone is mostly the latency of its launch.
    if (repeats := round(burst_seconds / 10 / seconds)) > 1:
        seconds = contender.seconds_per_call(repeats)
    return seconds
