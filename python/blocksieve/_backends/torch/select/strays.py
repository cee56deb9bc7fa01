"""Means of tokens without their strays, by the rule of src/select/strays.hpp, which explains it."""

from __future__ import annotations

import torch
from torch import Tensor

from blocksieve._abi.header import BLOCK_UNIT

_LEAST_INFINITE = 0x7F800000
_TWO_OCTAVES = 2 << 23


def find_strays(tokens: Tensor) -> Tensor:
    """From [..., tokens, dim], with whole groups of tokens, bool [..., tokens, 1]."""
    sizes = torch.unflatten(tokens.abs().amax(-1).float().view(torch.int32) & 0x7FFFFFFF, -1, (-1, BLOCK_UNIT))
    counts = (sizes > 0) & (sizes < _LEAST_INFINITE)
    peers = (counts[..., None, :] & (sizes[..., None, :] >= sizes[..., None] - _TWO_OCTAVES)).sum(-1, dtype=torch.uint8)
    is_rare = (sizes > 0) & (peers <= counts.sum(-1, keepdim=True) // 8)
    return ((sizes >= _LEAST_INFINITE) | is_rare).flatten(-2)[..., None]


def replace_strays(tokens: Tensor) -> Tensor:
    """Each becomes the mean of the others along the axis of tokens."""
    is_stray = find_strays(tokens)
    others = (~is_stray).sum(-2, keepdim=True).clamp(min=1)
    return torch.where(is_stray, (tokens.masked_fill(is_stray, 0) / others).sum(-2, keepdim=True), tokens)
