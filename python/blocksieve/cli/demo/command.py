"""Do what `run` does, on a synthetic clip that is generated on the spot."""

from __future__ import annotations

import argparse

from blocksieve.cli.demo import synthetic
from blocksieve.cli.run import trial_command


def add_arguments(parser: argparse.ArgumentParser) -> None:
    trial_command.add_arguments(parser)


def execute(options: argparse.Namespace) -> int:
    return trial_command.execute(options, synthetic.make_clip)
