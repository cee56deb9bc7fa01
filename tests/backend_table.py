"""The back ends under test, best first. A line here puts one through the whole suite."""

from __future__ import annotations

from dataclasses import dataclass

import torch

import blocksieve as bs


@dataclass(frozen=True)
class Backend:
    name: str
    device: str
    dtypes: tuple[torch.dtype, ...]
    max_dim: int

    def attention(self, *args, **options):
        return bs.attention(*args, **options, backend=self.name)


BACKENDS = (
    Backend("sm90", "cuda", (torch.bfloat16, torch.float16), max_dim=128),
    Backend("cpu", "cpu", (torch.bfloat16, torch.float16, torch.float32), max_dim=256),
)
