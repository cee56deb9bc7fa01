"""Finds the videos to compare, and decodes them one frame at a time."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from numpy.typing import NDArray
from packaging.version import Version

Frame = NDArray[np.uint8]  # [rows, columns, RGB]

_SUFFIXES = ".avi", ".gif", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".webm", ".y4m"
_MOST_PIXELS = 8192 * 8192  # SSIM takes over 100 bytes for each.
# A title need not be UTF-8. PyAV takes any from version 19 on, and refuses this option.
_ANY_TAGS: dict[str, Any] = {"metadata_errors": "replace"} if Version(av.__version__).major < 19 else {}


class Pair(NamedTuple):
    a: Path
    b: Path


class Extent(NamedTuple):
    width: int
    height: int
    packets: int  # as a rule one for each frame


def find_pairs(a: Path, b: Path) -> list[Pair]:
    for path in a, b:
        path.stat()
        if not (path.is_file() or path.is_dir()):
            raise ValueError(f"{path} is a pipe or a device, expected a file or a folder")
    if a.is_file() and b.is_file():
        return [Pair(a, b)]
    if a.is_file() or b.is_file():
        file, folder = (a, b) if a.is_file() else (b, a)
        raise ValueError(f"{file} is a file and {folder} is a folder, expected two videos or two folders")
    in_a, in_b = _names_in(a), _names_in(b)
    for folder, other, lone in (a, b, sorted(in_a - in_b)), (b, a, sorted(in_b - in_a)):
        if lone:
            more = f" and {len(lone) - 1} more" * (len(lone) > 1)
            raise ValueError(f"{folder} has {lone[0]}{more}, which {other} lacks: expected videos of the same names")
    return [Pair(a / name, b / name) for name in sorted(in_a)]


def _names_in(folder: Path) -> set[str]:
    """Hidden files are left out: macOS puts one beside each video that it copies."""
    paths = (path for path in folder.iterdir() if path.suffix.lower() in _SUFFIXES and not path.name.startswith("."))
    names = {path.name for path in paths if path.is_file()}
    if not names:
        raise ValueError(f"{folder} has no videos, expected names that end in {', '.join(_SUFFIXES)}")
    return names


def checked_extent(pair: Pair) -> Extent:
    """Refuses videos of different sizes or lengths. For a pair that agrees it decodes only the first frames."""
    with closing(frame_pairs(pair)) as both:
        height, width = next(both)[0].shape[:2]
    packets = _count_packets(pair.a)
    if packets != _count_packets(pair.b):
        for _ in frame_pairs(pair):  # Only decoding tells for sure.
            pass
    return Extent(width, height, packets)


def frame_pairs(pair: Pair) -> Generator[tuple[Frame, Frame], None, None]:
    """At least one, and all of one size; or else it raises."""
    with closing(_frames(pair.a)) as in_a, closing(_frames(pair.b)) as in_b:
        for index, (a, b) in enumerate(zip_longest(in_a, in_b)):
            if a is None or b is None:
                longer = index + 1 + sum(1 for rest in (in_a, in_b) for _ in rest)
                of_a, of_b = (index, longer) if a is None else (longer, index)
                raise ValueError(f"{pair.a} has {of_a} frames and {pair.b} has {of_b}, expected the same length")
            if a.shape != b.shape:
                raise ValueError(f"{pair.a} is {_size(a)} and {pair.b} is {_size(b)}, expected the same size")
            yield a, b


def _frames(path: Path) -> Generator[Frame, None, None]:
    """As a player shows them: a phone stores an upright video on its side."""
    first = None
    with _opened(path) as (container, stream):
        for index, decoded in enumerate(container.decode(stream)):
            if decoded.is_corrupt:
                raise ValueError(f"{path} is damaged at frame {index}")
            pixels = decoded.to_ndarray(format="rgb24").astype(np.uint8, copy=False)
            frame = np.rot90(pixels, round(decoded.rotation / 90))
            first = frame if first is None else first
            if frame.shape != first.shape:
                raise ValueError(f"{path} changes from {_size(first)} to {_size(frame)} at frame {index}")
            yield frame
    if first is None:
        raise ValueError(f"{path} has no frames")


def _count_packets(path: Path) -> int:
    with _opened(path) as (container, stream):
        return sum(packet.size > 0 and not packet.is_discard for packet in container.demux(stream))


@contextmanager
def _opened(path: Path) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
    # FFmpeg would read a name as a URL or a pattern, and a playlist may name any address. So it gets one open file.
    with path.open("rb") as file:
        try:
            with av.open(file, "r", container_options={"protocol_whitelist": "none"}, **_ANY_TAGS) as box:
                stream = box.streams.best("video")
                if not isinstance(stream, av.VideoStream) or stream.codec_context is None:
                    raise ValueError(f"{path} has no video stream that can be decoded")
                if box.format.name == "tty":  # FFmpeg would film it scrolling by.
                    raise ValueError(f"{path} is text, expected a video")
                width, height = stream.codec_context.width, stream.codec_context.height
                if width * height > _MOST_PIXELS:
                    raise ValueError(f"{path} is {width}x{height}, expected at most {_MOST_PIXELS:,} pixels")
                yield box, stream
        except (av.FFmpegError, OSError) as error:
            raise ValueError(f"cannot read {path} as a video: {error.strerror}") from error


def _size(frame: Frame) -> str:
    return f"{frame.shape[1]}x{frame.shape[0]}"
