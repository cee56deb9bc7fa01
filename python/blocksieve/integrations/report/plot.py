"""A report's calls as a picture."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

import blocksieve._api.plot  # noqa: F401  # says how to install matplotlib, if it is missing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from blocksieve.integrations.report import Call


def draw(calls: Sequence[Call], worst: Mapping[str, Any] | None) -> Figure:
    """Each cell is the mean of its calls. One with none, as where a cache skipped the layer, is grey."""
    from matplotlib import pyplot

    layers, steps = np.array([(call.layer, call.step) for call in calls]).T
    cells, shape = (layers, steps - steps.min()), (layers.max() + 1, steps.max() - steps.min() + 1)
    extent = (steps.min() - 0.5, steps.max() + 0.5, layers.max() + 0.5, -0.5)
    panels = [
        ("Density", "%", "Blues", 100, 100 * np.array([call.density for call in calls])),
        ("Time of a call", "ms", "Oranges", None, 1000 * np.array([call.seconds for call in calls], float)),
    ]
    if worst:
        title = "Error: largest {error:.4f} at step {step}, layer {layer}".format(**worst["call"])
        panels.append((title, "relative", "Reds", None, np.array([call.error for call in calls], float)))
    figure, axes = pyplot.subplots(1, len(panels), figsize=(5.5 * len(panels), 4.5), layout="constrained")
    for ax, (title, unit, colours, highest, values) in zip(axes, panels):
        sums, counts = np.zeros(shape), np.zeros(shape)
        np.add.at(sums, cells, np.nan_to_num(values))
        np.add.at(counts, cells, ~np.isnan(values))
        means = sums / np.where(counts > 0, counts, np.nan)
        image = ax.imshow(means, cmap=colours, vmin=0, vmax=highest, extent=extent, aspect="auto", interpolation="none")
        ax.set(title=title, xlabel="step", ylabel="layer", facecolor="lightgrey")
        ax.locator_params(integer=True, min_n_ticks=1)
        figure.colorbar(image, ax=ax, label=unit)
    if worst:
        axes[-1].plot(worst["call"]["step"], worst["call"]["layer"], "co", markersize=14, mew=2, markerfacecolor="none")
    return figure
