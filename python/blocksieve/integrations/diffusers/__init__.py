"""`apply` for diffusers' Wan and HunyuanVideo. Importing this module does not import diffusers."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING

from blocksieve.integrations.diffusers.unwrapping import uncompiled

if TYPE_CHECKING:
    from blocksieve.integrations.controller import Controller

OLDEST_VERSION = "0.36.0"  # the first whose HunyuanVideo goes through the attention dispatcher


def recognises(target: object) -> bool:
    """Any pipeline or model of diffusers, so that `install` can say which ones are supported."""
    diffusers = sys.modules.get("diffusers")
    return diffusers is not None and isinstance(uncompiled(target), (diffusers.DiffusionPipeline, diffusers.ModelMixin))


def install(target: object, controller: Controller) -> None:
    import diffusers
    from packaging.version import Version

    if Version(diffusers.__version__) < Version(OLDEST_VERSION):
        raise ValueError(f"diffusers is version {diffusers.__version__}, expected {OLDEST_VERSION} or later")
    from blocksieve.integrations.diffusers.installing import install_in

    install_in(uncompiled(target), controller)
