"""Run sparse attention on a file's q, k and v, and compare the time and the result with dense attention."""

from __future__ import annotations

import argparse
from functools import partial
from pathlib import Path

from blocksieve.cli.run import inputs, layouts, trial_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="a .safetensors or .npz file with tensors q, k and v")
    trial_command.add_arguments(parser)
    layouts.add_argument(parser)
    parser.add_argument("--causal", action="store_true", help="hide later keys from each query")


def execute(options: argparse.Namespace) -> int:
    load = partial(inputs.load, options.file, options.layout)
    return trial_command.execute(options, load, [options.file], options.causal)
