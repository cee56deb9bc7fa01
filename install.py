"""Makes a clone of this repository in ComfyUI's custom_nodes a working node. ComfyUI-Manager runs it by this name.

ComfyUI looks for an __init__.py at the top of the clone. The repository has none there, since tools would then take
the whole source tree for a package.
"""

import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

CLONE = Path(__file__).resolve().parent


def is_installed_from_elsewhere() -> bool:
    """Such as from a wheel, which a build on a machine without nvcc must not replace."""
    found = next(iter(metadata.distributions(name="blocksieve")), None)
    return found is not None and f'"{CLONE.as_uri()}"' not in (found.read_text("direct_url.json") or "")


def main() -> int:
    if Path(__file__).absolute().parent.parent.name != "custom_nodes":
        print("install.py is for a clone in ComfyUI's custom_nodes. Elsewhere, run: pip install .", file=sys.stderr)
        return 2
    shutil.copytree(CLONE / "comfyui", CLONE, dirs_exist_ok=True)
    if is_installed_from_elsewhere():
        print("Keeping the blocksieve package that is already installed.")
        return 0
    return subprocess.run([sys.executable, "-m", "pip", "install", str(CLONE)]).returncode


if __name__ == "__main__":
    sys.exit(main())
