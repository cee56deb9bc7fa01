"""Each frame's scores, and their means: over the frames of a video, and then over the videos."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from statistics import fmean
from typing import Any, Callable

import numpy as np
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from blocksieve.cli.common import terminal
from blocksieve.cli.compare import videos
from blocksieve.cli.compare.videos import Extent, Frame, Pair

Distance = Callable[[Frame, Frame], float]

_METRICS = "psnr", "ssim", "lpips"
_SSIM_WINDOW = 7
_LPIPS_SMALLEST_SIDE = 31  # Less leaves AlexNet's last layers no pixel.
_PIXELS_AT_ONCE = 8 * 1280 * 720
_PROGRESS_SECONDS = 5


def measure(pairs: Sequence[Pair], with_lpips: bool | None, progress: terminal.Progress) -> dict[str, Any]:
    """The report. If `with_lpips` is None, whatever stands in the way of LPIPS becomes a note."""
    extents = [videos.checked_extent(pair) for pair in pairs]
    _check_sides(pairs, extents, "SSIM", _SSIM_WINDOW)
    lpips, notes = None, []
    if with_lpips is not False:
        try:
            _check_sides(pairs, extents, "LPIPS", _LPIPS_SMALLEST_SIDE)
            lpips = _load_lpips()
        except ValueError as error:
            if with_lpips:
                raise
            notes.append(str(error))
    reports = [_measure_pair(pair, extent, lpips, progress) for pair, extent in zip(pairs, extents)]
    means = {name: _mean(report[name] for report in reports) for name in _METRICS}
    if means["psnr"] is not None and any(report["identical_frames"] for report in reports):
        notes.append("PSNR leaves out identical frames")
    return {**means, "notes": notes, "videos": reports}


def _check_sides(pairs: Sequence[Pair], extents: Sequence[Extent], metric: str, least: int) -> None:
    for pair, (width, height, _) in zip(pairs, extents):
        if min(width, height) < least:
            raise ValueError(f"{metric} needs at least {least}x{least} pixels, and {pair.a} is {width}x{height}")


def _load_lpips() -> Distance:
    try:
        from blocksieve.cli.compare.perceptual import load
    except ImportError as error:
        raise ValueError(f"LPIPS needs a package: pip install lpips ({error})") from error
    return load()


def _measure_pair(pair: Pair, extent: Extent, lpips: Distance | None, progress: terminal.Progress) -> dict[str, Any]:
    rows, told = [], time.monotonic()
    progress(f"comparing {pair.a} and {pair.b}")
    for row in _score_frames(pair, extent, lpips):
        rows.append(row)
        if time.monotonic() - told > _PROGRESS_SECONDS:
            progress(f"{len(rows):,} of {extent.packets:,} frames")
            told = time.monotonic()
    per_frame = dict(zip(_METRICS, zip(*rows)))
    return {
        "a": str(pair.a),
        "b": str(pair.b),
        "width": extent.width,
        "height": extent.height,
        "frames": len(rows),
        "identical_frames": per_frame["psnr"].count(None),
        **{name: _mean(values) for name, values in per_frame.items()},
        "per_frame": per_frame,
    }


def _score_frames(pair: Pair, extent: Extent, lpips: Distance | None) -> Iterator[tuple[float | None, ...]]:
    """A few at a time, since a pool would otherwise draw the whole video into memory."""
    at_once = max(min(os.cpu_count() or 1, _PIXELS_AT_ONCE // (extent.width * extent.height)), 1)
    frames = videos.frame_pairs(pair)
    with ThreadPoolExecutor(at_once) as pool:
        while batch := list(islice(frames, at_once)):
            for (a, b), classic in zip(batch, pool.map(_psnr_and_ssim, *zip(*batch))):
                yield *classic, None if lpips is None else lpips(a, b)


def _psnr_and_ssim(a: Frame, b: Frame) -> tuple[float | None, float]:
    if np.array_equal(a, b):
        return None, 1.0
    psnr = peak_signal_noise_ratio(a, b, data_range=255)  # type: ignore[no-untyped-call]
    ssim = structural_similarity(a, b, data_range=255, channel_axis=2)  # type: ignore[no-untyped-call]
    return float(psnr), float(ssim)


def _mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None
