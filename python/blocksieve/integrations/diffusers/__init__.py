"""`apply` for diffusers' Wan and HunyuanVideo. Importing this module does not import diffusers."""

from __future__ import annotations

import sys


def recognises(target: object) -> bool:
    diffusers = sys.modules.get("diffusers")
    return diffusers is not None and isinstance(target, diffusers.DiffusionPipeline)
