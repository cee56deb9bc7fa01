"""Ranges of tokens that are attended exactly, as people write them in options and in metadata."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]  # each a start and a stop

OFF = "none"

_MOST = 128  # video_attention's limit, which it would name only once the work has begun
_EDGE = r"\s*[0-9]{1,12}\s*"
_RANGE = rf"(?:{_EDGE}:{_EDGE}|\s*[(\[]{_EDGE},{_EDGE}[)\]]\s*)"
_LIST = rf"{_RANGE}(?:,{_RANGE})*(?:,\s*)?"
_RANGES = re.compile(rf"{_LIST}|[(\[](?:{_LIST})?[)\]]")


def parse(text: str) -> Ranges | None:
    """Of `0:256`, `0:256,900:964`, `[[0, 256], [900, 964]]` and the like."""
    if not _RANGES.fullmatch(text.strip()):
        return None
    edges = [int(edge) for edge in re.findall("[0-9]+", text)]
    found = tuple(zip(edges[::2], edges[1::2]))
    return found if all(start <= stop for start, stop in found) else None


def joined(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """The same tokens, in ranges that rise, lie apart and are not empty."""
    result: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if result and start <= result[-1][1]:
            result[-1] = result[-1][0], max(result[-1][1], stop)
        elif start < stop:
            result.append((start, stop))
    return tuple(result)


def fault(ranges: Ranges, keys: int) -> str | None:
    """Why video_attention would refuse them, as the end of a sentence."""
    for start, stop in ranges:
        if stop > keys:
            return f"has the range {start}:{stop}, expected a stop of at most the {keys:,} tokens of k"
    count = len(joined(ranges))
    return f"has {count:,} separate ranges, expected at most {_MOST}" if count > _MOST else None


def add_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--exact",
        type=_option,
        action="append",
        metavar="START:STOP",
        help="keys, such as text, whose tokens attend and are attended exactly; may be repeated "
        f"(default: the input's); {OFF}: no ranges",
    )


def _option(text: str) -> Ranges:
    found = () if text.strip().lower() == OFF else parse(text)
    if found is None:
        wanted = f"START:STOP with 0 <= START <= STOP, such as 0:256 for the first 256 keys, or {OFF}"
        raise argparse.ArgumentTypeError(f"got {text!r}, expected {wanted}")
    return found
