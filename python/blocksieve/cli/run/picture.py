"""The picture of a trial: where one head's attention goes, which blocks were kept, and what that saved and cost."""

from __future__ import annotations

import math
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm, Normalize
from matplotlib.figure import Figure, SubFigure
from matplotlib.image import AxesImage
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from blocksieve.cli.common import terminal
from blocksieve.cli.common.grids import Grid
from blocksieve.cli.run.inputs import Inputs
from blocksieve.cli.run.trial import Choice, Trial

_KEPT, _SKIPPED, _DENSE, _SELECT, _MUTED = "#1f6feb", "#eef1f5", "#aab2bd", "#f59e0b", "#57606a"
_HEAT, _ERROR = "magma", "Reds"
_SAMPLED_QUERIES = 8  # of each block
_SHOWN_FRAMES = 6
_CAPTION_WIDTH = 175


def draw(inputs: Inputs, trial: Trial) -> Figure:
    """Shows the first sequence, and the head of median error, so that the picture does not flatter."""
    report = trial.report
    head = int(np.argsort(report["head_errors"])[report["heads"] // 2])
    weights = _Weights(inputs, trial.choice, head, report["causal"])
    blocks = trial.choice.blocks[0, head]
    cached = report["kv_tokens"] - report["q_tokens"]  # the keys before the first query
    grid = trial.grid if trial.grid and trial.grid.end > cached else None
    heights = [4.3, 4.0] if grid else [4.3]
    figure = Figure(figsize=(12, sum(heights) + 0.9), dpi=130, layout="constrained")
    panels = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    attention_ax, blocks_ax, times_ax = panels[0].subplots(1, 3, width_ratios=(1, 1, 0.62))
    shares = weights.of_blocks(report["block"])
    _draw_matrix(attention_ax, report, f"Dense attention, head {head} (log scale)", shares, _HEAT, _log_norm(shares))
    held = (shares * blocks).sum() / shares.sum()
    title = f"Kept blocks: {held:.0%} of this head's attention"
    _draw_matrix(blocks_ax, report, title, blocks, ListedColormap([_SKIPPED, _KEPT]), None)
    _draw_times(times_ax, report)
    if grid:
        axes = panels[1].subplots(3, len(_shown_frames(grid, cached)), squeeze=False)
        _draw_query(axes[:2], grid, cached, weights, blocks, report["block"])
        _draw_errors(panels[1], axes[2], grid, cached, trial)
        title = (
            "The keys that one query (circled) attends to in this head, and each token's relative error in all heads"
        )
        panels[1].suptitle(title, fontsize=11)
    headline = "{density:.0%} of the work, {speedup_with_select:.1f}x as fast, relative error {relative_error:.2g}"
    figure.suptitle(headline.format(**report), fontsize=16, fontweight="bold")
    figure.supxlabel(caption(report), fontsize=9, color=_MUTED, parse_math=False)
    return figure


class _Weights:
    """One head's softmax, by the formula, for chosen queries. Tokens are in the order that the blocks were cut in."""

    def __init__(self, inputs: Inputs, choice: Choice, head: int, causal: bool) -> None:
        kv_head = head // (inputs.q.shape[1] // inputs.k.shape[1])
        q_order, k_order = choice.q_order[0, head], choice.k_order[0, kv_head]
        self.q_places, self.k_places = np.argsort(q_order), np.argsort(k_order)  # of each token
        self._q = inputs.q[0, head, q_order].astype(np.float64)
        self._k = inputs.k[0, kv_head, k_order].astype(np.float64)
        self._causal = causal
        self._scale = 1 / math.sqrt(self._q.shape[1]) if inputs.scale is None else inputs.scale

    def of_queries(self, queries: NDArray[Any]) -> NDArray[Any]:
        """[queries, kv_tokens]"""
        scores = self._q[queries] @ self._k.T * self._scale
        lowest = np.finfo(scores.dtype).min
        if self._causal:
            scores[np.arange(len(self._k)) > queries[:, None] + len(self._k) - len(self._q)] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=lowest))
        return np.asarray(weights / np.maximum(weights.sum(-1, keepdims=True), 1))  # 0 for a query that sees no key

    def of_blocks(self, block: tuple[int, int]) -> NDArray[Any]:
        """[q_blocks, kv_blocks]: each block's share of its row, from a sample of the row's queries."""
        rows = []
        for first in range(0, len(self._q), block[0]):
            queries = np.linspace(first, min(first + block[0], len(self._q)) - 1, _SAMPLED_QUERIES).astype(int)
            rows.append(np.add.reduceat(self.of_queries(queries).mean(0), range(0, len(self._k), block[1])))
        return np.stack(rows)


