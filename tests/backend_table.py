"""The back ends under test, best first. A line here puts one through the whole suite."""

from __future__ import annotations

import os
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import torch

import blocksieve as bs


@dataclass(frozen=True)
class Backend:
    name: str
    device: str
    dtypes: tuple[torch.dtype, ...]
    max_dim: int
    shared_kib: str = ""  # runs what a GPU with this much shared memory would

    @property
    def label(self):
        return f"{self.name}-{self.shared_kib}k" if self.shared_kib else self.name

    def attention(self, *args, **options):
        with mock.patch.dict(os.environ, BLOCKSIEVE_SHARED_KIB=self.shared_kib) if self.shared_kib else nullcontext():
            return bs.attention(*args, **options, backend=self.name)


BACKENDS = (
    Backend("sm90", "cuda", (torch.bfloat16, torch.float16), max_dim=128),
    Backend("sm80", "cuda", (torch.bfloat16, torch.float16), max_dim=256, shared_kib="163"),
    Backend("sm80", "cuda", (torch.bfloat16, torch.float16), max_dim=256, shared_kib="99"),
    Backend("cpu", "cpu", (torch.bfloat16, torch.float16, torch.float32), max_dim=256),
)
