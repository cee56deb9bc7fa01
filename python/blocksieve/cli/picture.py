"""The picture of a trial: where one head's attention goes, which blocks were kept, and what that saved."""

from __future__ import annotations

import math
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap, LogNorm
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import EngFormatter, MaxNLocator
from numpy.typing import NDArray

from blocksieve.cli import terminal
from blocksieve.cli.inputs import Inputs
from blocksieve.cli.trial import Trial

_KEPT, _SKIPPED, _DENSE, _SELECT, _MUTED = "#1f6feb", "#eef1f5", "#aab2bd", "#f59e0b", "#57606a"
_HEAT = "magma"
_SAMPLED_QUERIES = 8  # of each block
_SHOWN_FRAMES = 6
_CAPTION_WIDTH = 175


def draw(inputs: Inputs, trial: Trial) -> Figure:
    """Shows the first sequence, and the head of median error, so that the picture does not flatter."""
    report = trial.report
    head = int(np.argsort(report["head_errors"])[report["heads"] // 2])
    weights = _Weights(inputs, head, report["causal"])
    blocks = trial.blocks[0, head]
    heights = [4.3, 2.9] if inputs.grid else [4.3]
    figure = Figure(figsize=(12, sum(heights) + 0.9), dpi=130, layout="constrained")
    panels = figure.subfigures(len(heights), height_ratios=heights, squeeze=False)[:, 0]
    attention_ax, blocks_ax, times_ax = panels[0].subplots(1, 3, width_ratios=(1, 1, 0.62))
    shares = weights.of_blocks(report["block"])
    _draw_matrix(attention_ax, report, f"Dense attention, head {head} (log scale)", shares, _HEAT, _log_norm(shares))
    held = (shares * blocks).sum() / shares.sum()
    title = f"Kept blocks: {held:.0%} of this head's attention"
    _draw_matrix(blocks_ax, report, title, blocks, ListedColormap([_SKIPPED, _KEPT]), None)
    _draw_times(times_ax, report)
    if inputs.grid:
        _draw_frames(panels[1], inputs.grid, weights, blocks, report["block"])
    headline = "{density:.0%} of the work, {speedup_with_select:.1f}x as fast, relative error {relative_error:.2g}"
    figure.suptitle(headline.format(**report), fontsize=16, fontweight="bold")
    figure.supxlabel(_caption(report), fontsize=9, color=_MUTED, parse_math=False)
    return figure


class _Weights:
    """One head's softmax, by the formula, for chosen queries."""

    def __init__(self, inputs: Inputs, head: int, causal: bool) -> None:
        self._q = inputs.q[0, head].astype(np.float64)
        self._k = inputs.k[0, head // (inputs.q.shape[1] // inputs.k.shape[1])].astype(np.float64)
        self._causal = causal

    def of_queries(self, queries: NDArray[Any]) -> NDArray[Any]:
        """[queries, kv_tokens]"""
        scores = self._q[queries] @ self._k.T / math.sqrt(self._q.shape[1])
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
    top = np.quantile(shares[shares > 0], 0.999)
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
    ax.set(xlabel="key", ylabel="query", xlim=(0, report["kv_tokens"]), ylim=(report["q_tokens"], 0))
    ax.set_title(title, loc="left", fontsize=11)
    for axis in ax.xaxis, ax.yaxis:
        axis.set_major_locator(MaxNLocator(4, steps=[1, 2, 5, 10], integer=True))
        axis.set_major_formatter(EngFormatter(sep=""))
    ax.tick_params(colors=_MUTED, labelsize=9, length=0)
    ax.spines[:].set_visible(False)


def _draw_times(ax: Axes, report: dict[str, Any]) -> None:
    dense, sparse, select = (report["seconds"][name] for name in ("dense", "sparse", "select"))
    ax.bar_label(ax.bar("dense", dense, 0.7, color=_DENSE), [terminal.duration(dense)], padding=3)
    ax.bar("sparse", sparse, 0.7, color=_KEPT, label=f"attention\n{terminal.duration(sparse)}")
    top = ax.bar("sparse", select, 0.7, sparse, color=_SELECT, label=f"selection\n{terminal.duration(select)}")
    ax.bar_label(top, [terminal.duration(sparse + select)], padding=3)
    ax.set(yticks=[], ylim=(0, 1.1 * max(dense, sparse + select)))
    ax.set_title("Time, all heads", loc="left", fontsize=11)
    ax.legend(frameon=False, fontsize=9, loc="upper right", handlelength=1, reverse=True)
    ax.tick_params(length=0)
    ax.spines[["left", "top", "right"]].set_visible(False)
    ax.spines["bottom"].set_color(_DENSE)


def _draw_frames(
    panel: SubFigure, grid: tuple[int, int, int], weights: _Weights, blocks: NDArray[np.bool_], block: tuple[int, int]
) -> None:
    """The attention of the token in the middle of the clip, over some frames: all of it, and the part computed."""
    frame, row, column = (side // 2 for side in grid)
    query = int(np.ravel_multi_index((frame, row, column), grid))
    dense = weights.of_queries(np.array([query])).reshape(grid)
    kept = blocks[query // block[0]].repeat(block[1])[: dense.size].reshape(grid)
    norm = _log_norm(dense)
    frames = np.linspace(0, grid[0] - 1, min(_SHOWN_FRAMES, grid[0])).round().astype(int)
    frames[np.abs(frames - frame).argmin()] = frame
    axes = panel.subplots(2, len(frames), squeeze=False)
    for (top, bottom), shown in zip(axes.T, frames):
        heat = _positive(dense[shown], norm)
        for ax, values in (top, heat), (bottom, np.ma.masked_array(heat, ~kept[shown])):
            ax.imshow(values, _HEAT, norm, interpolation="nearest")
            ax.set(xticks=[], yticks=[], facecolor=_SKIPPED)
            ax.spines[:].set_visible(False)
            if shown == frame:
                ax.plot(column, row, "o", markersize=9, markerfacecolor="none", markeredgecolor="#22d3ee", mew=1.6)
        bottom.set_xlabel(f"frame {shown}", fontsize=9, color=_MUTED)
    axes[0, 0].set_ylabel("dense")
    axes[1, 0].set_ylabel("kept")
    panel.suptitle("One query (circled), and the keys that it attends to across the clip", fontsize=11)


def _caption(report: dict[str, Any]) -> str:
    source = ": ".join(filter(None, (Path(report["source"]).name, report["description"])))
    blocks = "{} x {} blocks".format(*report["block"])
    setting = f"{terminal.shape_text(report)}, {blocks}; back end {report['backend']} on {report['device']['name']}"
    lines = (textwrap.fill(terminal.printable(line), _CAPTION_WIDTH, max_lines=2) for line in (source, setting))
    return "\n".join(lines)
