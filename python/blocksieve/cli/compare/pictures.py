"""The pictures of a comparison: each frame's scores, and some frames side by side."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from skimage.transform import resize_local_mean

from blocksieve.cli.common import terminal
from blocksieve.cli.compare import videos
from blocksieve.cli.compare.videos import Frame, Pair

Video = Mapping[str, Any]

_LABELS = {"psnr": "PSNR (dB)", "ssim": "SSIM", "lpips": "LPIPS (lower is closer)"}
_NAMED_LINES = 10  # the colours of matplotlib's cycle
_MOST_MARKERS = 150
_SPREAD_FRAMES, _MOST_VIDEOS = 4, 6
_DPI, _CELL_INCHES = 130, 4
_LONGEST_NAME = 44


def plot(report: Mapping[str, Any]) -> Figure:
    """A line for each video. Of many, those with the lowest SSIM are named, and the rest are grey."""
    metrics = [name for name in _LABELS if name != "lpips" or report["lpips"] is not None]
    ranked = sorted(report["videos"], key=lambda video: video["ssim"])
    figure = Figure(figsize=(10, 2.4 * len(metrics) + 0.8), dpi=_DPI, layout="constrained")
    axes = figure.subplots(len(metrics), sharex=True, squeeze=False)[:, 0]
    for ax, metric in zip(axes, metrics):
        for place, video in enumerate(ranked):
            style: dict[str, Any] = {} if place < _NAMED_LINES else {"color": "0.8", "zorder": 1}
            marker = "." if video["frames"] <= _MOST_MARKERS else ""
            ax.plot(np.array(video["per_frame"][metric], float), marker=marker, linewidth=1.2, **style)
        mean = "all frames are identical" if report[metric] is None else f"mean {report[metric]:.4g}"
        ax.set_title(f"{_LABELS[metric]}: {mean}", loc="left", fontsize=11)
        ax.grid(alpha=0.3)
    axes[-1].set_xlabel("frame")
    axes[-1].xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    a, b = Path(ranked[0]["a"]), Path(ranked[0]["b"])
    if len(ranked) > 1:
        a, b, named = a.parent, b.parent, ranked[:_NAMED_LINES]
        legend = figure.legend(axes[0].lines[: len(named)], ["name"] * len(named), loc="outside right center")
        for text, video in zip(legend.get_texts(), named):  # A label that starts with _ would be dropped.
            text.set(text=_short(Path(video["b"]).name), parse_math=False)
    figure.suptitle(f"{_short(a)} and {_short(b)}", fontweight="bold", parse_math=False)
    return figure


def sheet(report: Mapping[str, Any]) -> Figure:
    """A row for each frame shown: that of A, that of B, and their difference."""
    ranked = sorted(report["videos"], key=lambda video: video["ssim"])[:_MOST_VIDEOS]
    spread = _SPREAD_FRAMES if len(ranked) == 1 else 0
    rows = [(video, *shown) for video in ranked for shown in _thumbnails(video, _chosen_frames(video, spread))]
    heights = [_CELL_INCHES * min(max(video["height"] / video["width"], 0.25), 1.2) for video, *_ in rows]
    figure = Figure(figsize=(3 * _CELL_INCHES + 0.3, sum(heights) + 0.4 * len(rows) + 0.6), dpi=_DPI)
    figure.set_layout_engine("constrained")
    axes = figure.subplots(len(rows), 3, squeeze=False, height_ratios=heights)
    # A few stray pixels should not leave all the others black.
    brightest = max(1.0, *(float(np.quantile(difference, 0.999)) for *_, difference in rows))
    for row, (video, index, a, b, difference) in zip(axes, rows):
        row[0].imshow(a)
        row[1].imshow(b)
        image = row[2].imshow(difference, cmap="magma", vmin=0, vmax=brightest)
        for ax, title in zip(row, (_short(video["a"]), _short(video["b"]), _caption(video, index))):
            ax.set_title(title, fontsize=10, parse_math=False)
            ax.set_axis_off()
    label = "mean absolute difference, of 255"
    figure.colorbar(image, ax=axes, location="bottom", label=label, shrink=0.3, pad=0.01, extend="max")
    return figure


def _worst_frame(video: Video) -> int:
    return int(np.argmin(video["per_frame"]["ssim"]))


def _chosen_frames(video: Video, spread: int) -> list[int]:
    return sorted({_worst_frame(video), *(round(place) for place in np.linspace(0, video["frames"] - 1, spread))})


def _thumbnails(video: Video, chosen: Sequence[int]) -> Iterator[tuple[int, Frame, Frame, Any]]:
    """Decodes again, since the worst frame is known only at the end."""
    shrink = min(_CELL_INCHES * _DPI / max(video["width"], video["height"]), 1)
    shape = [max(round(video[side] * shrink), 1) for side in ("height", "width")]

    def small(image: Any) -> Any:
        return resize_local_mean(image, shape, preserve_range=True)  # type: ignore[no-untyped-call]

    frames = videos.frame_pairs(Pair(Path(video["a"]), Path(video["b"])))
    for index, (a, b) in enumerate(islice(frames, chosen[-1] + 1)):
        if index in chosen:
            difference = np.abs(a.astype(np.int16) - b).mean(2)
            yield index, small(a).round().astype(np.uint8), small(b).round().astype(np.uint8), small(difference)


def _caption(video: Video, index: int) -> str:
    psnr, ssim = (video["per_frame"][metric][index] for metric in ("psnr", "ssim"))
    if psnr is None:
        return f"frame {index}: identical"
    return f"frame {index}{' (worst)' * (index == _worst_frame(video))}: {psnr:.1f} dB, SSIM {ssim:.3f}"


def _short(name: object) -> str:
    text = terminal.printable(str(name))
    half = _LONGEST_NAME // 2
    return text if len(text) <= _LONGEST_NAME else f"{text[:half]}…{text[-half:]}"
