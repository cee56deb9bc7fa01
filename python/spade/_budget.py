"""What a policy returns for a group of heads, checked."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spade._config import SparseHeadConfig
from spade._uploads import upload

_INTRA_OFF = 0.99  # and any threshold above it


class Budget(NamedTuple):
    """A tensor is int32 [heads], on the heads' device."""

    inter: int | float | Tensor | None  # blocks to keep in a row; a float is a top-p; None: no scores are made
    threshold: float | None  # of MeanSim, above which a row is cleared; None: no row is
    band: int | Tensor


def checked_budget(
    config: SparseHeadConfig, heads: int, device: torch.device, inter_top_val: Any, intra_top_val: Any, diag_width: Any
) -> Budget:
    inter: int | float | Tensor | None = None
    if config.inter_select_mode == "topk":
        is_tensor = isinstance(inter_top_val, Tensor)
        inter = _per_head(inter_top_val, "inter_top_val", heads, device) if is_tensor else _top_k(inter_top_val)
    elif config.inter_select_mode is not None:
        inter = _top_p(inter_top_val)
    if not isinstance(diag_width, (numbers.Integral, Tensor)):
        raise TypeError(f"diag_width is {diag_width!r}, expected an integer, or a tensor with one for each head")
    band = _per_head(diag_width, "diag_width", heads, device) if isinstance(diag_width, Tensor) else int(diag_width)
    return Budget(inter, _threshold(intra_top_val, config.intra_select_mode), band)


def _per_head(values: Tensor, name: str, heads: int, device: torch.device) -> Tensor:
    if values.shape not in ((heads,), (1, heads)):
        raise ValueError(
            f"{name} has shape {list(values.shape)}, expected [{heads}] or [1, {heads}]: one for each head"
        )
    return upload(values.reshape(heads), device, torch.int32)


def _top_k(value: Any) -> int:
    if not (isinstance(value, numbers.Integral) or (isinstance(value, numbers.Real) and 1 < float(value) < torch.inf)):
        raise TypeError(f"inter_top_val is {value!r}, expected an integer, a float above 1 or a tensor for 'topk'")
    count = int(float(value))
    if count < 0:
        raise ValueError(f"inter_top_val is {value}, expected 0 or more")
    return count


def _top_p(value: Any) -> float:
    if not isinstance(value, float):
        raise TypeError(f"inter_top_val is {value!r}, expected a float for a top-p")
    if not 0 < value < 1:
        raise ValueError(f"inter_top_val is {value}, expected more than 0 and less than 1 for a top-p")
    return value


def _threshold(value: Any, mode: str | None) -> float | None:
    if not isinstance(value, numbers.Real):
        raise TypeError(f"intra_top_val is {value!r}, expected a number")
    if mode is None or float(value) >= _INTRA_OFF or (mode == "topk" and value == 0):
        return None
    if mode == "topk":
        raise ValueError(f"intra_top_val is {value}, expected 0 or at least {_INTRA_OFF} for 'topk': both mean off")
    return float(value)
