"""q, k and v from a file as people save it, checked and brought to [batch, heads, tokens, dim]."""

from __future__ import annotations

import argparse
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksieve.cli import grids, tensor_files
from blocksieve.cli.devices import DTYPES

HEADS_FIRST, TOKENS_FIRST = "bhtd", "bthd"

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
    saved_layout: str = HEADS_FIRST
    saved_axes: int = 4
    has_unread_grid: bool = False  # a `grid` that means something else to the file's author

    @property
    def whole_grid(self) -> grids.Grid | None:
        """The grid, if it holds every query and every key."""
        grid = self.grid and grids.Grid(self.grid)
        return grid if grid and grid.end == self.q.shape[2] == self.k.shape[2] else None

    def as_saved(self, out: NDArray[Any]) -> NDArray[Any]:
        """[batch, heads, tokens, dim], with the axes that q had in its file."""
        out = out.swapaxes(1, 2) if self.saved_layout == TOKENS_FIRST else out
        return out.reshape(out.shape[4 - self.saved_axes :])


def layout_option(text: str) -> str:
    """The type of --layout. Other libraries call the token axis s, n or l."""
    layout = "b" + re.sub("[snl]", "t", text.lower()).removeprefix("b")
    if layout not in (HEADS_FIRST, TOKENS_FIRST):
        wanted = f"{HEADS_FIRST} (batch, heads, tokens, dim) or {TOKENS_FIRST} (batch, tokens, heads, dim)"
        raise argparse.ArgumentTypeError(f"got {text!r}, expected {wanted}")
    return layout


def load(path: Path, layout: str | None = None) -> Inputs:
    """With no `layout`, heads come first, unless the shapes suggest otherwise: that is refused, not guessed."""
    with tensor_files.reading(path) as file:
        names = [_find_name(file.names, name) for name in _NAMES]
        saved = [_checked(name, file.read(name)) for name in names]
        _check_alike(names, saved)
        axes = saved[0].ndim
        q, k, v = (values.reshape((1,) * (4 - axes) + values.shape) for values in saved)
        if layout is None and q.shape[1] > q.shape[2] and k.shape[1] > k.shape[2]:
            raise ValueError(
                f"{names[0]} has shape {list(saved[0].shape)}, which is more heads than tokens; "
                f"pass --layout {TOKENS_FIRST} if tokens come before heads, or --layout {HEADS_FIRST} if not"
            )
        if layout is None or axes == 2:
            layout = HEADS_FIRST
        if layout == TOKENS_FIRST:
            q, k, v = (values.swapaxes(1, 2) for values in (q, k, v))
        if (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]) or q.shape[1] % k.shape[1]:
            raise ValueError(
                f"{names[1]} has shape {list(saved[1].shape)}, expected the batch and dim of {names[0]}, "
                f"{list(saved[0].shape)}, and a divisor of its {q.shape[1]} heads (the layout is {layout})"
            )
        grid = grids.parse(file.metadata.get("grid", ""))
        is_unread = grid is None and "grid" in file.metadata
        return Inputs(str(path), q, k, v, file.metadata.get("description"), grid, layout, axes, is_unread)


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
