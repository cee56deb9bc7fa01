"""The transformers that are supported, and how they differ."""

from __future__ import annotations

from typing import Any, Callable, NamedTuple

from diffusers.models.transformers import transformer_hunyuan_video, transformer_wan

from blocksieve.integrations.diffusers.processors import HunyuanVideoProcessor, Processor, WanProcessor


class Family(NamedTuple):
    model: type[Any]
    stock_processor: type[Any]
    processor: type[Processor]
    self_attentions: Callable[[Any], list[Any]]  # of a model, in the order in which they run
    patch: Callable[[Any], tuple[int, ...]]  # of a model's config: the frames, rows and columns of latents in a token
    text_follows_video: bool


FAMILIES = (
    Family(
        transformer_wan.WanTransformer3DModel,
        transformer_wan.WanAttnProcessor,
        WanProcessor,
        lambda model: [block.attn1 for block in model.blocks],
        lambda config: tuple(config.patch_size),
        text_follows_video=False,
    ),
    Family(
        transformer_hunyuan_video.HunyuanVideoTransformer3DModel,
        transformer_hunyuan_video.HunyuanVideoAttnProcessor2_0,
        HunyuanVideoProcessor,
        lambda model: [block.attn for block in (*model.transformer_blocks, *model.single_transformer_blocks)],
        lambda config: (config.patch_size_t, config.patch_size, config.patch_size),
        text_follows_video=True,
    ),
)
SUPPORTED = "a WanTransformer3DModel (Wan2.1, Wan2.2) or a HunyuanVideoTransformer3DModel"


def family_of(model: object, name: str) -> Family:
    for family in FAMILIES:
        if isinstance(model, family.model):
            return family
    raise TypeError(f"{name} is {type(model).__name__}, expected {SUPPORTED}")
