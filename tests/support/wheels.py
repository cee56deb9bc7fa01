"""Small, real wheels of made-up projects, and pip to install them."""

import os
import subprocess
import sys
import zipfile


def make_wheel(folder, name, version="1.0", *, tag="py3-none-any", fields=(), files=None):
    """`files` adds to the archive, and takes from it what it maps to None."""
    info = f"{name}-{version}.dist-info"
    metadata = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *fields, "", "Größe"]
    content = {
        f"{name.lower().replace('.', '_')}/__init__.py": f"VERSION = {version!r}\n",
        f"{info}/METADATA": "\n".join(metadata),
        f"{info}/WHEEL": f"Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: {tag}\n",
        f"{info}/RECORD": "",
        **(files or {}),
    }
    content = {path: text for path, text in content.items() if text is not None}
    if f"{info}/RECORD" in content:
        content[f"{info}/RECORD"] = "".join(f"{path},,\n" for path in content)
    folder.mkdir(parents=True, exist_ok=True)
    wheel = folder / f"{name}-{version}-{tag}.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        for path, text in content.items():
            archive.writestr(path, text)
    return wheel


def pip_install(target, *arguments):
    """With none of this machine's indexes or proxies."""
    command = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "--no-cache-dir", "install"]
    environment = {**os.environ, "PIP_CONFIG_FILE": os.devnull, "no_proxy": "127.0.0.1"}
    return subprocess.run([*command, "--target", target, *arguments], capture_output=True, text=True, env=environment)
