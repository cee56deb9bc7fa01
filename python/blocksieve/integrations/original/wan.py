"""Wan2.1 and Wan2.2. Their attention, in the transformer and in CLIP, is `flash_attention`."""

from __future__ import annotations

import inspect
import sys
from dataclasses import dataclass
from functools import partial
from types import ModuleType
from typing import Any, Callable

import torch
from torch import Tensor, nn

from blocksieve._api.attention import attention
from blocksieve.integrations.controller import Controller
from blocksieve.integrations.original.layers import Video, read_call
from blocksieve.integrations.original.redirection import redirect, replace_within, source_files, wrap_method

_NO_WINDOW = -1, -1
_HALF = torch.float16, torch.bfloat16


def install(target: object, models: dict[str, Any], controller: Controller) -> None:
    steps = _Steps(target, controller)
    for name, model in models.items():
        video = Video(controller, model, partial(steps.begin_forward, name))
        for layer, module in _self_attentions(model):
            _check_supported(module)
            video.add_layer(layer, module, "flash_attention", _self_attention)
        _run_without_flash_attn(controller, model)
        redirect(controller, _ulysses_files(model), "flash_attention")
    if (clip := vars(target).get("clip")) is not None:
        _run_without_flash_attn(controller, clip.model.visual)


class _Steps:
    """A pipeline keeps its scheduler in a local variable, so the number of steps is read from the call."""

    def __init__(self, target: object, controller: Controller) -> None:
        self._controller = controller
        self._steps: int | None = None
        self._new_video = False
        for name in "generate", "t2v", "i2v":
            if hasattr(type(target), name):
                wrap_method(controller, target, name, self._generate)

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        given = inspect.signature(generate).bind(*args, **kwargs)
        given.apply_defaults()
        self._steps, self._new_video = given.arguments.get("sampling_steps"), True
        try:
            return generate(*args, **kwargs)
        finally:
            self._steps, self._new_video = None, False

    def begin_forward(self, model_name: str, timestep: Tensor) -> None:
        self._controller.begin_forward(timestep, steps=self._steps, new_video=self._new_video, model=model_name)
        self._new_video = False


def _self_attentions(model: Any) -> list[tuple[int, nn.Module]]:
    """A block of VACE has the number of the layer that it feeds."""
    blocks = [*enumerate(model.blocks), *zip(getattr(model, "vace_layers", ()), getattr(model, "vace_blocks", ()))]
    return [(layer, block.self_attn) for layer, block in blocks]


def _check_supported(module: Any) -> None:
    if tuple(module.window_size) != _NO_WINDOW:
        raise ValueError(f"the model's window_size is {module.window_size}, expected {_NO_WINDOW}: global attention")
    if getattr(module.forward, "__name__", "") == "usp_attn_forward":
        raise ValueError(
            "the model runs on xDiT (use_usp, --ulysses_size or --ring_size), whose attention blocksieve cannot "
            "replace. Supported on several GPUs are FSDP, Wan2.2's own Ulysses, and diffusers' context parallelism"
        )


def _run_without_flash_attn(controller: Controller, model: nn.Module) -> None:
    files = source_files(model)
    redirect(controller, files, "flash_attention")
    redirect(controller, [file for file in files if file.__name__.endswith("animate.face_blocks")], "flash_attn_func")
    replace_within(controller, model, {"flash_attention": _other_attention, "flash_attn_func": _face_attention})


def _ulysses_files(model: nn.Module) -> list[ModuleType]:
    """Wan2.2's Ulysses calls `flash_attention` on every token of some heads, which is all that the engine needs."""
    names = {file.__name__.replace("modules.model", "distributed.ulysses") for file in source_files(model)}
    return [sys.modules[name] for name in names & sys.modules.keys() if name.endswith("distributed.ulysses")]


@dataclass
class _Call:
    """The arguments of `flash_attention`, in its order. q, k and v are [batch, tokens, heads, dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_lens: Tensor | None = None  # The host fails unless each is the number of queries.
    k_lens: Tensor | None = None
    dropout_p: float = 0.0
    softmax_scale: float | None = None
    q_scale: float | None = None
    causal: bool = False
    window_size: tuple[int, int] = _NO_WINDOW
    deterministic: bool = False
    dtype: torch.dtype = torch.bfloat16
    version: int | None = None

    def is_plain(self) -> bool:
        is_scaled = self.softmax_scale is not None or self.q_scale is not None
        return not (is_scaled or self.causal or self.dropout_p) and tuple(self.window_size) == _NO_WINDOW

    def tensors(self) -> tuple[Tensor, Tensor, Tensor]:
        """The rotary embedding leaves q and k in float32. Like the host, a GPU computes in 16 bits."""
        dtype = self.v.dtype if self.v.dtype in _HALF or not self.v.is_cuda else self.dtype
        return self.q.to(dtype), self.k.to(dtype), self.v.to(dtype)

    def lengths(self) -> Tensor | None:
        if self.k_lens is None or (self.k_lens.is_cpu and min(self.k_lens.tolist()) >= self.k.shape[1]):
            return None
        return self.k_lens.to(self.k.device, torch.int32, non_blocking=self.k.is_cuda)  # Elsewhere that is unsafe.

    def can_run_on(self, stock: Callable[..., Tensor]) -> bool:
        """A function that the user has put in the place of `flash_attention` is taken to work."""
        flags = getattr(stock, "__globals__", {})
        if "FLASH_ATTN_2_AVAILABLE" not in flags or stock.__name__ != "flash_attention":
            return True
        is_installed = flags["FLASH_ATTN_2_AVAILABLE"] or (flags["FLASH_ATTN_3_AVAILABLE"] and self.version != 2)
        return self.q.is_cuda and bool(is_installed)

    def dense(self) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in self.tensors())
        left, right = (None if side < 0 else side for side in self.window_size)
        out: Tensor = attention(
            q if self.q_scale is None else q * self.q_scale,
            k,
            v,
            causal=self.causal,
            scale=self.softmax_scale,
            key_lengths=self.lengths(),
            window=None if left is None and right is None else (left, right),
            deterministic=self.deterministic,
            dropout=self.dropout_p,
        )
        return out.transpose(1, 2).to(self.q.dtype)


def _self_attention(video: Video, layer: int, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    call = read_call(_Call, args, kwargs)
    reason = video.controller.dense_reason(layer) or (None if call.is_plain() else "not plain attention")
    if reason is None:
        return video.sparse(layer, *call.tensors(), call.lengths()).to(call.q.dtype)
    with video.controller.dense(layer, reason, call.q.device):
        return _other_attention(stock, *args, **kwargs)


def _other_attention(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    call = read_call(_Call, args, kwargs)
    return stock(*args, **kwargs) if call.can_run_on(stock) else call.dense()


def _face_attention(stock: Callable[..., Tensor] | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Animate's face adapter calls flash-attn itself, by a name that is None if the import failed."""
    return stock(q, k, v) if stock is not None and q.is_cuda else _Call(q, k, v).dense()
