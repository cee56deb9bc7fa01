"""Copies of small tensors to the device of a call."""

from __future__ import annotations

import torch
from torch import Tensor


def upload(values: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Only CUDA is spared the wait: it has read the host's memory when the call returns, and Apple's GPUs have not."""
    return values.to(device, dtype, non_blocking=values.is_cpu and device.type == "cuda")
