"""Runs a probe in a process of its own: a broken driver, torch or kernel may crash or hang, and not merely raise."""

from __future__ import annotations

import importlib
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

_PATIENCE_SECONDS = 180
# The child must find the same packages as this process, and none in the working folder that this one would not.
_CHILD = f"import sys; sys.path[:] = sys.argv[3:]; from {__name__} import serve; serve(*sys.argv[1:3])"


def isolated(probe: Callable[..., Iterator[Any]], *arguments: object) -> tuple[list[Any], str | None]:
    """What `probe` yielded, and why it did not reach its end, if it did not. All values must suit JSON."""
    request = json.dumps([probe.__module__, probe.__name__, arguments])
    with tempfile.TemporaryDirectory() as folder:
        # Not stdout, on which the libraries under test may print.
        results = Path(folder, "results")
        results.touch()
        failure = _run([sys.executable, "-c", _CHILD, request, str(results), *sys.path])
        return [json.loads(line) for line in results.read_text().splitlines()], failure


def _run(command: list[str]) -> str | None:
    try:
        child = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return f"no answer within {_PATIENCE_SECONDS} s"
    if child.returncode == 0:
        return None
    status = child.returncode
    ending = f"the process crashed ({signal.strsignal(-status) if status < 0 else f'exit status {status}'})"
    return ": ".join([ending, *child.stderr.strip().splitlines()[-1:]])


def serve(request: str, results: str) -> None:
    module, name, arguments = json.loads(request)
    with Path(results).open("w") as file:
        for result in getattr(importlib.import_module(module), name)(*arguments):
            print(json.dumps(result), file=file, flush=True)
