"""Starts the `blocksieve` command. It lies outside the package, so that it can say why the package does not load.

It must work when nothing of the package does, so it repeats a few of the words of `doctor`.
"""

from __future__ import annotations

import io
import json
import os
import platform
import sys
import traceback

_REINSTALL = "`pip install --force-reinstall --no-deps` on the Blocksieve wheel or source that you installed"


def main() -> int:
    try:
        from blocksieve import cli
    except Exception as error:
        _explain(error, sys.argv[1:])
        return 1
    try:
        return cli.main()
    except ImportError as error:
        if error.name != "ml_dtypes":  # which is imported only once bfloat16 is needed
            raise
        _explain(error, sys.argv[1:])
        return 1


def _error_text(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())}"


def _explain(error: Exception, arguments: list[str]) -> None:
    """As `doctor` would, with nothing but the standard library."""
    problem = f"Blocksieve does not load: {_error_text(error)}"
    remedy = _remedy(error)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # On Windows a pipe has the letters of one code page.
    python, system = platform.python_version(), platform.platform()
    if arguments[:1] != ["doctor"]:
        print(f"blocksieve: error: {problem}. {remedy}", file=sys.stderr)
    elif "--json" in arguments:
        problems = [{"code": "cannot-load", "problem": problem, "remedy": remedy}]
        report = {"passed": False, "problems": problems, "python": python, "executable": sys.executable}
        print(json.dumps({**report, "system": system}, indent=2))
    else:
        print(f"Python  {python} on {system} ({sys.executable})\n\nProblem: {problem}\nRemedy:  {remedy}")
        print("\nThe self-test could not run.")


def _remedy(error: Exception) -> str:
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    if "blocksieve._abi.library" not in modules:
        return "Run `pip check`, and install again the package that it or this message names."
    if os.environ.get("BLOCKSIEVE_LIBRARY"):
        return "Unset BLOCKSIEVE_LIBRARY, or make it name a build of this version of Blocksieve."
    if "GLIBC" in str(error) or "CXXABI" in str(error):
        return "The library was built for a newer system. Install a wheel from tools/build-wheel, or build it here."
    return f"The native library is missing, damaged or of another version. Run {_REINSTALL}."
