"""Runs video_attention, or selects and attends, and measures that against dense attention."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Callable

import numpy as np
from numpy.typing import NDArray

import blocksieve
from blocksieve.arrays import Array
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
    device, block, causal, video = placement.device, method.block, method.causal, method.video
    q, k, v = (device.upload(values) for values in placement.cast(inputs))
    stopwatch = _Stopwatch(device, progress)
    if video:
        attend = partial(blocksieve.video_attention, q, k, v, video.grid, method.density, video.grid_start)
        attend = partial(attend, exact=video.exact, precision=placement.precision)
        if method.density is None:  # A dense call runs the other stages only if it is asked for its choice.
            out, (_, chosen) = stopwatch.run("sparse", attend), attend(return_choice=True)
        else:
            out, chosen = stopwatch.run("sparse", partial(attend, return_choice=True))
        mask, orders = chosen.mask, [device.download(order) for order in (chosen.q_order, chosen.k_order)]
    else:
        assert method.density is not None
        mask = stopwatch.run("select", partial(blocksieve.select, q, k, method.density, block, causal))
        attend = partial(blocksieve.attention, q, k, v, mask, causal, precision=placement.precision)
        out = stopwatch.run("sparse", attend)
        orders = [np.broadcast_to(np.arange(tokens.shape[2]), tokens.shape[:3]) for tokens in (q, k)]
    out = device.download(out)
    dense = device.download(stopwatch.run("dense", partial(blocksieve.attention, q, k, v, None, causal)))
    _check_no_row_overflowed(device, q, k, v, dense, causal)
    error, head_errors = relative_errors(out, dense)
    seconds, timings = stopwatch.medians()
    blocks = device.download(mask.to_dense())
    report = {
        "source": inputs.source,
        "description": inputs.description,
        **dict(zip(("batch", "heads", "q_tokens", "dim"), q.shape)),
        "kv_heads": k.shape[1],
        "kv_tokens": k.shape[2],
        "dtype": placement.dtype,
        "precision": placement.precision,
        "causal": causal,
        "device": device.describe(),
        "backend": placement.backend,
        "method": "video_attention" if video else "select",
        "grid": video and video.grid,
        "grid_start": video and video.grid_start,
        "exact": video and video.exact,
        "block": block,
        "requested_density": method.density or 1.0,
        "density": pairs.kept_share(blocks, pairs.block_pairs(q.shape[2], k.shape[2], block, causal)),
        "seconds": seconds,
        "timings": timings,
        "speedup": seconds["dense"] / seconds["sparse"],
        "speedup_with_select": seconds["dense"] / (seconds["sparse"] + seconds.get("select", 0)),
        "relative_error": error,
        "head_errors": head_errors,
        "notes": [*method.notes, *_one_block_notes(k.shape[2], block), *placement.notes],
    }
    return Trial(out, dense, Choice(blocks, *orders), _clip(video, inputs), report)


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


def _check_no_row_overflowed(device: Device, q: Array, k: Array, v: Array, dense: NDArray[Any], causal: bool) -> None:
    """A query whose scores all overflow to -inf gets zeros, as if it saw no key. Its lse shows the difference."""
    first_seeing = max(q.shape[2] - k.shape[2], 0) if causal else 0
    if not (dense[:, :, first_seeing:] != 0).any(axis=3).all():
        _, lse = blocksieve.attention(q, k, v, causal=causal, return_lse=True)
        if not np.isfinite(device.download(lse)[:, :, first_seeing:]).all():
            raise ValueError(f"the scores are not finite: {_OVERFLOW}")


class _Stopwatch:
    """Times the calls whose results are needed anyway, and repeats them only if they are short."""

    def __init__(self, device: Device, progress: Progress) -> None:
        self._device = device
        self._progress = progress
        self._contenders: dict[str, Contender] = {}
        self._first_seconds: dict[str, float] = {}

    def run(self, name: str, call: Callable[[], Any]) -> Any:
        self._progress("selecting blocks" if name == "select" else f"computing {name} attention")
        results = []
        self._first_seconds[name] = self._device.seconds(lambda: results.append(call()))
        self._contenders[name] = Contender(call, self._device.seconds)
        return results[0]

    def medians(self) -> tuple[Mapping[str, float], int]:
        """Seconds for each call, and of how many timings they are the median."""
        if sum(self._first_seconds.values()) > _LONG_SECONDS:
            return self._first_seconds, 1
        timings = time_bursts(self._contenders, BURSTS, _BURST_SECONDS, self._progress)
        return {name: timing.median for name, timing in timings.items()}, BURSTS
