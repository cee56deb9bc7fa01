"""The state of torch that this back end computes in."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def plain_arithmetic(device: torch.device) -> Iterator[None]:
    """Keeps the caller's autograd and autocast out."""
    can_autocast = torch.amp.autocast_mode.is_autocast_available(device.type)
    with torch.no_grad(), torch.autocast(device.type, enabled=False) if can_autocast else nullcontext():
        yield
