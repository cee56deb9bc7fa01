"""Turns a folder of wheels into a static package index (PEP 503), with hashes and metadata files (PEP 658).

Needs Python 3.9 and `packaging`, and not Blocksieve. See docs/maintainers/releasing.md.
"""

from __future__ import annotations

import argparse
import hashlib
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import NoReturn
from urllib.parse import quote, urlsplit

from packaging.metadata import parse_email
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

PAGE = "index.html"
# Tells the pages that may be replaced or removed from whatever else the output folder holds.
SIGNATURE = '<meta name="generator" content="wheel_index">'
LARGEST_METADATA = 16 << 20
# zipfile has no one class for a damaged archive; RuntimeError is for encryption and unknown compression.
BAD_WHEEL = (ValueError, OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error, lzma.LZMAError)


@dataclass(frozen=True)
class Wheel:
    path: Path
    project: str
    sha256: str
    metadata: bytes
    requires_python: str

    @property
    def metadata_name(self) -> str:
        return f"{self.path.name}.metadata"


def read_wheel(path: Path) -> Wheel:
    project, version, _, _ = parse_wheel_filename(path.name)
    canonicalize_name(project, validate=True)
    if not re.fullmatch(r"[A-Za-z0-9_.+!-]+", path.name):
        raise ValueError("its name has a character that no wheel's name has")
    if not path.is_file():
        raise ValueError("it is not a file")
    metadata = read_metadata(path)
    fields, unreadable = parse_email(metadata)
    if wrong := sorted({"name", "version", "requires-python"} & set(unreadable)):
        raise ValueError(f"its METADATA repeats or garbles {', '.join(wrong)}")
    name, number = fields.get("name", ""), fields.get("version", "")
    if canonicalize_name(name) != project or Version(number) != version:
        raise ValueError(f"its name says {project} {version} and its METADATA {name} {number}, so pip would skip it")
    requires_python = " ".join(fields.get("requires_python", "").split())
    SpecifierSet(requires_python)
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return Wheel(path, project, digest.hexdigest(), metadata, requires_python)


def read_metadata(path: Path) -> bytes:
    with zipfile.ZipFile(path) as archive:
        names = set(archive.namelist())
        folders = {top for name in names if (top := name.partition("/")[0]).endswith(".dist-info")}
        if len(folders) != 1:
            raise ValueError(f"it has {len(folders)} .dist-info folders, expected one")
        (folder,) = folders
        for needed in "METADATA", "WHEEL", "RECORD":
            if f"{folder}/{needed}" not in names:
                raise ValueError(f"it has no {needed} file")
        if archive.getinfo(f"{folder}/METADATA").file_size > LARGEST_METADATA:
            raise ValueError(f"its METADATA is over {LARGEST_METADATA >> 20} MiB")
        if damaged := archive.testzip():
            raise ValueError(f"its file {damaged} is damaged")
        return archive.read(f"{folder}/METADATA")


def read_folder(folder: Path) -> list[Wheel]:
    wheels, faults = [], []
    for path in sorted(path for path in folder.iterdir() if path.suffix.lower() == ".whl"):
        try:
            wheels.append(read_wheel(path))
        except BAD_WHEEL as error:
            faults.append(f"{path.name}: {error}")
    if faults:
        raise ValueError("; ".join(faults))
    if not wheels:
        raise ValueError(f"{folder} holds no .whl file (its subfolders are not searched)")
    return wheels


def page(title: str, links: Iterable[str]) -> bytes:
    head = ['<meta charset="utf-8">', '<meta name="pypi:repository-version" content="1.0">', SIGNATURE]
    lines = ["<!DOCTYPE html>", "<html>", "<head>", *head, f"<title>{escape(title)}</title>", "</head>", "<body>"]
    return "\n".join([*lines, *(f"{link}<br>" for link in links), "</body>", "</html>", ""]).encode()


def wheel_link(wheel: Wheel, base_url: str) -> str:
    metadata_hash = f"sha256={hashlib.sha256(wheel.metadata).hexdigest()}"
    attributes = {
        "href": f"{base_url}{quote(wheel.path.name)}#sha256={wheel.sha256}",
        "data-requires-python": wheel.requires_python,
        "data-core-metadata": metadata_hash,
        "data-dist-info-metadata": metadata_hash,  # its name before PEP 714
    }
    written = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items() if value)
    return f"<a {written}>{escape(wheel.path.name)}</a>"


