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
    shared_kib: str = ""  # conftest.py has the whole test, backward pass included, run as on a GPU with this much

    @property
    def label(self):
        if self.name == "torch":
            return f"torch-{self.device}"
        return self.name + f"-{self.shared_kib}k" * bool(self.shared_kib)

    def dtype(self, turn):
        """Lets cases take turns at the dtypes, where each case in every dtype would add time and little else."""
        return self.dtypes[turn % len(self.dtypes)]

    def attention(self, *args, **options):
        return bs.attention(*args, **options, backend=self.name)

    def varlen_attention(self, *args, **options):
        return bs.varlen_attention(*args, **options, backend=self.name)


BACKENDS = (
    Backend("sm90", "cuda", (torch.bfloat16, torch.float16)),
    Backend("sm80", "cuda", (torch.bfloat16, torch.float16), shared_kib="163"),
    Backend("sm80", "cuda", (torch.bfloat16, torch.float16), shared_kib="99"),
    Backend("cpu", "cpu", (torch.bfloat16, torch.float16, torch.float32)),
    Backend("torch", "cuda", (torch.bfloat16, torch.float16, torch.float32)),
    Backend("torch", "cpu", (torch.bfloat16, torch.float16, torch.float32)),
)
# The portable 8-bit kernel is the same under both limits.
EIGHT_BIT_BACKENDS = tuple(backend for backend in BACKENDS if backend.label in ("sm90", "sm80-99k"))
