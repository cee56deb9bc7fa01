"""What happens in a forward pass of one transformer. None of it is traced."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from blocksieve.arrays.torch_private import is_in_backward_pass
from blocksieve.integrations.controller import UNKNOWN_STEP, Controller
from blocksieve.integrations.diffusers.families import Family
from blocksieve.integrations.diffusers.parallel import check_parallelism, exchanged
from blocksieve.integrations.diffusers.processors import Processor, stock_attention
from blocksieve.integrations.diffusers.steps import Steps


class SparseModel:
    def __init__(self, name: str, model: Any, family: Family, steps: Steps, controller: Controller) -> None:
        self.name = name
        self.attentions = family.self_attentions(model)
        self.processors: list[Processor] = []
        self._patch = family.patch(model.config)
        self._text_follows_video = family.text_follows_video
        self._steps = steps
        self._controller = controller
        self._grid: list[int] = []
        self._layers_to_come: set[int] = set()
        self._seen_mask: tuple[Tensor, Tensor] | None = None  # and its lengths
        self._unread_holes: list[Tensor] = []  # for each mask, whether it hides a key before a visible one

    def begin_forward(self, timestep: Tensor, latent_size: Sequence[int]) -> None:
        for layer, (attention, processor) in enumerate(zip(self.attentions, self.processors)):
            if attention.processor is not processor:
                raise RuntimeError(
                    f"layer {layer}'s attention processor was replaced after blocksieve.apply, and would stay dense: "
                    "call apply again, or remove() on its handle"
                )
        self._refuse_holes()  # of a pass whose last layer a cache skipped
        self._steps.begin_forward(timestep, self.name)
        self._grid = [size // side for size, side in zip(latent_size, self._patch)]
        self._layers_to_come = set(range(len(self.attentions)))
        self._seen_mask = None

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        stock = self.processors[layer].stock
        reason = self._dense_reason(layer)
        # Also in dense steps, so that a refusal does not come minutes into a video.
        check_parallelism(stock._parallel_config, self._text_follows_video)
        lengths = None if mask is None else self._key_lengths(mask, key)
        if reason is not None:
            with self._controller.dense(layer, reason, query.device):
                return stock_attention(stock, query, key, value, mask)
        with self._controller.sparse_block(layer, query.device) as video_attention:

            def attend_all_tokens(*qkv: Tensor) -> Tensor:
                self._check_tokens(qkv[0].shape[1])
                heads_first = (tensor.transpose(1, 2) for tensor in qkv)
                return video_attention(*heads_first, self._grid, key_lengths=lengths).transpose(1, 2)

            if stock._parallel_config is None:
                return attend_all_tokens(query, key, value)
            if mask is not None:
                raise ValueError("self-attention has a mask under context parallelism, expected none")
            return exchanged(attend_all_tokens, query, key, value, stock._parallel_config)

    def _dense_reason(self, layer: int) -> str | None:
        """A layer that runs twice was reached past the hook, as by `model.forward`, unless autograd is repeating it."""
        reason = self._controller.dense_reason(layer)
        if layer not in self._layers_to_come and not is_in_backward_pass():
            raise RuntimeError(UNKNOWN_STEP)
        self._layers_to_come.discard(layer)
        return reason

    def _check_tokens(self, tokens: int) -> None:
        video = math.prod(self._grid)
        if tokens < video or (tokens > video and not self._text_follows_video):
            raise ValueError(f"self-attention has {tokens} tokens, expected the {video} of the grid {self._grid}")

    def _key_lengths(self, mask: Tensor, key: Tensor) -> Tensor:
        """Waits for the GPU in a pass's first layer; and in its last, if Inductor gave each a mask of its own."""
        is_first = self._seen_mask is None
        if self._seen_mask is None or not mask.is_set_to(self._seen_mask[0]):
            visible = _visible_keys(mask, *key.shape[:2])
            self._seen_mask = mask, visible.sum(1, dtype=torch.int32)
            self._unread_holes.append((visible[:, 1:] > visible[:, :-1]).any())
        if is_first or not self._layers_to_come:
            self._refuse_holes()
        return self._seen_mask[1]

    def _refuse_holes(self) -> None:
        holes, self._unread_holes = self._unread_holes, []
        if holes and torch.stack([hole.to(holes[0].device) for hole in holes]).any():
            assert self._seen_mask is not None
            mask, lengths = self._seen_mask
            supported = _supported(len(lengths), mask.shape[3])
            raise ValueError(f"self-attention's mask hides a key before a visible one, {supported}")


def _visible_keys(mask: Tensor, batch: int, tokens: int) -> Tensor:
    if mask.dtype != torch.bool or mask.shape not in ((batch, 1, 1, tokens), (1, 1, 1, tokens)):
        raise ValueError(f"self-attention's mask is {mask.dtype} of {list(mask.shape)}, {_supported(batch, tokens)}")
    return mask[:, 0, 0].expand(batch, tokens)


def _supported(batch: int, tokens: int) -> str:
    return f"expected a bool mask of {[batch, 1, 1, tokens]} that hides only each sample's last keys"