def _log_norm(shares: NDArray[Any]) -> LogNorm:
    """Three decades below the brightest values, leaving out a few outliers."""
    top = np.quantile(shares[shares > 0], 0.999) if shares.any() else 1
    return LogNorm(top / 1000, top, clip=True)


def _positive(values: NDArray[Any], norm: LogNorm | None) -> NDArray[Any]:
    return values if norm is None or norm.vmin is None else np.maximum(values, norm.vmin)


def _draw_matrix(
    ax: Axes, report: dict[str, Any], title: str, values: NDArray[Any], colours: Any, norm: LogNorm | None
) -> None:
    extent = 0, values.shape[1] * report["block"][1], values.shape[0] * report["block"][0], 0
    image = ax.imshow(_positive(values, norm), colours, norm, extent=extent, aspect="auto")
    if norm is None:
        image.set_clim(0, 1)
    order = ", reordered" if report["method"] == "video_attention" else ""
    ax.set(xlabel=f"key{order}", ylabel=f"query{order}", xlim=(0, report["kv_tokens"]), ylim=(report["q_tokens"], 0))
    ax.set_title(title, loc="left", fontsize=11)
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))
        axis.set_major_formatter(EngFormatter(sep=""))
    ax.tick_params(colors=_MUTED, labelsize=9, length=0)
    ax.spines[:].set_visible(False)


def _draw_times(ax: Axes, report: dict[str, Any]) -> None:
    dense, sparse, select = (report["seconds"].get(name, 0) for name in ("dense", "sparse", "select"))
    ax.bar_label(ax.bar("dense", dense, 0.7, color=_DENSE), [terminal.duration(dense)], padding=3)
    if report["method"] == "video_attention":
        top = ax.bar("whole call", sparse, 0.7, color=_KEPT)
    else:
        ax.bar("sparse", sparse, 0.7, color=_KEPT, label=f"attention\n{terminal.duration(sparse)}")
        top = ax.bar("sparse", select, 0.7, sparse, color=_SELECT, label=f"selection\n{terminal.duration(select)}")
        ax.legend(frameon=False, fontsize=9, loc="upper right", handlelength=1, reverse=True)
    ax.bar_label(top, [terminal.duration(sparse + select)], padding=3)
    ax.set(yticks=[], ylim=(0, 1.1 * max(dense, sparse + select)))
    ax.set_title("Time, all heads", loc="left", fontsize=11)
    ax.tick_params(length=0)
    ax.spines[["left", "top", "right"]].set_visible(False)
    ax.spines["bottom"].set_color(_DENSE)


