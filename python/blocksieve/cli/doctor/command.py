"""Explains this install, tests it, and names each problem with its remedy."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from dataclasses import asdict

from rich.table import Table

from blocksieve.arrays.numpy_kind import numpy_dtype
from blocksieve.cli.common import terminal
from blocksieve.cli.doctor import choice, diagnosis
from blocksieve.cli.doctor.facts import Facts, gather


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def execute(options: argparse.Namespace) -> int:
    numpy_dtype("bfloat16")  # If ml_dtypes does not load, the launcher says so, and no self-test takes the blame.
    facts = gather(terminal.progress)
    show(facts, options.json)
    return 0 if facts.passed else 1


def show(facts: Facts, as_json: bool) -> None:
    choices, problems = choice.choices(facts), diagnosis.problems(facts)
    if as_json:
        judged = {"backends": [*map(asdict, choices)], "problems": [*map(asdict, problems)]}
        print(terminal.json_text({"passed": facts.passed, **judged, **asdict(facts)}), end="")
        return
    table = Table.grid(padding=(0, 2))
    table.add_column(style="bold", no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in *_machine(facts), *_backends(choices), *_self_tests(facts):
        table.add_row(label, terminal.printable(text))
    terminal.show(table)
    # Outside the table, so that a command in a remedy can be copied whole.
    for problem in problems:
        print(f"\nProblem: {terminal.printable(problem.problem)}\nRemedy:  {terminal.printable(problem.remedy)}")
    count = f"{len(problems) or 'No'} problem{'s' * (len(problems) != 1)} found."
    print(f"\nThe self-test {'passed' if facts.passed else 'FAILED'}. {count}")


def _machine(facts: Facts) -> Iterator[tuple[str, str]]:
    yield "Blocksieve", f"{facts.version} with {', '.join(facts.built_backends)} ({facts.library})"
    yield "Python", f"{facts.python} on {facts.system} ({facts.executable})"
    yield "torch", _torch(facts)
    yield "CPU", f"runs {facts.cpu_isa} code" if facts.cpu_isa else "unknown instruction set"
    driver = facts.driver
    details = driver["release"], driver["cuda"] and f"for CUDA {driver['cuda']}", driver["error"]
    yield "Driver", ", ".join(filter(None, details)) if driver["installed"] else "no NVIDIA driver"
    for index, gpu in enumerate(driver["gpus"]):
        memory = f"{gpu['shared_bytes'] // 1024} KiB of shared memory per block, {gpu['memory_bytes'] / 2**30:.0f} GiB"
        yield f"cuda:{index}", f"{gpu['name']}, compute capability {gpu['capability']}, {memory}"
    if not driver["gpus"]:
        yield "NVIDIA GPU", "none in use"
    if facts.torch and not driver["gpus"]:
        yield from facts.torch["devices"].items()
    for name, value in facts.settings.items():
        yield "Setting", f"{name}={value}"


def _torch(facts: Facts) -> str:
    if facts.torch is None:
        return "not installed (optional)"
    if facts.torch["error"]:
        return "broken"
    if facts.torch["rocm"]:
        return f"{facts.torch['version']} for ROCm {facts.torch['rocm']}"
    return f"{facts.torch['version']} " + (f"for CUDA {facts.torch['cuda']}" if facts.torch["cuda"] else "without CUDA")


def _backends(choices: list[choice.Choice]) -> Iterator[tuple[str, str]]:
    for chosen in choices:
        yield "Back end", f"on {chosen.device}: {chosen.backend or 'none'}"
        for name, reason in chosen.others.items():
            yield "", f"  not {name}: {reason}"


def _self_tests(facts: Facts) -> Iterator[tuple[str, str]]:
    for index, test in enumerate(facts.self_tests):
        result = "FAILED" if test["failure"] else f"passed, relative error {test['relative_error']:.1e}"
        backend = f", back end {test['backend']}" if test["backend"] else ""
        yield "" if index else "Self-test", f"on {test['device']}, {test['arrays']} arrays{backend}: {result}"
