"""Copies some heads of [batch, tokens, heads, dim] into blocks, and back.

Blocks are [batch, heads, blocks, slots, dim] for BNSH, and [batch, blocks, slots, heads, dim] for BSNH.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from blocksieve._api import stages
from spade._groups import check_real_tokens
from spade._reordering import check_block_counts, check_tokens, checked_heads, reorder
from spade._tiling import EMPTY, Tiling, slot_table

_HEADS_FIRST = 0, 3, 1, 2, 4


def ReorderTensorBNSH(
    blocked: Tensor,
    tokens: Tensor,
    head_ids: Tensor,
    pad_value: float,
    grid: Sequence[int],
    block: Sequence[int],
    block_counts: Sequence[int],
    real_tokens: int | None = None,
) -> None:
    heads, tiling = _checked(blocked, tokens, head_ids, grid, block, block_counts)
    real_tokens = tiling.tokens if real_tokens is None else real_tokens
    check_real_tokens(real_tokens, "real_tokens", tiling)
    results, _, order = reorder(tokens, heads, tiling, real_tokens, ["slots"])
    is_padding = (order == EMPTY) | (order >= real_tokens)
    blocked.copy_(results["slots"].masked_fill_(is_padding[:, None], pad_value).view(blocked.shape))


def ReorderBackTensorBNSH(
    tokens: Tensor,
    blocked: Tensor,
    head_ids: Tensor,
    grid: Sequence[int],
    block: Sequence[int],
    block_counts: Sequence[int],
) -> None:
    heads, tiling = _checked(blocked, tokens, head_ids, grid, block, block_counts)
    chosen = blocked.new_empty((len(tokens), len(heads), tiling.tokens, tokens.shape[3]))
    stages.scatter(blocked.flatten(2, 3), slot_table(tiling).view(1, 1, -1).to(tokens.device), chosen)
    tokens[:, :, heads] = chosen.transpose(1, 2).to(tokens.dtype)


def ReorderTensorBSNH(blocked: Tensor, *others: Any) -> None:
    ReorderTensorBNSH(blocked.permute(_HEADS_FIRST), *others)


def ReorderBackTensorBSNH(tokens: Tensor, blocked: Tensor, *others: Any) -> None:
    ReorderBackTensorBNSH(tokens, blocked.permute(_HEADS_FIRST), *others)


# Whatever follows the grid is text.
ReorderTensorTextBNSH, ReorderBackTensorTextBNSH = ReorderTensorBNSH, ReorderBackTensorBNSH
ReorderTensorTextBSNH, ReorderBackTensorTextBSNH = ReorderTensorBSNH, ReorderBackTensorBSNH


def _checked(
    blocked: Tensor, tokens: Tensor, head_ids: Tensor, grid: Sequence[int], block: Sequence[int], counts: Sequence[int]
) -> tuple[Tensor, Tiling]:
    tiling = Tiling.of(grid, block, max(tokens.shape[1] - math.prod(grid), 0))
    check_tokens(tokens, "tokens", tiling)
    check_block_counts(counts, "block_counts", tiling)
    heads = checked_heads(head_ids, "head_ids", tokens)
    if list(blocked.shape) != (wanted := [len(tokens), len(heads), tiling.blocks, tiling.volume, tokens.shape[3]]):
        raise ValueError(f"blocked has shape {list(blocked.shape)} with its heads first, expected {wanted}")
    return heads, tiling
