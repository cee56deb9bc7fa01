"""What differs between Linux and Windows: the shell, an environment's layout, and the wheels that fit."""

from __future__ import annotations

import platform
import re
import shlex
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable

from packaging import tags
from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from blocksieve.cli.stack.expansions import under_home

HOST = "windows" if sys.platform == "win32" else "linux"


class System(ABC):
    name: str
    key: str  # in a profile file
    shell: str
    _platforms: str  # a pattern of platform tags, up to the processor
    _processors: tuple[str, str]  # x86-64 and 64-bit Arm

    @abstractmethod
    def quote(self, word: str) -> str: ...

    @abstractmethod
    def home(self, rest: str) -> str:
        """The path of the home folder and then `rest`, as one word."""

    @abstractmethod
    def assignment(self, name: str, value: str) -> str: ...

    @abstractmethod
    def launcher(self, version: str) -> list[str]:
        """The command that starts Python of this version, such as 3.11."""

    @abstractmethod
    def python(self, folder: str, is_venv: bool) -> str: ...

    @abstractmethod
    def activation(self, folder: str) -> str:
        """Of a venv."""

    def can_quote(self, word: str) -> bool:
        return word.isprintable()

    def word(self, text: str) -> str:
        """Quoted, but for a leading home folder, which is that of whoever runs the script."""
        return self.quote(text) if (rest := under_home(text)) is None else self.home(rest)

    def command(self, program: str, arguments: Iterable[str]) -> str:
        """`program` is never the file's text."""
        return " ".join([program, *map(self.word, arguments)])

    def misfit(self, wheel: str, python: tuple[int, int]) -> str:
        """Why pip would refuse a wheel of this name. Empty if it would not."""
        try:
            offered = parse_wheel_filename(wheel)[3]
        except InvalidWheelFilename:
            return f"{wheel} is not a valid name for a wheel"
        # Another system's processor is unknown, and taken to be x86-64.
        processor = self._processors[self.name == HOST and platform.machine().lower() in ("aarch64", "arm64")]
        platforms = [
            tag.platform for tag in offered if re.fullmatch(f"any|{self._platforms}_{processor}", tag.platform)
        ]
        if not platforms:
            return f"the wheel {wheel} is not for {self.name.title()} on {processor}"
        interpreter = "cp{}{}".format(*python)
        accepted = (
            *tags.cpython_tags(python, [interpreter], platforms),
            *tags.compatible_tags(python, interpreter, platforms),
        )
        return "the wheel {} is not for Python {}.{}".format(wheel, *python) if offered.isdisjoint(accepted) else ""


class Linux(System):
    name, key, shell = "linux", "linux", "sh"
    _platforms, _processors = "(linux|manylinux[0-9_]+)", ("x86_64", "aarch64")

    def quote(self, word: str) -> str:
        return shlex.quote(word)

    def home(self, rest: str) -> str:
        return '"$HOME"' + (rest and self.quote(rest))

    def assignment(self, name: str, value: str) -> str:
        return f"export {name}={self.word(value)}"

    def launcher(self, version: str) -> list[str]:
        return [f"python{version}"]

    def python(self, folder: str, is_venv: bool) -> str:
        return f"./{folder}/bin/python"

    def activation(self, folder: str) -> str:
        return f". ./{folder}/bin/activate"


class Windows(System):
    """PowerShell, because cmd has no quoting that keeps % and ! as they are both at the prompt and in a script."""

    name, key, shell = "windows", "win", "PowerShell"
    _platforms, _processors = "win", ("amd64", "arm64")

    def quote(self, word: str) -> str:
        return word if re.fullmatch(r"-{0,2}[A-Za-z][A-Za-z-]*", word) else self._literal(word)

    def can_quote(self, word: str) -> bool:
        """PowerShell 5 does not escape a " for the program, and may read UTF-8's bytes as typographic quotes."""
        return word.isprintable() and word.isascii() and '"' not in word

    def home(self, rest: str) -> str:
        return f"($HOME + {self._literal(rest)})"

    def assignment(self, name: str, value: str) -> str:
        # Here a bare word would be a command.
        return f"$env:{name} = {self._literal(value) if under_home(value) is None else self.word(value)}"

    def launcher(self, version: str) -> list[str]:
        return ["py", f"-{version}"]

    def python(self, folder: str, is_venv: bool) -> str:
        return rf".\{folder}\Scripts\python.exe" if is_venv else rf".\{folder}\python.exe"

    def activation(self, folder: str) -> str:
        return rf".\{folder}\Scripts\Activate.ps1"

    @staticmethod
    def _literal(text: str) -> str:
        return "'" + text.replace("'", "''") + "'"


SYSTEMS = {system.name: system for system in (Linux(), Windows())}
