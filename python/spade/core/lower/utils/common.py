"""Helpers for masks [batch, heads, query blocks, key blocks]."""

from __future__ import annotations

import torch
from torch import Tensor

from spade._fixed import band_blocks
from spade_utils import mask_to_bsr


def StaticMaskSet(attn_scores: Tensor, val: float, sink_mask_width: int = 4, diag_mask_width: int = 4) -> None:
    """Writes `val` to the sink and the band."""
    if not isinstance(diag_mask_width, int):
        raise ValueError(f"diag_mask_width is {diag_mask_width!r}, expected an integer")
    attn_scores.masked_fill_(band_blocks(attn_scores, diag_mask_width), val)
    attn_scores[..., : max(sink_mask_width, 0)] = val


def Mask2BSRCUDA(sparse_mask: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's columns that are on, ascending and padded with -1; and how many they are."""
    indices = sparse_mask.new_full(sparse_mask.shape, -1, dtype=torch.int32)
    counts = indices.new_empty(sparse_mask.shape[:3])
    mask_to_bsr(sparse_mask, indices, counts)
    return indices, counts


Mask2BSRTriton = Mask2BSRCUDA
