"""Grids of tokens, as people write them in options and in metadata."""

from __future__ import annotations

import argparse
import math
import re
from typing import NamedTuple

Sizes = tuple[int, int, int]  # frames, rows, columns

OFF = "none"
ALL = "all"

_SIZE = "0*([1-9][0-9]{0,11})"
_SEPARATOR = r"(?:\s*[,x\N{MULTIPLICATION SIGN}*]\s*|\s+)"
_SIZES = re.compile(rf"[\s(\[{{]*{_SEPARATOR.join([_SIZE] * 3)}[\s,)\]}}]*", re.IGNORECASE)


class Grid(NamedTuple):
    sizes: Sizes
    start: int = 0

    @property
    def end(self) -> int:
        return self.start + math.prod(self.sizes)


def parse(text: str) -> Sizes | None:
    """Of `21,30,52`, `21x30x52`, `[21, 30, 52]` and the like."""
    found = _SIZES.fullmatch(text)
    return (int(found[1]), int(found[2]), int(found[3])) if found else None


def parse_start(text: str) -> int | None:
    return int(text) if re.fullmatch("[0-9]{1,12}", text) else None


def sizes_text(sizes: Sizes) -> str:
    return " x ".join(map(str, sizes))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--grid",
        type=_grid_option,
        metavar="F,H,W",
        help="frames, rows and columns of the keys, for video_attention (default: the input's); "
        f"{ALL}: video_attention with no grid; {OFF}: use select",
    )
    parser.add_argument(
        "--grid-start", type=_start_option, metavar="N", help="keys before the grid (default: the input's, or 0)"
    )


def _grid_option(text: str) -> Sizes | str:
    if (word := text.strip().lower()) in (OFF, ALL):
        return word
    if sizes := parse(text):
        return sizes
    wanted = f"three positive sizes as one word, such as 21,30,52 (an image has 1 frame), or {ALL}, or {OFF}"
    raise argparse.ArgumentTypeError(f"got {text!r}, expected {wanted}")


def _start_option(text: str) -> int:
    if (start := parse_start(text)) is None:
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a number of tokens, 0 or more")
    return start
