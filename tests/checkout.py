"""The source tree, and running programs beside the tests."""

from __future__ import annotations

import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
HEADER = ROOT / "include" / "blocksieve.h"


def run(*command) -> str:
    """What a program prints. It must succeed."""
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def run_python(*arguments) -> str:
    return run(sys.executable, *arguments)
