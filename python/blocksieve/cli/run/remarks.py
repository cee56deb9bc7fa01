"""What a tensor file says about its tokens: in its metadata, or in small tensors, since an .npz file has no other."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any, Callable, NamedTuple

from numpy.typing import NDArray

from blocksieve._types.options import PRECISIONS
from blocksieve.cli.common import grids
from blocksieve.cli.run import ranges
from blocksieve.cli.run.tensor_files import TensorFile

_MOST_NUMBERS = 1 << 12


class SavedCall(NamedTuple):
    """The arguments of the call of video_attention that a file holds, as `handle.save_call` writes them."""

    density: float | None = None
    scale: float | None = None
    precision: str | None = None


class Remarks(NamedTuple):
    description: str | None
    grid: grids.Sizes | None
    grid_start: int
    unused_grid: str | None  # why the file's `grid` is not taken: it may mean something else to the file's author
    exact: ranges.Ranges
    unused_exact: str | None  # likewise for its `exact_ranges`
    call: SavedCall | None


def read(file: TensorFile, queries: int, keys: int) -> Remarks:
    description, call = _entry(file, "description", _as_text) or None, _saved_call(file)
    return Remarks(description, *_grid(file, queries, keys, is_sure=call is not None), *_exact(file, keys), call)


def _saved_call(file: TensorFile) -> SavedCall | None:
    """In any other file, entries of these names may mean something else."""
    if file.metadata.get("method") != "video_attention":
        return None
    precision = file.metadata.get("precision")
    if precision not in (None, *PRECISIONS):
        raise ValueError(f"its `precision` is {precision!r}, expected {' or '.join(PRECISIONS)}")
    density = _number(file, "density", lambda number: 0 < number <= 1, "a number in (0, 1]")
    return SavedCall(density, _number(file, "scale", math.isfinite, "a finite number"), precision)


def _number(file: TensorFile, key: str, is_valid: Callable[[float], bool], wanted: str) -> float | None:
    if (text := file.metadata.get(key)) is None:
        return None
    with suppress(ValueError):
        if is_valid(float(text)):
            return float(text)
    raise ValueError(f"its `{key}` is {text!r}, expected {wanted}")


def _grid(file: TensorFile, queries: int, keys: int, is_sure: bool) -> tuple[grids.Sizes | None, int, str | None]:
    grid_text, start_text = (_entry(file, key, _as_numbers) for key in ("grid", "grid_start"))
    sizes, start = grids.parse(grid_text or ""), 0 if start_text is None else grids.parse_start(start_text)
    if grid_text is None:
        cause = None
    elif sizes is None:
        cause = "the file's `grid` is not frames, rows and columns"
    elif start is None:
        cause = "the file's `grid_start` is not a number of tokens"
    elif (end := grids.Grid(sizes, start).end) > keys and ("grid" not in file.metadata or queries < keys):
        # A tensor of that name may well hold a latent's size, from before it was cut into patches. And q and k of
        # different lengths may not be of one clip.
        cause = f"the file's `grid` {grids.sizes_text(sizes)} ends at token {end:,}, and k has {keys:,}"
    elif math.prod(sizes) <= queries < keys and not is_sure:
        # Taken for the first keys, such a grid would leave the rest of the cache, and the queries, exact.
        cause = f"the file's `grid` {grids.sizes_text(sizes)} may be that of the {queries:,} queries, not of the keys"
    else:
        cause = None
    return None if cause else sizes, start or 0, cause


def _exact(file: TensorFile, keys: int) -> tuple[ranges.Ranges, str | None]:
    """The entry is not called `exact`, which a file may well use for the exact result."""
    text = _entry(file, "exact_ranges", _as_pairs)
    found = () if text is None else ranges.parse(text)
    if found is None:
        return (), "is not pairs of a start and a stop"
    cause = ranges.fault(found, keys)
    return () if cause else found, cause


def _entry(file: TensorFile, key: str, as_text: Callable[[NDArray[Any]], str]) -> str | None:
    """None if the file has no such entry, and empty for a tensor that holds something else."""
    if key in file.metadata:
        return file.metadata[key]
    names = [key] if key in file.names else [name for name in file.names if name.lower() == key]
    try:
        return as_text(file.read(names[0])) if names else None
    except ValueError:  # pickled, or of a type that NumPy lacks
        return ""


def _as_text(values: NDArray[Any]) -> str:
    text = values.item() if values.size == 1 and values.dtype.kind in "US" else ""
    return text.decode(errors="replace") if isinstance(text, bytes) else str(text)


def _as_pairs(values: NDArray[Any]) -> str:
    return str(values.tolist()) if values.dtype.kind in "iu" and values.size <= _MOST_NUMBERS else _as_text(values)


def _as_numbers(values: NDArray[Any]) -> str:
    if values.dtype.kind in "US" or not 0 < values.size <= _MOST_NUMBERS:
        return _as_text(values)
    # Wan keeps a row for each sample.
    width = values.shape[-1] if values.ndim > 1 and values.shape[-1] > 1 else values.size
    first, *others = values.reshape(-1, width).tolist()
    if any(row != first for row in others):
        return ""
    return ", ".join(str(number).removesuffix(".0") for number in first)
