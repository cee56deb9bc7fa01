"""Output files that appear whole or not at all."""

from __future__ import annotations

import argparse
import os
import secrets
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Callable


def path_option(suffixes: Sequence[str]) -> Callable[[str], Path]:
    """The type of an option that names an output file, whose suffix gives its format."""

    def parse(text: str) -> Path:
        if Path(text).suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"got {text!r}, expected a name that ends in {' or '.join(suffixes)}")
        return Path(text)

    return parse


@contextmanager
def replacing(path: Path, inputs: Iterable[Path] = ()) -> Iterator[BinaryIO]:
    """A file beside `path` that takes its place if the block succeeds. Enter it before long work, to fail early."""
    target = Path(os.path.realpath(path))
    if target.exists():
        if not target.is_file():
            raise ValueError(f"cannot write {path}: it is a folder or a device, expected a file")
        if any(source.exists() and target.samefile(source) for source in inputs):
            raise ValueError(f"cannot write {path}: it is also the input")
        if not os.access(target, os.W_OK):
            raise ValueError(f"cannot write {path}: it is read-only")
    draft = target.with_name(f".blocksieve-{secrets.token_hex(8)}")
    try:
        file = draft.open("xb")
    except OSError as error:
        raise ValueError(f"cannot write {path}: {error.strerror}") from error
    try:
        with file:
            yield file
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