def _shown_query(grid: Grid, cached: int) -> tuple[int, ...]:
    """The frame, row and column of the token in the middle of the frames that have queries."""
    frames, rows, columns = grid.sizes
    first = max(cached - grid.start, 0)
    middle = np.ravel_multi_index(((first // (rows * columns) + frames) // 2, rows // 2, columns // 2), grid.sizes)
    return tuple(map(int, np.unravel_index(max(int(middle), first), grid.sizes)))


def _shown_frames(grid: Grid, cached: int) -> NDArray[Any]:
    """Evenly spaced, with the shown query's among them."""
    count, frame = grid.sizes[0], _shown_query(grid, cached)[0]
    frames = np.linspace(0, count - 1, min(_SHOWN_FRAMES, count)).round().astype(int)
    frames[np.abs(frames - frame).argmin()] = frame
    return np.asarray(frames)


def _on_grid(by_token: NDArray[Any], grid: Grid) -> NDArray[Any]:
    return by_token[grid.start : grid.end].reshape(grid.sizes)


def _draw_frame(ax: Axes, values: NDArray[Any], colours: str, norm: Normalize) -> AxesImage:
    ax.set(xticks=[], yticks=[], facecolor=_SKIPPED)
    ax.spines[:].set_visible(False)
    return ax.imshow(values, colours, norm, interpolation="nearest")


def _draw_query(
    axes: NDArray[Any], grid: Grid, cached: int, weights: _Weights, blocks: NDArray[np.bool_], block: tuple[int, int]
) -> None:
    """The attention of one query: all of it, and the part computed exactly."""
    frame, row, column = _shown_query(grid, cached)
    place = weights.q_places[grid.start - cached + np.ravel_multi_index((frame, row, column), grid.sizes)]
    dense = _on_grid(weights.of_queries(np.array([place]))[0, weights.k_places], grid)
    kept = _on_grid(blocks[place // block[0], weights.k_places // block[1]], grid)
    norm = _log_norm(dense)
    for (top, bottom), shown in zip(axes.T, _shown_frames(grid, cached)):
        heat = _positive(dense[shown], norm)
        for ax, values in (top, heat), (bottom, np.ma.masked_array(heat, ~kept[shown])):
            _draw_frame(ax, values, _HEAT, norm)
            if shown == frame:
                ax.plot(column, row, "o", markersize=9, markerfacecolor="none", markeredgecolor="#22d3ee", mew=1.6)
    axes[0, 0].set_ylabel("dense")
    axes[1, 0].set_ylabel("kept")


def _draw_errors(panel: SubFigure, axes: NDArray[Any], grid: Grid, cached: int, trial: Trial) -> None:
    """Keys that are no queries have none, and stay blank."""
    errors = _on_grid(np.concatenate([np.full(cached, np.nan), token_errors(trial.out[0], trial.dense[0])]), grid)
    norm = Normalize(0, float(np.nanquantile(errors, 0.995) or np.nanmax(errors)) or 1)
    for ax, shown in zip(axes, _shown_frames(grid, cached)):
        image = _draw_frame(ax, errors[shown], _ERROR, norm)
        ax.set_xlabel(f"frame {shown}", fontsize=9, color=_MUTED)
    axes[0].set_ylabel("error")
    bar = panel.colorbar(image, axes[-1].inset_axes((1.04, 0, 0.05, 1)), ticks=MaxNLocator(3))
    bar.ax.tick_params(colors=_MUTED, labelsize=8, length=0)
    bar.ax.spines[:].set_visible(False)


def token_errors(out: NDArray[Any], dense: NDArray[Any]) -> NDArray[Any]:
    """Of [heads, tokens, dim]. The root of their mean square is the relative error of the whole."""
    misses, size = np.zeros(out.shape[1]), 0.0
    for found, exact in zip(out, dense):
        wanted = exact.astype(np.float64)
        misses += np.square(found.astype(np.float64) - wanted).sum(1)
        size += np.square(wanted).sum(1).mean()
    return np.asarray(np.sqrt(misses / (size or 1)))


def caption(report: dict[str, Any]) -> str:
    source = ": ".join(filter(None, (Path(report["source"]).name, report["description"])))
    blocks = "{} with {} x {} blocks".format(report["method"], *report["block"])
    setting = f"{terminal.shape_text(report)}, {blocks}; back end {report['backend']} on {report['device']['name']}"
    lines = (textwrap.fill(terminal.printable(line), _CAPTION_WIDTH, max_lines=2) for line in (source, setting))
    return "\n".join(lines)
