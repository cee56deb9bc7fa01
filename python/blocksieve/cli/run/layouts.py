"""The order of a saved tensor's axes. A file does not state it, so shapes that suggest another are refused."""

from __future__ import annotations

import argparse
import re
from typing import Any

from numpy.typing import NDArray

from blocksieve._abi.header import BLOCK_UNIT

DEFAULT = "bhtd"
_LAYOUTS = DEFAULT, "bthd", "tbhd"
_AXES = {"b": "batch", "h": "heads", "t": "tokens", "d": "dim"}


def _listed(layouts: tuple[str, ...]) -> str:
    return " or ".join(f"{layout} ({', '.join(_AXES[axis] for axis in layout)})" for layout in layouts)


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layout", type=_option, help=f"{_listed(_LAYOUTS)}; default: {DEFAULT}")


def _option(text: str) -> str:
    """Other libraries call the token axis s, n or l."""
    letters = re.sub("[snl]", "t", text.lower())
    layout = letters if "b" in letters else f"b{letters}"
    if layout not in _LAYOUTS:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected {_listed(_LAYOUTS)}")
    return layout


def arranged(saved: NDArray[Any], layout: str) -> NDArray[Any]:
    """As [batch, heads, tokens, dim]."""
    missing = _missing(saved.ndim)
    whole = saved.reshape((1,) * len(missing) + saved.shape)
    order = missing + _present(layout, saved.ndim)
    return whole.transpose([order.index(axis) for axis in DEFAULT])


def restored(values: NDArray[Any], layout: str, axes: int) -> NDArray[Any]:
    """The reverse of `arranged`."""
    moved = values.transpose([DEFAULT.index(axis) for axis in _missing(axes) + _present(layout, axes)])
    return moved.reshape(moved.shape[4 - axes :])


def _missing(axes: int) -> str:
    return DEFAULT[: 4 - axes]


def _present(layout: str, axes: int) -> str:
    return "".join(axis for axis in layout if axis not in _missing(axes))


def check(name: str, q: NDArray[Any], k: NDArray[Any], layout: str | None) -> None:
    """Of the saved q and k. A layout that is given is obeyed, unless it leaves nothing to attend to."""
    (q_batch, heads, queries, _), (k_batch, kv_heads, keys, _) = (
        arranged(values, layout or DEFAULT).shape for values in (q, k)
    )
    tokens = max(queries, keys)
    if layout is not None and tokens > 1:
        return
    # A large batch of longer sequences is taken at its word: only in one block is there nothing to skip.
    if max(q_batch, k_batch) > tokens and keys <= BLOCK_UNIT:
        fault = f"{q_batch:,} sequences of {queries:,} token{'s' * (queries != 1)}"
    elif heads > tokens or (heads > queries and kv_heads > keys):
        fault = "more heads than tokens"
    else:
        return
    layouts = tuple(other for other in _LAYOUTS if other != layout and (q.ndim == 4 or other.startswith("b")))
    choices = " or ".join(f"--layout {_listed((other,))}" for other in layouts)
    raise ValueError(f"{name} has shape {list(q.shape)}, which as {layout or DEFAULT} is {fault}; pass {choices}")
