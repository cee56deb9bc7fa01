"""Pictures of masks."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

try:
    from matplotlib.axes import Axes
except ImportError as error:
    raise ImportError("plots need matplotlib: pip install matplotlib") from error


def draw_blocks(blocks: NDArray[np.bool_], block: tuple[int, int], ax: Axes | None) -> Axes:
    """Draws bool [q_blocks, kv_blocks], with axes in tokens."""
    if ax is None:
        from matplotlib import pyplot

        ax = pyplot.subplots(layout="constrained")[1]
    extent = (0, blocks.shape[1] * block[1], blocks.shape[0] * block[0], 0)
    ax.imshow(blocks, cmap="Blues", vmin=0, vmax=1, extent=extent, aspect="auto")
    ax.set(xlabel="key", ylabel="query", title=f"{blocks.mean():.0%} of {block[0]} x {block[1]} blocks kept")
    return ax
