"""Prints the commands that make a GPU profile's environment, with Blocksieve added. Runs none of them."""

from __future__ import annotations

import argparse
import re
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from blocksieve.cli.common import driver, terminal
from blocksieve.cli.stack import config, gpu_names

if TYPE_CHECKING:
    from blocksieve.cli.stack.plan import Plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="a GPU-profile file, such as setup_config.json")
    choice = parser.add_argument_group("the profile (by default, that of this machine's first NVIDIA GPU)")
    one = choice.add_mutually_exclusive_group()
    one.add_argument("--gpu", metavar="NAME", help="such as 'RTX 3050', A5000 or gfx1100")
    one.add_argument("--capability", type=_capability_option, metavar="X.Y", help="an NVIDIA compute capability")
    one.add_argument("--profile", metavar="KEY", help="a key of the file's gpu_profiles")
    parser.add_argument(
        "--os", type=str.lower, choices=("linux", "windows"), help="for sh or for PowerShell; by default this one"
    )
    parser.add_argument("--venv", action="store_true", help="use venv and an installed Python, not micromamba")
    parser.add_argument("--json", action="store_true", help="print the steps as JSON")


def _capability_option(text: str) -> str:
    # 86 is not taken for 8.6, nor for a GPU of the far future.
    if not (numbers := re.fullmatch(r"([1-9][0-9]?)[.,]([0-9])[af]?", text.strip())):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected MAJOR.MINOR, such as 8.6 or 12.0")
    return f"{numbers[1]}.{numbers[2]}"


def execute(options: argparse.Namespace) -> int:
    # Here, so that the other commands start without `packaging`.
    from blocksieve.cli.stack.plan import Plan
    from blocksieve.cli.stack.systems import HOST, SYSTEMS

    file = config.read(options.config)
    if options.profile is not None:
        architecture, key = None, config.find_profile(file, options.profile)
    else:
        architecture = _architecture(options)
        key = config.profile_for(file, architecture)
    system = SYSTEMS[options.os or HOST]
    plan = Plan(file, key, system, options.venv)
    if options.json:
        report = {
            "profile": key,
            "architecture": architecture,
            "os": system.name,
            "shell": system.shell,
            "python": plan.version,
            "folder": plan.folder,
            "steps": [asdict(step) for step in plan.steps],
            "env": plan.variables,
            "problems": plan.problems,
        }
        print(terminal.json_text(report), end="")
    else:
        served = f" (architecture {architecture})" if architecture else ""
        print(_comment(f"The profile {key}{served}, for {system.shell} on {system.name.title()}."))
        print(*_script(plan), sep="\n")
    for problem in plan.problems:
        terminal.progress(f"blocksieve: problem: {problem}")
    return 1 if plan.problems else 0


def _architecture(options: argparse.Namespace) -> str:
    if options.gpu is not None:
        return gpu_names.architecture(options.gpu)
    if options.capability is not None:
        return str(options.capability)
    found = driver.describe()
    if found["gpus"]:
        return found["gpus"][0]["capability"]
    cause = f" ({found['error']})" if found["error"] else ""
    raise ValueError(f"found no NVIDIA GPU here{cause}: give --gpu NAME, --capability X.Y or --profile KEY")


def _script(plan: Plan) -> Iterator[str]:
    yield from (_comment(f"PROBLEM: {problem}") for problem in plan.problems)
    for number, step in enumerate(plan.steps, 1):
        yield ""
        # The number keeps a label from being read as a directive, such as PowerShell's "# SIG #".
        yield _comment(f"{number}. {step.label}")
        if step.note is not None:
            yield _comment(f"NOTE: {step.note}")
        if step.command is not None:
            yield step.command
        elif step.entry is None:
            yield _comment(f"Skipped: {step.reason}.")
        else:
            yield _comment(f"REVIEW: {step.reason}. If you trust it, run it by hand in the activated environment:")
            yield _comment(f"  {step.entry.strip()}")
    yield ""
    yield _comment(f"To activate the environment: {plan.activation}")
    for step in plan.steps:
        if step.component == "env" and step.command is not None:
            yield _comment(f"Then, in each new shell: {step.command}")
    yield _comment("To check it: blocksieve doctor")


def _comment(text: str) -> str:
    return f"# {terminal.printable(text)}"
