"""`apply` for the original Wan2.1, Wan2.2 and HunyuanVideo repositories. Importing this module imports no torch.

They are not packages that could be imported by a known name, so their classes are known by their own names, and by
the attention function that their files import.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from blocksieve.integrations.controller import Controller

_WAN_MODELS = "WanModel", "WanModel_S2V", "WanAnimateModel"
_HUNYUAN_MODELS = ("HYVideoDiffusionTransformer",)
_PIPELINE_MEMBERS = "model", "high_noise_model", "low_noise_model", "noise_model", "transformer"
_PIPELINE_OF_WORKERS = "WanVaceMP"


def recognises(target: object) -> bool:
    return type(target).__name__ == _PIPELINE_OF_WORKERS or bool(_models(target))


def install(target: object, controller: Controller) -> None:
    from blocksieve.integrations.original import hunyuan, wan

    models = _models(target)
    if not models:
        raise TypeError(f"{_PIPELINE_OF_WORKERS} keeps its models in other processes, out of reach: use WanVace")
    controller.claim(*models.values())
    host = wan if all(map(_is_wan, models.values())) else hunyuan
    host.install(target, models, controller)


def _models(target: object) -> dict[str, Any]:
    """The transformers, by their names in the report."""
    if (model := _transformer(target)) is not None:
        return {"": model}
    members = {name: _transformer(vars(target).get(name)) for name in _PIPELINE_MEMBERS}
    models = {name: model for name, model in members.items() if model is not None}
    return {"": models.popitem()[1]} if len(models) == 1 else models


def _transformer(candidate: object) -> object:
    """The candidate if it is one, or the one that FSDP or torch.compile has wrapped in it."""
    if _is_wan(candidate) or _descends(candidate, _HUNYUAN_MODELS, "attention"):
        return candidate
    children = getattr(candidate, "__dict__", {}).get("_modules", {})
    wrapped = children.get("_fsdp_wrapped_module", children.get("_orig_mod"))
    return None if wrapped is None else _transformer(wrapped)


def _is_wan(model: object) -> bool:
    return _descends(model, _WAN_MODELS, "flash_attention")


def _descends(model: object, class_names: tuple[str, ...], function_name: str) -> bool:
    return any(
        base.__name__ in class_names and hasattr(sys.modules.get(base.__module__), function_name)
        for base in type(model).__mro__
    )
