"""HunyuanVideo. Each of its blocks calls `attention` once, on the video's tokens and then the padded prompt."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any, Callable

import torch
from torch import Tensor

from blocksieve._api.attention import attention
from blocksieve.integrations.controller import Controller
from blocksieve.integrations.original.layers import Video, read_call
from blocksieve.integrations.original.redirection import redirect, replace_within

_NO_XDIT = (
    "the model runs on xDiT (--ulysses-degree or --ring-degree above 1), whose attention blocksieve cannot replace. "
    "HunyuanVideo's repository is supported on one GPU"
)


def install(target: object, models: dict[str, Any], controller: Controller) -> None:
    (model,) = models.values()
    blocks = [*model.double_blocks, *model.single_blocks]
    if any(degree > 1 for degree in (vars(target).get("parallel_args") or {}).values()):
        raise ValueError(_NO_XDIT)
    video = Video(controller, model, _Steps(vars(target).get("pipeline", target), controller).begin_forward)
    for layer, block in enumerate(blocks):
        _refuse_xdit(block)
        # The host gives its blocks to xDiT only within a forward pass.
        controller.on_remove(block.register_forward_pre_hook(_refuse_xdit).remove)
        video.add_layer(layer, block, "attention", _joint_attention)
    # Not the file of the prompt's refiner, whose attention needs no flash-attn.
    files = {sys.modules[base.__module__] for part in (model, *blocks) for base in type(part).__mro__}
    for name in "attention", "get_cu_seqlens":
        redirect(controller, files, name)
    replace_within(controller, model, {"get_cu_seqlens": _boundaries})


class _Steps:
    def __init__(self, pipeline: Any, controller: Controller) -> None:
        self._pipeline, self._controller = pipeline, controller
        self._timesteps: Tensor | None = None

    def begin_forward(self, timestep: Tensor) -> None:
        steps = getattr(self._pipeline, "num_timesteps", None)
        timesteps = None if steps is None else self._pipeline.scheduler.timesteps  # made anew for each video
        self._controller.begin_forward(timestep, steps=steps, new_video=timesteps is not self._timesteps)
        self._timesteps = timesteps


def _refuse_xdit(block: Any, *_: object) -> None:
    if block.hybrid_seq_parallel_attn is not None:
        raise ValueError(_NO_XDIT)


def _boundaries(stock: object, text_mask: Tensor, img_len: int) -> Tensor:
    """0, then where each sample's prompt ends and where its padding ends. The host's are always on a CUDA device."""
    batch, tokens = text_mask.shape[0], img_len + text_mask.shape[1]
    boundaries = torch.arange(2 * batch + 1, device=text_mask.device) // 2 * tokens
    boundaries[1::2] += img_len + text_mask.count_nonzero(1)
    return boundaries.int()


@dataclass
class _Call:
    """The arguments of `attention`, in its order. q, k and v are [batch, tokens, heads, dim]."""

    q: Tensor
    k: Tensor
    v: Tensor
    mode: str = "flash"
    drop_rate: float = 0
    attn_mask: Tensor | None = None
    causal: bool = False
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_kv: Tensor | None = None
    max_seqlen_q: int | None = None
    max_seqlen_kv: int | None = None
    batch_size: int = 1

    def is_plain(self) -> bool:
        return self.attn_mask is None and not self.causal and not self.drop_rate

    def lengths(self) -> Tensor | None:
        """The host lets the padding attend to itself, and here it attends to the rest. Nothing reads its result."""
        if self.cu_seqlens_kv is None:
            return None
        return (self.cu_seqlens_kv[1::2] - self.cu_seqlens_kv[:-1:2]).to(self.k.device)

    def can_run_on(self, stock: Callable[..., Tensor]) -> bool:
        """A function that the user has put in the place of `attention` is taken to work."""
        names = getattr(stock, "__globals__", {})
        if self.mode != "flash" or "flash_attn_varlen_func" not in names:
            return True
        return self.q.is_cuda and names["flash_attn_varlen_func"] is not None


def _joint_attention(video: Video, layer: int, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    call = read_call(_Call, args, kwargs)
    reason = video.controller.dense_reason(layer) or (None if call.is_plain() else "not plain attention")
    if reason is None:
        return video.sparse(layer, call.q, call.k, call.v, call.lengths()).flatten(2)
    with video.controller.dense(layer, reason, call.q.device):
        if not call.is_plain() or call.can_run_on(stock):
            return stock(*args, **kwargs)
        q, k, v = (x.transpose(1, 2) for x in (call.q, call.k, call.v))
        out: Tensor = attention(q, k, v, key_lengths=call.lengths())
        return out.transpose(1, 2).flatten(2)
