"""The attention override, which ComfyUI calls in place of its own attention."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any, Callable

import torch
from torch import Tensor

from blocksieve.integrations.comfyui.layout import Layout
from blocksieve.integrations.comfyui.padding import Padding, as_padding
from blocksieve.integrations.controller import Controller

_OVERRIDE = "optimized_attention_override"
_FORWARD_PASS = "blocksieve_forward_pass"


class ForwardPass:
    """The attention of one call of the model. `step_reason` says why its whole step is dense, if it is."""

    def __init__(self, controller: Controller, layout: Layout, step_reason: str | None) -> None:
        self.self_attention_calls = 0
        self._controller, self._layout, self._step_reason = controller, layout, step_reason
        self._other_override: Callable[..., Tensor] | None = None
        self._mask: Tensor | None = None
        self._padding: Padding | None = None

    def added_to(self, transformer_options: Mapping[str, Any]) -> dict[str, Any]:
        """A copy of the options. Another node's override gets the calls that stay dense."""
        self._other_override = transformer_options.get(_OVERRIDE)
        return {**transformer_options, _OVERRIDE: _override, _FORWARD_PASS: self}

    def attend(self, stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        dense = stock if self._other_override is None else partial(self._other_override, stock)
        return self._attend(partial(dense, *args, **kwargs), *args, **kwargs)

    def _attend(
        self,
        dense: Callable[[], Tensor],
        q: Tensor,
        k: Tensor,
        v: Tensor,
        heads: int,
        mask: Tensor | None = None,
        attn_precision: torch.dtype | None = None,  # Scores are float32 in any case.
        skip_reshape: bool = False,
        skip_output_reshape: bool = False,
        **kwargs: Any,
    ) -> Tensor:
        batch, tokens = q.shape[0], q.shape[-2]
        if not self._layout.is_self_attention(tokens, k.shape[-2]):
            return dense()
        layer = self._layer(kwargs["transformer_options"])
        self.self_attention_calls += 1
        reason = self._step_reason or self._controller.dense_reason(layer) or self._objection(mask, batch, tokens)
        if reason is not None:
            with self._controller.dense(layer, reason, q.device):
                return dense()
        if not skip_reshape:
            dim = q.shape[-1] // heads
            q, k, v = (x.reshape(batch, tokens, -1, dim).transpose(1, 2) for x in (q, k, v))
        out = self._sparse(layer, q.to(v.dtype), k.to(v.dtype), v, kwargs.get("scale"))
        return out if skip_output_reshape else out.transpose(1, 2).flatten(2)

    def _layer(self, options: Mapping[str, Any]) -> int:
        if "block_index" not in options:  # Older versions do not tell.
            return self.self_attention_calls
        return int(options["block_index"]) + self._layout.double_blocks * (options.get("block_type") == "single")

    def _objection(self, mask: Tensor | None, batch: int, tokens: int) -> str | None:
        if tokens == self._layout.prompt_tokens:  # Wan's cross-attention then looks just the same.
            return "as many tokens as the prompt"
        if mask is not self._mask:  # All layers share a mask, so only the first waits for the device.
            self._mask = mask
            self._padding = None if mask is None else as_padding(mask, batch, tokens, self._layout.video_tokens(tokens))
        return "mask" if mask is not None and self._padding is None else None

    def _sparse(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None) -> Tensor:
        sparse = partial(self._controller.sparse, layer, grid=self._layout.grid, scale=scale)
        if self._padding is None:
            return sparse(q, k, v, grid_start=self._layout.video_tokens(q.shape[2]).start)
        reordering, key_lengths, grid_start = self._padding
        if reordering is None:
            return sparse(q, k, v, grid_start=grid_start, key_lengths=key_lengths)
        order, places = reordering
        q, k, v = (x.index_select(2, order) for x in (q, k, v))
        return sparse(q, k, v, grid_start=grid_start, key_lengths=key_lengths).index_select(2, places)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _override(stock: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """One function for all passes, since ComfyUI compiles a model with no guard on its options."""
    forward_pass: ForwardPass = kwargs["transformer_options"][_FORWARD_PASS]
    return forward_pass.attend(stock, *args, **kwargs)
