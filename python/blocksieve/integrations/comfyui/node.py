"""The node, as ComfyUI's loader and its editor see it."""

from __future__ import annotations

from typing import Any

from blocksieve._arguments.defaults import DEFAULT_DENSITY
from blocksieve._types.options import PRECISIONS
from blocksieve.integrations.comfyui.layout import check_supported
from blocksieve.integrations.comfyui.sampling import Sampling, StepRange
from blocksieve.integrations.schedule import DEFAULT_DENSE_SHARE
from blocksieve.integrations.settings import Settings

_WRAPPER_KEY = "blocksieve"


def _share(default: float, least: float, tooltip: str) -> tuple[str, dict[str, Any]]:
    return "FLOAT", {"default": default, "min": least, "max": 1.0, "step": 0.01, "tooltip": tooltip}


class BlocksieveAttention:
    DESCRIPTION = "Makes the self-attention of a Wan or HunyuanVideo model block-sparse."
    CATEGORY = "advanced/model"
    RETURN_TYPES = ("MODEL",)
    FUNCTION = "patch"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, dict[str, tuple[Any, ...]]]:
        # Saved workflows hold these by position, so a new one goes last.
        return {
            "required": {
                "model": ("MODEL",),
                "density": _share(DEFAULT_DENSITY, 0.01, "The share of blocks computed exactly. Lower is faster."),
                "start_percent": _share(DEFAULT_DENSE_SHARE, 0.0, "Steps before this point of denoising stay dense."),
                "end_percent": _share(1.0, 0.0, "Steps from this point of denoising on stay dense."),
                "dense_layers": (
                    "INT",
                    {"default": 1, "min": 0, "max": 1000, "tooltip": "How many of the first layers stay dense."},
                ),
            },
            "optional": {
                "precision": (
                    list(PRECISIONS),
                    {"default": "full", "tooltip": "Of the sparse calls. 8bit is faster, and adds a small error."},
                ),
            },
        }

    def patch(
        self,
        model: Any,
        density: float,
        start_percent: float,
        end_percent: float,
        dense_layers: int,
        precision: str = "full",
    ) -> tuple[Any]:
        settings = Settings.checked(density, dense_steps=0, dense_layers=dense_layers, precision=precision)
        sampling = Sampling(settings, StepRange.checked(start_percent, end_percent))
        check_supported(model.get_model_object("diffusion_model"))
        patched = model.clone()
        for kind, wrapper in ("outer_sample", sampling.around_sampler), ("apply_model", sampling.around_model):
            patched.remove_wrappers_with_key(kind, _WRAPPER_KEY)  # those of an earlier node of this kind
            patched.add_wrapper_with_key(kind, _WRAPPER_KEY, wrapper)
        return (patched,)