def index_files(wheels: Sequence[Wheel], output: Path, base_url: str) -> dict[Path, bytes | Path]:
    """Each file to write, with its content or its source. A page comes after all that it links to."""
    files: dict[Path, bytes | Path] = {}
    projects: dict[str, list[str]] = {}
    for wheel in wheels:
        # An installer finds the metadata by adding ".metadata" to the wheel's URL, so the two travel together.
        folder = wheel.path.parent if base_url else output / wheel.project
        files[folder / wheel.metadata_name] = wheel.metadata
        if not base_url:
            files[folder / wheel.path.name] = wheel.path
        projects.setdefault(wheel.project, []).append(wheel_link(wheel, base_url))
    for project, links in projects.items():
        files[output / project / PAGE] = page(f"Wheels of {project}", links)
    files[output / PAGE] = page("Projects", (f'<a href="{name}/">{name}</a>' for name in sorted(projects)))
    return files


def is_our_page(path: Path) -> bool:
    return path.is_file() and SIGNATURE.encode() in path.read_bytes()


def write_together(files: dict[Path, bytes | Path]) -> None:
    """Nothing is replaced until everything has been written, so a full disk leaves the earlier files whole."""
    drafts: dict[Path, Path] = {}
    try:
        for target, content in files.items():
            target.parent.mkdir(parents=True, exist_ok=True)
            drafts[target] = Path(tempfile.mkdtemp(prefix=".draft-", dir=target.parent), target.name)
            if isinstance(content, Path):
                shutil.copyfile(content, drafts[target])
            else:
                drafts[target].write_bytes(content)
        for target, draft in drafts.items():
            draft.replace(target)
    finally:
        for draft in drafts.values():
            shutil.rmtree(draft.parent)


def build_index(wheel_folder: Path, output: Path, base_url: str) -> list[Wheel]:
    wheels = read_folder(wheel_folder)
    files = index_files(wheels, output, base_url)
    for path in files:
        if path.name == PAGE and path.exists() and not is_our_page(path):
            raise ValueError(f"{path} was not written by this tool: remove it, or choose another output folder")
    earlier = [path.parent for path in output.glob(f"*/{PAGE}") if is_our_page(path)]
    for folder in *earlier, *(output / wheel.project for wheel in wheels):
        if folder.resolve() == wheel_folder.resolve():
            raise ValueError(f"{wheel_folder} is a project's folder in the index: keep the wheels elsewhere")
    write_together(files)
    for folder in earlier:
        for path in {folder / PAGE, *folder.glob("*.whl"), *folder.glob("*.whl.metadata")} - set(files):
            path.unlink()
        if not any(folder.iterdir()):
            folder.rmdir()
    return wheels


def base_url_option(text: str) -> str:
    parts = urlsplit(text)
    is_absolute = (parts.scheme in ("http", "https") and parts.netloc) or (parts.scheme == "file" and parts.path)
    if not is_absolute or re.search(r"[?#\s]", text):
        raise argparse.ArgumentTypeError(f"got {text!r}, expected a folder's http, https or file URL, with no ? or #")
    return text.rstrip("/") + "/"


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, whatever a file's name holds."""
        self.exit(2, f"{self.prog}: error: {message if message.isprintable() else ascii(message)[1:-1]}\n")


def main() -> None:
    parser = Parser(description=__doc__)
    parser.add_argument("wheel_folder", type=Path)
    parser.add_argument("output_folder", type=Path, help="the index's root, whose URL is pip's --index-url")
    parser.add_argument(
        "--base-url",
        type=base_url_option,
        metavar="URL",
        help="where wheel_folder is published. The wheels are not copied, and NAME.whl.metadata is written beside "
        "each: publish those files too.",
    )
    options = parser.parse_args()
    try:
        wheels = build_index(options.wheel_folder, options.output_folder, options.base_url or "")
    except (ValueError, OSError) as error:
        parser.error(str(error))
    print(f"Indexed {len(wheels)} wheel{'s' * (len(wheels) != 1)} in {options.output_folder}")
    if options.base_url:
        print(f"Publish both *.whl and *.whl.metadata of {options.wheel_folder} at {options.base_url}")


if __name__ == "__main__":
    main()
