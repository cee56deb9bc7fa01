"""Where ComfyUI's models put the video among the tokens of their self-attention."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from blocksieve.arrays import type_text

_WAN = "comfy.ldm.wan.model.WanModel"
_SCAIL = "comfy.ldm.wan.model.SCAILWanModel"
_HUNYUAN = "comfy.ldm.hunyuan_video.model.HunyuanVideo"


class Layout(NamedTuple):
    grid: tuple[int, ...]
    grid_start: int | None  # None if the grid comes last
    prompt_tokens: int
    prompt_is_joined: bool = False  # to the video, in self-attention
    double_blocks: int = 0  # after which HunyuanVideo numbers its blocks from 0 again

    def is_self_attention(self, q_tokens: int, kv_tokens: int) -> bool:
        """The override is also given cross-attention, and the self-attention of HunyuanVideo's prompt."""
        return q_tokens == kv_tokens >= math.prod(self.grid) + self.prompt_tokens * self.prompt_is_joined

    def video_tokens(self, tokens: int) -> range:
        count = math.prod(self.grid)
        start = tokens - count if self.grid_start is None else self.grid_start
        return range(start, start + count)


def check_supported(model: Any) -> None:
    if not (_descends(model, _WAN) or (_descends(model, _HUNYUAN) and len(model.patch_size) == 3)):
        raise TypeError(f"model is {type_text(type(model))}, expected a video model of Wan or HunyuanVideo")


def layout_of(model: Any, latents: Tensor, prompt: Tensor, conditions: Mapping[str, Any]) -> Layout:
    """For one forward pass. `conditions` are the keywords that the model is about to be called with."""
    grid, prompt_tokens = _grid(latents, model.patch_size), prompt.shape[1]
    if _descends(model, _WAN):
        return Layout(grid, _wan_tokens_before(model, conditions.get("reference_latent")), prompt_tokens)
    grid_start = None
    if getattr(model.double_blocks[0], "flipped_img_txt", False):  # Older versions put the prompt last.
        reference = conditions.get("ref_latent")
        grid_start = 0 if reference is None else math.prod(_grid(reference, model.patch_size))
    return Layout(grid, grid_start, prompt_tokens, True, len(model.double_blocks))


def _wan_tokens_before(model: Any, reference: Tensor | None) -> int:
    """Other variants put their references after the video."""
    if reference is not None and _descends(model, _SCAIL):
        return math.prod(_grid(reference, model.patch_size))
    if reference is not None and getattr(model, "ref_conv", None) is not None:
        return math.prod(size // step for size, step in zip(reference.shape[2:], model.patch_size[1:]))  # not padded
    return 0


def _grid(latents: Tensor, patch: Sequence[int]) -> tuple[int, ...]:
    """ComfyUI pads latents to whole patches."""
    return tuple(math.ceil(size / step) for size, step in zip(latents.shape[2:], patch))


def _descends(model: object, class_name: str) -> bool:
    return any(f"{base.__module__}.{base.__name__}" == class_name for base in type(model).__mro__)
