"""The interface of SPADE's extension spade_utils, on any device. Masks are bool [batch, heads, rows, columns]."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from spade._fixed import band_blocks
from spade._reordering import check_block_counts, check_tokens
from spade._similarity import similarities
from spade._tiling import Tiling

__all__ = ["cossim", "mask_to_bsr", "scatter_mask", "static_sink_diag_set"]

_MASK_AXES = ("batch", "heads", "rows", "columns")


def cossim(
    k: Tensor, seqlen3d: Sequence[int], block_shape: Sequence[int], num_blocks_on_axis: Sequence[int], text_length: int
) -> Tensor:
    """From [batch, tokens, heads, dim], float32 [batch, heads]: the mean cosine of video tokens that share a block."""
    tiling = Tiling.of(seqlen3d, block_shape, text_length)
    check_tokens(k, "k", tiling)
    check_block_counts(num_blocks_on_axis, "num_blocks_on_axis", tiling)
    return similarities(k.transpose(1, 2), [tiling])[..., 0]


def scatter_mask(mask: Tensor, index: Tensor, topk_size: Tensor) -> Tensor:
    """Sets the columns that the first topk_size[batch, head] entries of each row of `index` name, if they exist."""
    _check(mask, "mask", torch.bool, _MASK_AXES, mask)
    _check(index, "index", torch.int32, (*mask.shape[:3], "entries"), mask)
    _check(topk_size, "topk_size", torch.int32, mask.shape[:2], mask)
    columns = mask.shape[3]
    is_unused = torch.arange(index.shape[3], device=mask.device) >= topk_size[..., None, None]
    places = index.masked_fill(is_unused | (index < 0) | (index >= columns), columns).long()
    return mask.logical_or_(mask.new_zeros((*mask.shape[:3], columns + 1)).scatter_(3, places, True)[..., :columns])


def static_sink_diag_set(mask: Tensor, diag_mask_width: int | Tensor, sink_mask_width: int | Tensor) -> Tensor:
    """Sets a band about the diagonal, and the first columns. A tensor of widths is [batch, heads].

    The band's widths are always a tensor. SPADE passes an integer sink both after them and before them.
    """
    if not isinstance(diag_mask_width, Tensor):
        if not isinstance(sink_mask_width, Tensor):
            raise TypeError(f"diag_mask_width is {diag_mask_width!r}, expected a tensor of torch.int32")
        return static_sink_diag_set(mask, sink_mask_width, diag_mask_width)
    _check(mask, "mask", torch.bool, _MASK_AXES, mask)
    _check(diag_mask_width, "diag_mask_width", torch.int32, mask.shape[:2], mask)
    if isinstance(sink_mask_width, Tensor):
        _check(sink_mask_width, "sink_mask_width", torch.int32, mask.shape[:2], mask)
        sink_mask_width = sink_mask_width[..., None, None]
    mask |= torch.arange(mask.shape[3], device=mask.device) < sink_mask_width
    return mask.logical_or_(band_blocks(mask, diag_mask_width))


def mask_to_bsr(sparse_mask: Tensor, bsr: Tensor, num_blocks: Tensor) -> None:
    """Writes each row's columns that are on, ascending, to the start of its row of `bsr`, and their count."""
    _check(sparse_mask, "sparse_mask", torch.bool, _MASK_AXES, sparse_mask)
    _check(bsr, "bsr", torch.int32, sparse_mask.shape, sparse_mask)
    _check(num_blocks, "num_blocks", torch.int32, sparse_mask.shape[:3], sparse_mask)
    is_off, columns = (~sparse_mask).byte().sort(dim=3, stable=True)
    bsr.copy_(torch.where(is_off.bool(), bsr, columns.int()))
    num_blocks.copy_(sparse_mask.sum(3, dtype=torch.int32))


def _check(tensor: Tensor, name: str, dtype: torch.dtype, shape: Sequence[int | str], mask: Tensor) -> None:
    """An axis that is given by its name may have any size."""
    if not isinstance(tensor, Tensor) or tensor.dtype != dtype:
        raise TypeError(f"{name} is {getattr(tensor, 'dtype', type(tensor).__name__)}, expected a tensor of {dtype}")
    sizes = zip(tensor.shape, shape)
    if tensor.dim() != len(shape) or any(isinstance(wanted, int) and size != wanted for size, wanted in sizes):
        raise ValueError(f"{name} has shape {list(tensor.shape)}, expected [{', '.join(map(str, shape))}]")
    if tensor.device != mask.device:
        raise ValueError(f"{name} is on {tensor.device}, expected {mask.device} like the mask")
