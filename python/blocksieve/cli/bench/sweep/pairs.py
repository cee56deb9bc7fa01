"""What a sweep is made of: one of our calls, paired with the call that it replaces."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Callable, NamedTuple

from torch import Tensor

from blocksieve.cli.bench.sweep.shapes import Shape

FLOAT32, BFLOAT16 = ("float32",), ("bfloat16",)
VIDEO_DENSITY = 0.17


class Pair(NamedTuple):
    """Both give tensors of one layout, or tuples of them."""

    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    setting: AbstractContextManager[Any] = nullcontext()  # entered once, around all calls of both


Make = Callable[[Tensor, Tensor, Tensor], Pair]


class Call(NamedTuple):
    name: str
    make: Make  # from q, k and v; it raises ImportError if it needs a package that is missing
    shapes: Sequence[Shape]
    dtypes: Sequence[str] = FLOAT32
    equals_torch: bool = True  # otherwise it is approximate, or random
    unabridged: Make | None = None  # of a sparse call: the same with every block kept, which does equal torch's
