"""Who provides the packages that Blocksieve shares a name with. pip lets two distributions overwrite each other."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
from pathlib import Path
from typing import TypedDict

import blocksieve

_PACKAGES = "block_sparse_attn", "block_sparse_attn_cuda", "spade", "spade_hy", "spade_utils"
# In a distribution's lists: a folder, a module, an extension module or the bare name.
_LISTED = re.compile(rf"^({'|'.join(_PACKAGES)})(?:/|\.py,|(?:\.[\w-]+)?\.(?:so|pyd),|$)", re.MULTILINE)


class Package(TypedDict):
    location: str | None  # of what an import would load
    beside_blocksieve: bool
    other_owners: list[str]


def describe() -> dict[str, Package]:
    """Imports none of them."""
    owners: dict[str, set[str]] = {package: set() for package in _PACKAGES}
    for distribution in importlib.metadata.distributions():
        # An editable install has the first file alone, and some builders write the second alone.
        listing = "\n".join(distribution.read_text(name) or "" for name in ("top_level.txt", "RECORD"))
        for package in set(_LISTED.findall(listing)):
            name = distribution.metadata["Name"] or "an unnamed distribution"
            if name.lower() != "blocksieve":
                owners[package].add(name)
    return {package: _package(package, sorted(others)) for package, others in owners.items()}


def _package(name: str, other_owners: list[str]) -> Package:
    spec = importlib.util.find_spec(name)
    location = spec.origin if spec else None  # None too for the bare folder that an uninstall leaves
    ours = Path(blocksieve.__file__).parent.with_name(name) / "__init__.py"
    beside = location is not None and Path(location).resolve() == ours.resolve()
    return Package(location=location, beside_blocksieve=beside, other_owners=other_owners)
