"""q, k and v from a file as people save it, checked and brought to [batch, heads, tokens, dim]."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksieve.cli.common import grids
from blocksieve.cli.common.devices import DTYPES
from blocksieve.cli.run import layouts, ranges, remarks, tensor_files

_NAMES = {"q": "query", "k": "key", "v": "value"}
_LISTED_NAMES = 8


@dataclass(frozen=True)
class Inputs:
    source: str  # what a report calls them
    q: NDArray[Any]
    k: NDArray[Any]
    v: NDArray[Any]
    description: str | None = None
    grid: grids.Sizes | None = None  # as the input gives it: it need not fit the tokens
    grid_start: int = 0
    unused_grid: str | None = None  # why the input's `grid` is not taken
    exact: ranges.Ranges = ()
    unused_exact: str | None = None  # why the input's `exact_ranges` is not taken
    call: remarks.SavedCall | None = None
    saved_layout: str = layouts.DEFAULT
    saved_axes: int = 4

    @property
    def scale(self) -> float | None:
        return self.call.scale if self.call else None

    @property
    def whole_grid(self) -> grids.Grid | None:
        """The grid, if it holds every query and every key."""
        grid = self.grid and grids.Grid(self.grid)
        return grid if grid and grid.end == self.q.shape[2] == self.k.shape[2] else None

    def as_saved(self, out: NDArray[Any]) -> NDArray[Any]:
        """[batch, heads, tokens, dim], with the axes that q had in its file."""
        return layouts.restored(out, self.saved_layout, self.saved_axes)


def load(path: Path, layout: str | None = None) -> Inputs:
    """With no `layout`, heads come first, unless the shapes suggest otherwise: that is refused, not guessed."""
    with tensor_files.reading(path) as file:
        names = [_find_name(file.names, name) for name in _NAMES]
        saved = [_checked(name, file.read(name)) for name in names]
        _check_alike(names, saved)
        layouts.check(names[0], saved[0], saved[1], layout)
        layout = layout or layouts.DEFAULT
        q, k, v = (layouts.arranged(values, layout) for values in saved)
        if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]) or q.shape[1] % k.shape[1]:
            raise ValueError(
                f"{names[1]} has shape {list(saved[1].shape)}, expected the batch and dim of {names[0]}, "
                f"{list(saved[0].shape)}, and a divisor of its {q.shape[1]} heads (the --layout is {layout})"
            )
        return Inputs(str(path), q, k, v, *remarks.read(file, q.shape[2], k.shape[2]), layout, saved[0].ndim)


def _find_name(names: list[str], wanted: str) -> str:
    if wanted in names:
        return wanted
    found = [name for name in names if name.lower() == wanted]
    found = found or [name for name in names if name.lower() == _NAMES[wanted]]
    if len(found) > 1:
        raise ValueError(f"both {found[0]} and {found[1]} could be {wanted}; keep one of them")
    if not found:
        listed = ", ".join(sorted(names)[:_LISTED_NAMES]) + (", ..." if len(names) > _LISTED_NAMES else "")
        raise ValueError(f"the tensor {wanted} is missing; the file has {listed or 'no tensors'}")
    return found[0]


def _checked(name: str, values: NDArray[Any]) -> NDArray[Any]:
    if values.dtype.name not in (*DTYPES, "float64"):
        raise ValueError(f"{name} has dtype {values.dtype}, expected {', '.join(DTYPES)} or float64")
    if not 2 <= values.ndim <= 4 or values.size == 0:
        wanted = "[batch, heads, tokens, dim], [heads, tokens, dim] or [tokens, dim], and no empty axis"
        raise ValueError(f"{name} has shape {list(values.shape)}, expected {wanted}")
    finite = np.isfinite(values)
    if not finite.all():
        at = np.unravel_index(finite.argmin(), values.shape)
        raise ValueError(f"{name}{list(map(int, at))} is {values[at]}, expected finite values")
    return values


def _check_alike(names: list[str], saved: list[NDArray[Any]]) -> None:
    q, k, v = saved
    for name, values in zip(names, saved):
        if values.dtype.name != q.dtype.name:
            raise ValueError(f"{name} has dtype {values.dtype.name}, expected {q.dtype.name} like {names[0]}")
    if k.ndim != q.ndim:
        raise ValueError(f"{names[1]} has shape {list(k.shape)}, expected {q.ndim} axes like {names[0]}")
    if v.shape != k.shape:
        raise ValueError(f"{names[2]} has shape {list(v.shape)}, expected {list(k.shape)} like {names[1]}")
