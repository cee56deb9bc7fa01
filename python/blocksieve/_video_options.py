"""Everything about a call of video_attention but q, k and v."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blocksieve import _arguments, _native
from blocksieve._options import Options, upload_lists
from blocksieve.arrays import Array, kind_of, wants_gradient

BLOCK = 128, 64


class VideoOptions(NamedTuple):
    """Python values here have been checked. Arrays, and whatever depends on q and k, are left to the core."""

    grid: tuple[int, int, int]
    grid_start: int
    share: Any  # a float for all heads, or a list or an array with one for each
    by_top_p: bool = False
    tail: bool = True
    attention: Options = Options()  # its scale, key_lengths, backend, deterministic and eight_bit

    @property
    def share_name(self) -> str:
        return "top_p" if self.by_top_p else "density"

    @property
    def head_shares(self) -> Any:
        """The list or the array, if each head has a share of its own."""
        return None if isinstance(self.share, float) else self.share

    def in_full_precision(self) -> VideoOptions:
        return self._replace(attention=self.attention._replace(eight_bit=False))


def checked_grid(grid: Sequence[int], grid_start: int) -> tuple[tuple[int, int, int], int]:
    if not isinstance(grid, (tuple, list)) or len(grid) != 3:
        raise TypeError(f"grid is {grid!r}, expected three integers (frames, rows, columns)")
    frames, rows, columns = (
        _arguments.integer(grid[axis], f"grid[{axis}]", 1, _native.MAX_TOKENS) for axis in range(3)
    )
    return (frames, rows, columns), _arguments.integer(grid_start, "grid_start", 0, _native.MAX_TOKENS)


def checked_share(share: Any, name: str) -> Any:
    if isinstance(share, (list, tuple)):
        return [_checked_number(entry, f"{name}[{head}]") for head, entry in enumerate(share)]
    if isinstance(share, float) or not _arguments.is_array(share):
        return _checked_number(share, name)
    if not str(share.dtype).endswith("float32"):
        raise TypeError(f"{name} is {share.dtype}, expected float32")
    if wants_gradient(share):
        raise ValueError(f"{name} requires a gradient, which video_attention does not give: detach it")
    return share


def _checked_number(share: object, name: str) -> float:
    number = _arguments.real(share, name)
    if not 0 < number <= 1:
        raise ValueError(f"{name} is {number}, expected more than 0 and at most 1")
    return number


def upload_video_lists(options: VideoOptions, k: Array) -> VideoOptions:
    """The options, with each list as an array on k's device."""
    if isinstance(options.share, list):
        kind = kind_of(k, "k")
        if kind.is_capturing(k):  # A replay would copy from host memory that is long gone.
            name = options.share_name
            raise ValueError(f"{name} is a list, expected an array on the GPU while a CUDA graph is captured")
        options = options._replace(share=kind.from_numpy(k, np.array(options.share, np.float32)))
    return options._replace(attention=upload_lists(options.attention, k))
