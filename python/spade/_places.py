"""The key under which a device's tensors are cached. A cached tensor is never written, or given to the user."""

from __future__ import annotations

from typing import NamedTuple

import torch

CACHED_TABLES = 64


class Place(NamedTuple):
    """Each stream has its own tensors. Another could read one before it is filled, or after its memory is reused."""

    device: torch.device
    stream: int

    @classmethod
    def current(cls, device: torch.device) -> Place:
        return cls(device, torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0)
