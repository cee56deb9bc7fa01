"""The `blocksieve` command. Each of its commands is a folder, and a row in `_COMMANDS`.

A folder's `command` has `add_arguments(parser)` and `execute(options)`, and its docstring is the command's help.
"""

from __future__ import annotations

from collections.abc import Sequence

from blocksieve import __version__
from blocksieve.cli.bench import command as bench
from blocksieve.cli.common import terminal
from blocksieve.cli.compare import command as compare
from blocksieve.cli.demo import command as demo
from blocksieve.cli.doctor import command as doctor
from blocksieve.cli.run import command as run
from blocksieve.cli.stack import command as stack

_COMMANDS = {"demo": demo, "run": run, "bench": bench, "compare": compare, "doctor": doctor, "stack": stack}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = terminal.Parser(prog="blocksieve", description="Block-sparse attention whose skipped blocks are free.")
    parser.add_argument("--version", action="version", version=f"blocksieve {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return terminal.execute(parser, lambda options: _COMMANDS[options.command].execute(options), arguments)
