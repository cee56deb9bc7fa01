"""Reading a GPU-profile file, and choosing one of its profiles."""

from __future__ import annotations

import json
from collections import Counter
from pathlib import Path
from typing import Any, NamedTuple

from blocksieve.cli.common.driver import version_numbers

_LARGEST_BYTES = 1 << 20
# Each with the lowest compute capability that it serves.
_NVIDIA_PROFILES = {"RTX_50": (10, 0), "RTX_40": (8, 9), "RTX_30": (8, 0), "RTX_20": (7, 5), "GTX_10": (0, 0)}


class Config(NamedTuple):
    components: dict[str, Any]
    profiles: dict[str, Any]


def read(path: Path) -> Config:
    with path.open("rb") as file:
        content = file.read(_LARGEST_BYTES + 1)
    if len(content) > _LARGEST_BYTES:
        raise ValueError(f"{path} is over 1 MiB, too large for a GPU-profile file")
    try:
        # Numbers stay as they were typed: Python 3.10 is not 3.1.
        top = json.loads(content, parse_float=str, parse_int=str, object_pairs_hook=_without_repeats)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"cannot read {path} as JSON: {error}") from error
    top = mapping(top, str(path))
    return Config(*(mapping(top.get(key), f"{key} in {path}") for key in ("components", "gpu_profiles")))


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
        raise ValueError(f"the key {repeated[0]!r} is given twice in one object")
    return dict(pairs)


def mapping(value: object, where: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise ValueError(f"{where} is {_kind(value)}, expected an object")
    return value


def string(value: object, where: str) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{where} is {_kind(value)}, expected a string")
    return value


def _kind(value: object) -> str:
    kinds = {type(None): "missing", bool: "a boolean", str: "a string or a number", list: "a list", dict: "an object"}
    return kinds[type(value)]


def profile_for(config: Config, architecture: str) -> str:
    """The key of the profile for a compute capability such as "8.6", or for a gfx name."""
    if architecture.startswith("gfx"):
        return find_profile(config, f"AMD_{architecture.upper()}", f"AMD_{architecture[:-1].upper()}X")
    capability = version_numbers(architecture)
    return find_profile(config, next(key for key, lowest in _NVIDIA_PROFILES.items() if capability >= lowest))


def find_profile(config: Config, *wanted: str) -> str:
    """The first of these keys that the file has, in any letter case."""
    keys = sorted(config.profiles)
    for name in wanted:
        if found := [key for key in keys if key == name] or [key for key in keys if key.upper() == name.upper()]:
            return found[0]
    raise ValueError(f"the file has no profile {wanted[0]}; --profile can name one of: {', '.join(keys) or 'none'}")
