"""The order of a video's tokens."""

from __future__ import annotations

import torch
from torch import Tensor


def choose_orders(q: Tensor, k: Tensor, grid: range, key_lengths: Tensor | None) -> tuple[Tensor, Tensor]:
    places = torch.arange(q.shape[2], dtype=torch.int32, device=q.device)
    return places.expand(q.shape[:3]).contiguous(), places.expand(k.shape[:3]).contiguous()


def to_places(tokens: Tensor, order: Tensor) -> Tensor:
    """A new contiguous tensor, with each head's tokens in its order."""
    return tokens.gather(2, order.long()[..., None].expand_as(tokens)).contiguous()


def to_tokens(places: Tensor, order: Tensor, like: Tensor) -> Tensor:
    """The reverse of `to_places`, laid out as `like`."""
    return torch.empty_like(like).scatter_(2, order.long()[..., None].expand_as(places), places)
