"""The `blocksieve` command. Each of its commands is a folder, and a row in `_COMMANDS`.

A folder's `command` has `add_arguments(parser)` and `execute(options)`, and its docstring is the command's help.
"""

from __future__ import annotations

from collections.abc import Sequence

from blocksieve import __version__
from blocksieve.cli.bench import command as bench_command
from blocksieve.cli.common import terminal
from blocksieve.cli.compare import command as compare_command
from blocksieve.cli.demo import command as demo_command
from blocksieve.cli.doctor import command as doctor_command
from blocksieve.cli.run import command as run_command
from blocksieve.cli.stack import command as stack_command

_COMMANDS = {
    "demo": demo_command,
    "run": run_command,
    "bench": bench_command,
    "compare": compare_command,
    "doctor": doctor_command,
    "stack": stack_command,
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status."""
    parser = terminal.Parser(prog="blocksieve", description="Block-sparse attention whose skipped blocks are free.")
    parser.add_argument("--version", action="version", version=f"blocksieve {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    return terminal.execute(parser, lambda options: _COMMANDS[options.command].execute(options), arguments)
