"""The operator of Dropout.kept. Traced step by step, its hash would compile slowly, and its slices be unrolled."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from blocksieve._backends.torch.attention import dropout
from blocksieve._torch_ops.common import define


def dropout_kept(seed: Tensor, probability: float, shape: Sequence[int]) -> Any:
    return torch.ops.blocksieve.dropout_kept(seed, probability, shape)


define(
    "dropout_kept",
    "(Tensor seed, float probability, SymInt[] shape) -> Tensor",
    dropout.kept,
    lambda seed, probability, shape: seed.new_empty(shape, dtype=torch.bool),
)
