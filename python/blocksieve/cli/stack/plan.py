"""The steps that make one profile's environment, and what is wrong with that profile."""

from __future__ import annotations

import importlib.metadata
import re
from dataclasses import dataclass
from typing import Any

from blocksieve.cli.stack import expansions
from blocksieve.cli.stack.config import Config, mapping, string
from blocksieve.cli.stack.entries import NeedsReviewError, pip_arguments
from blocksieve.cli.stack.systems import System

_OLDEST_PYTHON = 3, 9
# The order of installing. Other kinds follow by name, and then the kernels.
_KINDS = "torch", "triton", "sage", "sparge", "flash"
# Setting one of these makes a shell, the loader, Python or pip run or fetch other code, however well it is quoted.
_POWERFUL_VARIABLES = re.compile(
    r"PATH|PATHEXT|COMSPEC|PSMODULEPATH|HOME|SHELL|SHELLOPTS|ENV|IFS|CDPATH|ZDOTDIR|PS[0-4]|R?PROMPT.*|BASH.*|MAIL.*"
    r"|HIST.*|S?RANDOM|SECONDS|OPTIND|LINENO|EDITOR|VISUAL|PAGER|LD_.*|GIT_.*|PIP_.*|PYTHON(PATH|HOME|STARTUP)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Step:
    """It has a `command`; or else a `reason`, and the file's `entry` if there is one to review."""

    component: str
    label: str
    command: str | None = None
    reason: str | None = None
    entry: str | None = None
    note: str | None = None


class Plan:
    def __init__(self, config: Config, key: str, system: System, is_venv: bool) -> None:
        self._components, self._key, self._system = config.components, key, system
        profile = mapping(config.profiles[key], f"the profile {key}")
        self.folder = "blocksieve-" + re.sub(r"[^a-z0-9_]+", "-", key.lower())[:40]
        self.steps: list[Step] = []
        self.problems: list[str] = []
        self.variables: dict[str, str] = {}
        self.version, self._python = self._python_version(profile)
        self._interpreter = system.python(self.folder, is_venv)
        self.activation = system.activation(self.folder) if is_venv else f"micromamba activate ./{self.folder}"

        self._create(is_venv)
        others = sorted(config.components.keys() - {"python", "env", "kernels", *_KINDS})
        for kind in *_KINDS, *others, "kernels":
            names = profile.get(kind) or []
            for name in names if isinstance(names, list) else [names]:
                self._install(kind, string(name, f"{kind} of the profile {key}"))
        # It is not published, so what an index has under its name is another's.
        label = "Blocksieve, from the folder in PIP_FIND_LINKS"
        self.steps.append(Step("blocksieve", label, self._pip(["--no-index", "--no-deps", "blocksieve"])))
        needed = [line for line in importlib.metadata.requires("blocksieve") or () if "extra ==" not in line]
        self.steps.append(Step("blocksieve", "What Blocksieve needs", self._pip(needed)))
        for name, value in sorted(mapping(profile.get("env") or {}, f"env of the profile {key}").items()):
            self._set(name, string(value, f"the variable {name} of the profile {key}"))
        for kind in sorted(profile.keys() - {"python", "env", "kernels", *_KINDS, *others}):
            if profile[kind]:
                self.steps.append(Step(kind, kind, reason="the file has no components of this kind"))

    def _component(self, kind: str, name: str) -> dict[str, Any] | None:
        found = mapping(self._components.get(kind, {}), f"components.{kind}").get(name)
        return None if found is None else mapping(found, f"components.{kind}.{name}")

    def _missing(self, kind: str, name: str) -> str:
        return f"the profile {self._key} names the {kind} component {name!r}, which the file does not define"

    def _python_version(self, profile: dict[str, Any]) -> tuple[str, tuple[int, int]]:
        name = string(profile.get("python"), f"python of the profile {self._key}")
        if (component := self._component("python", name)) is None:
            raise ValueError(self._missing("python", name))
        version = string(component.get("ver"), f"components.python.{name}.ver").strip()
        if not (numbers := re.fullmatch(r"([0-9])\.([0-9]{1,2})(\.[0-9]{1,3})?", version)):
            raise ValueError(f"components.python.{name}.ver is {version!r}, expected a version such as 3.11.14")
        return version, (int(numbers[1]), int(numbers[2]))

    def _create(self, is_venv: bool) -> None:
        if self._python < _OLDEST_PYTHON:
            self.problems.append("Blocksieve needs Python {}.{} or later, not {}".format(*_OLDEST_PYTHON, self.version))
        version = "{}.{}".format(*self._python) if is_venv else self.version
        if is_venv:
            words = [*self._system.launcher(version), "-m", "venv", self.folder]
        else:
            words = ["micromamba", "create", "-y", "-p", f"./{self.folder}", "-c", "conda-forge"]
            words += [f"python={version}", "pip"]
        self.steps.append(Step("python", f"Python {version}", self._system.command(words[0], words[1:])))

    def _pip(self, arguments: list[str]) -> str:
        """By the environment's own Python, so that nothing lands in another if making this one failed."""
        return self._system.command(self._interpreter, ["-m", "pip", "install", *arguments])

    def _install(self, kind: str, name: str) -> None:
        if (component := self._component(kind, name)) is None:
            self.problems.append(self._missing(kind, name))
            return
        where = f"components.{kind}.{name}"
        label = string(component.get("label") or f"{kind} {name}", f"{where}.label")
        entry = component.get("cmd")
        if isinstance(entry, dict):
            entry = entry.get(self._system.key) or ""
        if not string(entry, f"{where}.cmd").strip():
            reason = f"the file has no command for {self._system.name.title()}"
            self.steps.append(Step(kind, label, reason=reason))
            if kind == "torch":  # The others are optional, and often made for one system.
                self.problems.append(f"{where}: {reason}")
            return
        try:
            arguments, wheels = pip_arguments(str(entry), self._system.name == "windows")
            self._need_quotable(*arguments)
            if misfits := [misfit for wheel in wheels if (misfit := self._system.misfit(wheel, self._python))]:
                self.problems += [f"{where}: {misfit}" for misfit in misfits]
                raise NeedsReviewError("a wheel does not fit this profile")
            self.steps.append(Step(kind, label, self._pip(arguments), note=expansions.note_on_quoted(*arguments)))
        except NeedsReviewError as reason:
            line = str(entry).replace(expansions.PIP, self._pip([]))
            note = expansions.note_on_shell_line(line)
            self.steps.append(Step(kind, label, reason=str(reason), entry=line, note=note))

    def _set(self, name: str, value: str) -> None:
        label = f"The variable {name}"
        try:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
                raise NeedsReviewError("that is not a variable's name")
            if _POWERFUL_VARIABLES.fullmatch(name):
                raise NeedsReviewError("it changes which code runs")
            self._need_quotable(value)
            command = self._system.assignment(name, value)
            self.steps.append(Step("env", label, command, note=expansions.note_on_quoted(value)))
            self.variables[name] = value
        except NeedsReviewError as reason:
            self.steps.append(Step("env", label, reason=str(reason), entry=f"{name}={value}"))

    def _need_quotable(self, *words: str) -> None:
        if not all(map(self._system.can_quote, words)):
            raise NeedsReviewError(f"it has a character that cannot be passed safely through {self._system.shell}")
