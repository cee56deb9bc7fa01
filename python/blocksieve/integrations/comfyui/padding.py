"""Turns a mask that hides a prompt's padding into what `video_attention` takes: a number of visible keys."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

_HIDING_BIAS = -1e4  # ComfyUI hides a key with the lowest number of its dtype, which in float16 is -65504.


class Padding(NamedTuple):
    reordering: tuple[Tensor, Tensor] | None  # the order with the hidden tokens last, and its inverse; None if they are
    key_lengths: Tensor
    grid_start: int  # in that order


def as_padding(mask: Tensor, batch: int, tokens: int, video: range) -> Padding | None:
    """None unless the mask only hides keys outside the video, and the same from every query. Waits for the device."""
    if not mask.numel() == mask.shape[-1] == tokens:
        return None
    row = mask.flatten()
    visible, hidden = (row, ~row) if row.dtype == torch.bool else (row == 0, row <= _HIDING_BIAS)
    if not (visible | hidden).all() or hidden[video.start : video.stop].any():
        return None
    order = hidden.to(torch.uint8).argsort(stable=True)
    reordering = (order, order.argsort()) if (order.diff() < 0).any() else None
    return Padding(reordering, visible.sum().int().repeat(batch), int(visible[: video.start].sum()))
