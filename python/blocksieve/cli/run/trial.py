"""Runs video_attention, or selects and attends, and measures that against dense attention."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable, Optional

import numpy as np
from numpy.typing import NDArray

import blocksieve
from blocksieve.cli.common import pairs
from blocksieve.cli.common.devices import Device
from blocksieve.cli.common.grids import Grid
from blocksieve.cli.common.terminal import Progress
from blocksieve.cli.common.timing import BURSTS, Contender, time_bursts
from blocksieve.cli.run.inputs import Inputs
from blocksieve.cli.run.method import Method, Video
from blocksieve.cli.run.placement import Placement

# Calls that take longer than this in all are timed once: warming up changes little, and repeats would be a long wait.
_LONG_SECONDS = 1.0
_BURST_SECONDS = 0.04
_OVERFLOW = "q, k or v is so large that float32 overflows"

_Timed = tuple[Optional[float], str]  # a density, and "select", "sparse" or "dense"


@dataclass(frozen=True)
class Choice:
    """On the host. `blocks` is over the places of the orders, which are [batch, heads or kv_heads, tokens]."""

    blocks: NDArray[np.bool_]
    q_order: NDArray[Any]
    k_order: NDArray[Any]


@dataclass(frozen=True)
class Trial:
    out: NDArray[Any]
    dense: NDArray[Any]
    choice: Choice
    grid: Grid | None  # where the keys are known to be a clip's, whichever method ran
    report: dict[str, Any]  # JSON values


def run_trial(inputs: Inputs, placement: Placement, method: Method, progress: Progress) -> Trial:
    problem = _Problem(inputs, placement, method, progress)
    out, choice = problem.sparse(method.density)
    dense = problem.dense()
    accuracy = problem.accuracy(method.density, out, choice, dense)
    seconds, timings = problem.stopwatch.medians()
    report = {**problem.facts(), **accuracy, **_speed(seconds, method.density), "timings": timings}
    return Trial(out, dense, choice, _clip(method.video, inputs), report)


def run_sweep(
    inputs: Inputs, placement: Placement, method: Method, densities: Sequence[float], progress: Progress
) -> dict[str, Any]:
    """A report with a row for each density. All are timed in the same rounds, and only one result is held at a time."""
    problem = _Problem(inputs, placement, method, progress)
    dense = problem.dense()
    rows = [problem.accuracy(density, *problem.sparse(density), dense) for density in densities]
    seconds, timings = problem.stopwatch.medians()
    sweep = [{**row, **_speed(seconds, density)} for row, density in zip(rows, densities)]
    return {**problem.facts(), "timings": timings, "sweep": sweep}


class _Problem:
    """q, k and v on the device. Each call that is made on them is timed."""

    def __init__(self, inputs: Inputs, placement: Placement, method: Method, progress: Progress) -> None:
        self._inputs, self._placement, self._method, self._device = inputs, placement, method, placement.device
        self._qkv = [self._device.upload(values) for values in placement.cast(inputs)]
        self.stopwatch = _Stopwatch(self._device, progress)

    def sparse(self, density: float | None) -> tuple[NDArray[Any], Choice]:
        (q, k, v), method, download = self._qkv, self._method, self._device.download
        scale, precision, run = self._inputs.scale, self._placement.precision, partial(self.stopwatch.run, density)
        if video := method.video:
            attend = partial(blocksieve.video_attention, q, k, v, video.grid, density, video.grid_start)
            attend = partial(attend, exact=video.exact, scale=scale, precision=precision)
            if density is None:  # A dense call runs the other stages only if it is asked for its choice.
                out, (_, chosen) = run("sparse", attend), attend(return_choice=True)
            else:
                out, chosen = run("sparse", partial(attend, return_choice=True))
            mask, orders = chosen.mask, [download(order) for order in (chosen.q_order, chosen.k_order)]
        else:
            assert density is not None
            mask = run("select", partial(blocksieve.select, q, k, density, method.block, method.causal, scale=scale))
            out = run("sparse", partial(blocksieve.attention, q, k, v, mask, method.causal, scale, precision=precision))
            orders = [np.broadcast_to(np.arange(tokens.shape[2]), tokens.shape[:3]) for tokens in (q, k)]
        return download(out), Choice(download(mask.to_dense()), *orders)

    def dense(self) -> NDArray[Any]:
        (q, k, v), causal = self._qkv, self._method.causal
        attend = partial(blocksieve.attention, q, k, v, None, causal, self._inputs.scale)
        dense = self._device.download(self.stopwatch.run(None, "dense", attend))
        # A query whose scores all overflow to -inf gets zeros, as if it saw no key. Its lse shows the difference.
        first_seeing = max(q.shape[2] - k.shape[2], 0) if causal else 0
        if not (dense[:, :, first_seeing:] != 0).any(axis=3).all():
            _, lse = attend(return_lse=True)
            if not np.isfinite(self._device.download(lse)[:, :, first_seeing:]).all():
                raise ValueError(f"the scores are not finite: {_OVERFLOW}")
        return dense

    def accuracy(self, density: float | None, out: NDArray[Any], choice: Choice, dense: NDArray[Any]) -> dict[str, Any]:
        (q, k, _), method = self._qkv, self._method
        error, head_errors = relative_errors(out, dense)
        visible = pairs.block_pairs(q.shape[2], k.shape[2], method.block, method.causal)
        return {
            "requested_density": density or 1.0,
            "density": pairs.kept_share(choice.blocks, visible),
            "relative_error": error,
            "head_errors": head_errors,
        }

    def facts(self) -> dict[str, Any]:
        """What does not depend on the density."""
        (q, k, _), placement, method, video = self._qkv, self._placement, self._method, self._method.video
        return {
            "source": self._inputs.source,
            "description": self._inputs.description,
            **dict(zip(("batch", "heads", "q_tokens", "dim"), q.shape)),
            "kv_heads": k.shape[1],
            "kv_tokens": k.shape[2],
            "dtype": placement.dtype,
            "precision": placement.precision,
            "scale": self._inputs.scale,
            "causal": method.causal,
            "device": self._device.describe(),
            "backend": placement.backend,
            "method": "video_attention" if video else "select",
            "grid": video and video.grid,
            "grid_start": video and video.grid_start,
            "exact": video and video.exact,
            "block": method.block,
            "notes": [*method.notes, *_one_block_notes(k.shape[2], method.block), *placement.notes],
        }


def _speed(medians: Mapping[_Timed, float], density: float | None) -> dict[str, Any]:
    seconds = {name: median for (of, name), median in medians.items() if of == density or name == "dense"}
    return {
        "seconds": seconds,
        "speedup": seconds["dense"] / seconds["sparse"],
        "speedup_with_select": seconds["dense"] / (seconds["sparse"] + seconds.get("select", 0)),
    }


def _clip(video: Video | None, inputs: Inputs) -> Grid | None:
    return Grid(video.grid, video.grid_start) if video and video.grid else inputs.whole_grid


def _one_block_notes(keys: int, block: tuple[int, int]) -> list[str]:
    note = f"k's {keys:,} tokens lie in one block, so nothing could be skipped. If it has more, see --layout."
    return [note] if keys <= block[1] else []


def relative_errors(found: NDArray[Any], exact: NDArray[Any]) -> tuple[float, list[float]]:
    """|found - exact| / |exact| of [batch, heads, tokens, dim]: of the whole, and of each head."""
    squares = np.zeros((exact.shape[1], 2))
    for batch, head in np.ndindex(*exact.shape[:2]):
        wanted = exact[batch, head].astype(np.float64).ravel()
        miss = found[batch, head].astype(np.float64).ravel() - wanted
        # Not BLAS, whose threads would still be spinning when the timing starts.
        squares[head] += np.einsum("i,i", miss, miss), np.einsum("i,i", wanted, wanted)
    if not np.isfinite(squares).all():
        raise ValueError(f"the result is not finite: {_OVERFLOW}")

    def ratio(miss: float, size: float) -> float:
        return float(np.sqrt(miss / size)) if size else float(miss > 0)

    return ratio(*squares.sum(0)), [ratio(*head) for head in squares]


class _Stopwatch:
    """Times the calls whose results are needed anyway, and repeats them only if they are short."""

    def __init__(self, device: Device, progress: Progress) -> None:
        self._device = device
        self._progress = progress
        self._contenders: dict[_Timed, Contender] = {}
        self._first_seconds: dict[_Timed, float] = {}

    def run(self, density: float | None, name: str, call: Callable[[], Any]) -> Any:
        work = "selecting blocks" if name == "select" else f"computing {name} attention"
        self._progress(work if density is None else f"{work} at a density of {density:g}")
        results = []
        self._first_seconds[density, name] = self._device.seconds(lambda: results.append(call()))
        self._contenders[density, name] = Contender(call, self._device.seconds)
        return results[0]

    def medians(self) -> tuple[Mapping[_Timed, float], int]:
        """Seconds for each call, and of how many timings they are the median."""
        if sum(self._first_seconds.values()) > _LONG_SECONDS:
            return self._first_seconds, 1
        timings = time_bursts(self._contenders, BURSTS, _BURST_SECONDS, self._progress)
        return {name: timing.median for name, timing in timings.items()}, BURSTS
