"""How a command talks: results on stdout, progress and errors on stderr, and its exit status."""

from __future__ import annotations

import argparse
import io
import json
import re
import sys
from collections.abc import Mapping, Sequence
from contextlib import redirect_stdout, suppress
from typing import Any, Callable, NoReturn, TextIO, cast

from rich.console import Console, RenderableType

from blocksieve._abi.header import BLOCK_UNIT

BAD_INPUT = 2
_INTERRUPTED = 130
_UNWRAPPED_WIDTH = 400
_LONGEST_BURST_MS = 60_000

Progress = Callable[[str], None]


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Leaves out the usage, so that a bad option gets one line like any other bad input."""
        raise ValueError(message)


class _Results:
    """stdout, where a write fails at once and with a name. A buffered one would fail as Python exits."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            written = self._stream.write(text)
            self._stream.flush()
        except OSError as error:
            with suppress(OSError):
                self._stream.close()  # or Python would try again
            raise ValueError(f"cannot write to standard output: {error.strerror or error}") from error
        return written


def execute(parser: Parser, command: Callable[[argparse.Namespace], int], arguments: Sequence[str] | None) -> int:
    """The exit status of `command`; or, for bad input, 2 and one line on stderr."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with redirect_stdout(cast(TextIO, _Results(sys.stdout))):
            return command(parser.parse_args(arguments))
    except KeyboardInterrupt:
        return _INTERRUPTED
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else str(error)
    except MemoryError as error:
        cause = f"out of memory: {error}"
    except ValueError as error:
        cause = str(error)
    progress(f"{parser.prog}: error: {cause}")
    return BAD_INPUT


def block_option(text: str) -> tuple[int, int]:
    """The type of an option such as --block 128x64."""
    sides = re.fullmatch(r"([0-9]+)[xX]([0-9]+)", text)
    if not sides or not all(int(side) > 0 and int(side) % BLOCK_UNIT == 0 for side in sides.groups()):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected QUERIESxKEYS, both multiples of {BLOCK_UNIT}")
    return int(sides[1]), int(sides[2])


def density_option(text: str) -> float:
    """The type of an option such as --density 0.2."""
    return _positive_number(text, 1)


def burst_option(text: str) -> float:
    """The type of --burst-ms."""
    return _positive_number(text, _LONGEST_BURST_MS)


def _positive_number(text: str, highest: float) -> float:
    with suppress(ValueError):
        if 0 < float(text) <= highest:
            return float(text)
    raise argparse.ArgumentTypeError(f"got {text!r}, expected a number in (0, {highest}]")


def printable(text: str) -> str:
    """`text` on one line, with no control characters: names and descriptions come from other people's files."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def progress(text: str) -> None:
    """Plain lines, since the thread of an animated bar would disturb the timings."""
    print(printable(text), file=sys.stderr, flush=True)


def silence(text: str) -> None:
    """A Progress that shows nothing."""


def console() -> Console:
    """Prints strings as they are, and wraps them only for a terminal."""
    return Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _UNWRAPPED_WIDTH)


def show(table: RenderableType) -> None:
    """Prints without the spaces that pad a table's last column."""
    printer = console()
    with printer.capture() as capture:
        printer.print(table)
    print(re.sub(r" +$", "", capture.get(), flags=re.MULTILINE), end="", flush=True)


def duration(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"


def shape_text(report: Mapping[str, Any]) -> str:
    """A report's heads, tokens, dim, dtype and causality."""
    heads = f"{report['heads']} head{'s' * (report['heads'] != 1)}"
    if report["kv_heads"] != report["heads"]:
        heads += f" ({report['kv_heads']} for keys)"
    sizes = "{q_tokens:,} queries, {kv_tokens:,} keys, dim {dim}, {dtype}".format(**report)
    if report.get("batch", 1) > 1:
        heads = f"a batch of {report['batch']}, {heads}"
    return f"{heads}, {sizes}{', causal' * report['causal']}"


def json_text(report: object) -> str:
    return json.dumps(report, indent=2, allow_nan=False) + "\n"
