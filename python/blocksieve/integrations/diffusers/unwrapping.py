"""Sees through torch.compile. Importing this module imports neither torch nor diffusers."""

from typing import Any


def uncompiled(model: object) -> Any:
    """The model inside the wrapper that torch.compile returns."""
    return getattr(model, "_orig_mod", model)
