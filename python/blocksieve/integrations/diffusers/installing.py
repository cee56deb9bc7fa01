"""Finds a target's transformers, and gives each a hook and its self-attention layers their processors."""

from __future__ import annotations

from functools import partial
from typing import Any

from diffusers.pipelines.pipeline_utils import DiffusionPipeline

from blocksieve.integrations.controller import Controller
from blocksieve.integrations.diffusers.attending import SparseModel
from blocksieve.integrations.diffusers.families import SUPPORTED, Family, family_of
from blocksieve.integrations.diffusers.operators import Entry
from blocksieve.integrations.diffusers.parallel import check_parallelism
from blocksieve.integrations.diffusers.processors import Processor, is_stock
from blocksieve.integrations.diffusers.steps import Steps
from blocksieve.integrations.diffusers.unwrapping import uncompiled


def install_in(target: Any, controller: Controller) -> None:
    pipeline = target if isinstance(target, DiffusionPipeline) else None
    models = {"": target} if pipeline is None else _transformers(pipeline)
    families = {
        name: family_of(model, f"the pipeline's {name}" if name else "the model") for name, model in models.items()
    }
    steps = Steps(pipeline, controller)
    if not steps.has_count:
        controller.settings.schedule.check_without_step_count()
    controller.claim(*models.values())
    for name, model in models.items():
        sparse_model = SparseModel(name, model, families[name], steps, controller)
        _replace_processors(sparse_model, families[name], controller)
        hook = model.register_forward_pre_hook(Entry(sparse_model).before_forward, with_kwargs=True)
        controller.on_remove(hook.remove)


def _transformers(pipeline: Any) -> dict[str, Any]:
    """Wan2.2 may be loaded with either expert alone, or with one model as both."""
    models: dict[str, Any] = {}
    for name in "transformer", "transformer_2":
        model = uncompiled(getattr(pipeline, name, None))
        if model is not None and model not in models.values():
            models[name] = model
    if not models:
        raise TypeError(f"this {type(pipeline).__name__} has no transformer, expected {SUPPORTED}")
    return models


def _replace_processors(model: SparseModel, family: Family, controller: Controller) -> None:
    for layer, attention in enumerate(model.attentions):
        stock = attention.processor.stock if isinstance(attention.processor, Processor) else attention.processor
        if not is_stock(stock, family.stock_processor):
            raise TypeError(
                f"layer {layer}'s self-attention processor is {type(stock).__name__}, expected diffusers' own "
                f"{family.stock_processor.__name__}, unchanged; set_attention_backend chooses the kernel of dense calls"
            )
        check_parallelism(stock._parallel_config, family.text_follows_video)
        attention.processor = processor = family.processor(stock, Entry(model, layer))
        model.processors.append(processor)
        controller.on_remove(partial(_restore, attention, processor))


def _restore(attention: Any, processor: Processor) -> None:
    processor.retire()
    if attention.processor is processor:  # One that the user has set since then stays.
        attention.processor = processor.stock
