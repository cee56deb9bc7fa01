"""The options of video_attention, checked."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from blocksieve._abi import header
from blocksieve._arguments import scalars
from blocksieve.arrays import wants_gradient


def checked_grid(grid: Sequence[int] | None, grid_start: int) -> tuple[tuple[int, int, int] | None, int]:
    grid_start = scalars.integer(grid_start, "grid_start", 0, header.MAX_TOKENS)
    if grid is None:
        return None, grid_start
    if not isinstance(grid, (tuple, list)) or len(grid) != 3:
        raise TypeError(f"grid is {grid!r}, expected three integers (frames, rows, columns), or None")
    # Spelled out, since a loop that formats the names would add a tenth to the call's time in Python.
    frames = scalars.integer(grid[0], "grid[0]", 1, header.MAX_TOKENS)
    rows = scalars.integer(grid[1], "grid[1]", 1, header.MAX_TOKENS)
    columns = scalars.integer(grid[2], "grid[2]", 1, header.MAX_TOKENS)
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
        scalars.integer(edge, f"the {name} of exact[{index}]", 0, header.MAX_TOKENS)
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
