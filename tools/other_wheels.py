"""Plans and builds the wheels of other projects for the index. See docs/maintainers/releasing.md."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

AXES = {"python": r"3\.\d+", "torch": r"\d+\.\d+\.\d+", "cuda": r"\d+\.\d+\.\d+"}
REQUIRED = {"name", "version", *AXES}
DEFAULTS: dict[str, Any] = {"source": "", "build_requires": [], "env": {}, "exclude": [], "runner": "ubuntu-24.04"}

Job = dict[str, Any]


def check_project(project: Any) -> None:
    if not isinstance(project, dict) or not REQUIRED <= set(project) <= REQUIRED | set(DEFAULTS):
        raise ValueError(f"expected the keys {sorted(REQUIRED)}, and at most {sorted(DEFAULTS)} too, in {project}")
    for key, like in {"name": "", "version": "", **DEFAULTS}.items():
        if not isinstance(project.get(key, like), type(like)):
            raise ValueError(f"{project['name']}: {key} is {project[key]!r}, expected a {type(like).__name__}")
    for axis, form in AXES.items():
        versions = project[axis]
        if not isinstance(versions, list) or not all(isinstance(v, str) and re.fullmatch(form, v) for v in versions):
            example = form.replace(r"\d+", "N").replace("\\", "")
            raise ValueError(f'{project["name"]}: {axis} is {versions!r}, expected a list of strings like "{example}"')
    for rule in project.get("exclude", []):
        if not isinstance(rule, dict) or not all(axis in AXES and rule[axis] in project[axis] for axis in rule):
            raise ValueError(f"{project['name']}: exclude has {rule!r}, expected versions from its own lists")


def jobs_of(project: Any) -> Iterator[Job]:
    check_project(project)
    settings = {**DEFAULTS, **project}
    rules = settings.pop("exclude")
    for versions in itertools.product(*(project[axis] for axis in AXES)):
        chosen = dict(zip(AXES, versions))
        if not any(rule.items() <= chosen.items() for rule in rules):
            yield {**settings, **chosen, "torch_variant": "cu" + "".join(chosen["cuda"].split(".")[:2])}


def local_version(job: Job) -> str:
    """A wheel's tags name neither torch nor CUDA, so its version must."""
    return f"{job['torch_variant']}torch{job['torch']}"


def is_published(job: Job, files: list[str]) -> bool:
    name = re.sub(r"[-_.]+", "_", job["name"]).lower()
    start = f"{name}-{job['version']}+{local_version(job)}-cp{job['python'].replace('.', '')}-"
    return any(file.lower().startswith(start) and file.endswith(".whl") for file in files)


def plan(options: argparse.Namespace) -> None:
    projects = json.loads(options.list.read_bytes())
    if not isinstance(projects, list):
        raise ValueError(f"{options.list} does not hold a list")
    jobs = [job for project in projects for job in jobs_of(project)]
    print(json.dumps([job for job in jobs if not is_published(job, options.published)]))


def build(options: argparse.Namespace) -> None:
    job = options.job
    environment = {**os.environ, **{name: str(value) for name, value in job["env"].items()}}

    def run(*arguments: str | Path) -> None:
        subprocess.run([sys.executable, "-m", *arguments], env=environment, check=True)

    run("pip", "install", "wheel>=0.48", *job["build_requires"])
    source = job["source"] or f"{job['name']}=={job['version']}"
    options.output.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as work:
        # Neither a cached nor a ready-made wheel: it would be for another torch.
        anew = "--no-cache-dir", "--no-binary", job["name"]
        run("pip", "wheel", *anew, "--no-build-isolation", "--no-deps", "--wheel-dir", work, source)
        (wheel,) = Path(work).glob("*.whl")
        run("wheel", "unpack", "--dest", Path(work, "unpacked"), wheel)
        (unpacked,) = Path(work, "unpacked").iterdir()
        run("wheel", "pack", "--local-version", local_version(job), "--dest-dir", options.output, unpacked)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    planning = commands.add_parser("plan", help="print the jobs that are still to do, as JSON")
    planning.add_argument("list", type=Path, help="the file that lists the projects")
    planning.add_argument("published", nargs="*", default=[], help="the names of the wheels that exist already")
    building = commands.add_parser("build", help="do one job in this environment, which has the job's torch and CUDA")
    building.add_argument("job", type=json.loads)
    building.add_argument("output", type=Path)
    options = parser.parse_args()
    try:
        {"plan": plan, "build": build}[options.command](options)
    except (ValueError, OSError, subprocess.CalledProcessError) as error:
        parser.exit(2, f"{parser.prog}: error: {error}\n")


if __name__ == "__main__":
    main()
