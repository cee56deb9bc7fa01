"""Lets a program ask whether the kernels are installed."""

from types import ModuleType

import blocksieve


def load_extension(required: bool = False) -> ModuleType:
    """The module that holds the kernels, `blocksieve`. It is never missing, since this package imports it."""
    return blocksieve
