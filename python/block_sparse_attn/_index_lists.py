"""Masks as lists of block numbers, each filled up with -1."""

from __future__ import annotations

import torch
from torch import Tensor

import blocksieve as bs


def convert_blockmask_row_reverse(blockmask: Tensor, causal: bool = False) -> Tensor:
    """[..., rows, columns] as int32 lists of each row's set columns, descending. `causal` has no effect."""
    columns = torch.arange(blockmask.shape[-1], dtype=torch.int32, device=blockmask.device)
    return torch.where(blockmask != 0, columns, -1).sort(descending=True).values.contiguous()


def convert_blockmask_col_reverse(blockmask: Tensor, causal: bool = False) -> Tensor:
    """[..., rows, columns] as int32 [..., columns, rows]: each column's set rows, descending."""
    return convert_blockmask_row_reverse(blockmask.mT)


def convert_blockmask(blockmask: Tensor, causal: bool) -> Tensor:
    """[rows, columns] as int32 [columns, rows]: each column's set rows, ascending.

    An entry is 4 * row, plus 1 in the row's first set column, plus 2 in its last.
    """
    if causal:
        raise AssertionError(f"causal is {causal!r}, expected False")
    is_set = blockmask != 0
    rank, rows = is_set.cumsum(1), blockmask.shape[0]
    codes = 4 * torch.arange(rows, device=blockmask.device)[:, None] + (rank == 1) + 2 * (rank == rank[:, -1:])
    lists = codes.masked_fill(~is_set, 4 * rows).T.sort().values
    return lists.masked_fill(lists == 4 * rows, -1).int().contiguous()


def blocks_from_lists(lists: Tensor, block: tuple[int, int]) -> Tensor:
    """The inverse of convert_blockmask_row_reverse, for [batch, planes, rows, columns]."""
    return bs.BlockMask.from_indices(lists, (lists >= 0).sum(3), lists.shape[3], block).to_dense()  # type: ignore[no-any-return]
