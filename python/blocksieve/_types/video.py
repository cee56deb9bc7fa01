"""Everything about a call of video_attention but q, k and v."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from blocksieve._abi import library as _native
from blocksieve._arguments import scalars
from blocksieve._types.options import Options, upload_lists
from blocksieve.arrays import Array, kind_of, wants_gradient

BLOCK = 128, 64
LEAST_SPARSE_KEYS = 8192  # with no budget given
NO_GRID = 0, 0, 0


class VideoOptions(NamedTuple):
    """Python values here have been checked. Arrays, and whatever depends on q and k, are left to the core."""

    grid: tuple[int, int, int] | None
    grid_start: int
    share: Any  # a float for all heads, or a list or an array with one for each; None: the default
    by_top_p: bool = False
    tail: bool = True
    attention: Options = Options()  # its scale, key_lengths, backend, deterministic and eight_bit
    exact: Any = ()  # starts and stops, in turn

    @property
    def share_name(self) -> str:
        return "top_p" if self.by_top_p else "density"

    @property
    def head_shares(self) -> Any:
        """The list or the array, if each head has a share of its own."""
        return None if isinstance(self.share, float) else self.share

    def in_full_precision(self) -> VideoOptions:
        return self._replace(attention=self.attention._replace(eight_bit=False))


def checked_grid(grid: Sequence[int] | None, grid_start: int) -> tuple[tuple[int, int, int] | None, int]:
    grid_start = scalars.integer(grid_start, "grid_start", 0, _native.MAX_TOKENS)
    if grid is None:
        return None, grid_start
    if not isinstance(grid, (tuple, list)) or len(grid) != 3:
        raise TypeError(f"grid is {grid!r}, expected three integers (frames, rows, columns), or None")
    frames, rows, columns = (scalars.integer(grid[axis], f"grid[{axis}]", 1, _native.MAX_TOKENS) for axis in range(3))
    return (frames, rows, columns), grid_start


def checked_exact(exact: Sequence[Sequence[int]] | None) -> tuple[int, ...]:
    """The starts and stops, in turn."""
    if exact is None:
        return ()
    if not isinstance(exact, (tuple, list)) or not all(
        isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in exact
    ):
        raise TypeError(f"exact is {exact!r}, expected a list of pairs (start, stop), or None")
    return tuple(
        scalars.integer(edge, f"the {name} of exact[{index}]", 0, _native.MAX_TOKENS)
        for index, pair in enumerate(exact)
        for edge, name in zip(pair, ("start", "stop"))
    )


def checked_share(share: Any, name: str) -> Any:
    if isinstance(share, (list, tuple)):
        return [_checked_number(entry, f"{name}[{head}]") for head, entry in enumerate(share)]
    if isinstance(share, float) or not scalars.is_array(share):
        return _checked_number(share, name)
    if not str(share.dtype).endswith("float32"):
        raise TypeError(f"{name} is {share.dtype}, expected float32")
    if wants_gradient(share):
        raise ValueError(f"{name} requires a gradient, which video_attention does not give: detach it")
    return share


def _checked_number(share: object, name: str) -> float:
    number = scalars.real(share, name)
    if not 0 < number <= 1:
        raise ValueError(f"{name} is {number}, expected more than 0 and at most 1")
    return number


def upload_video_lists(options: VideoOptions, k: Array) -> VideoOptions:
    """The options, with each list as an array on k's device, and the exact ranges as one on the host."""
    if len(options.exact):
        options = options._replace(exact=np.array(options.exact, np.int64))
    if isinstance(options.share, list):
        kind = kind_of(k, "k")
        if kind.is_capturing(k):  # A replay would copy from host memory that is long gone.
            name = options.share_name
            raise ValueError(f"{name} is a list, expected an array on the GPU while a CUDA graph is captured")
        options = options._replace(share=kind.from_numpy(k, np.array(options.share, np.float32)))
    return options._replace(attention=upload_lists(options.attention, k))
