"""One call of video_attention, to be timed stage by stage."""

from __future__ import annotations

from collections.abc import Sequence

from blocksieve._api.video_choice import public_choice
from blocksieve._arguments.options import checked_options
from blocksieve._arguments.video import checked_grid, checked_share
from blocksieve._backends.native.video import StagedCall
from blocksieve._types.video import VideoOptions
from blocksieve.arrays import Array


class Staged(StagedCall):
    """With the arguments of `video_attention`, and its results in `out` and `choice`."""

    def __init__(
        self,
        q: Array,
        k: Array,
        v: Array,
        grid: Sequence[int] | None,
        density: float | Sequence[float] | Array,
        grid_start: int = 0,
        backend: str | None = None,
        precision: str = "full",
    ) -> None:
        attention = checked_options(None, False, None, None, precision, backend)
        options = VideoOptions(*checked_grid(grid, grid_start), checked_share(density, "density"), attention=attention)
        super().__init__(q, k, v, options)
        self.choice = public_choice(self.chosen, options)
