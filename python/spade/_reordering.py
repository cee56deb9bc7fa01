"""Some heads' tokens in blocks as SPADE lays them out: each at its place in the 3D block, with gaps for the padding.

The engine packs its blocks instead. This serves the entry points whose callers see the slots.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from blocksieve._api import stages
from spade._tiling import Tiling, block_counts, real_slots, slot_table
from spade._uploads import upload


class Reordered(NamedTuple):
    results: dict[str, Tensor]  # of Blocksieve's gather
    counts: Tensor  # int32 [blocks]: the real tokens of each
    order: Tensor  # int32 [slots]


def checked_heads(head_ids: Sequence[int] | Tensor, name: str, tokens: Tensor) -> Tensor:
    """As an index into [batch, tokens, heads, dim]. Waits for a tensor's device."""
    heads = head_ids.tolist() if isinstance(head_ids, Tensor) else list(head_ids)
    if not heads or not all(head in range(tokens.shape[2]) for head in heads):
        raise ValueError(f"{name} is {heads}, expected one or more heads from 0 to {tokens.shape[2] - 1}")
    return upload(torch.tensor(heads, dtype=torch.int64, device="cpu"), tokens.device)


def check_tokens(tokens: Tensor, name: str, tiling: Tiling) -> None:
    if tokens.dim() != 4 or tokens.shape[1] != tiling.tokens:
        raise ValueError(f"{name} has shape {list(tokens.shape)}, expected [batch, {tiling.tokens}, heads, dim]")


def check_block_counts(counts: Sequence[int], name: str, tiling: Tiling) -> None:
    if list(counts) != (wanted := block_counts(tiling.grid, tiling.block)):
        raise ValueError(f"{name} is {counts!r}, expected {wanted}")


def reorder(tokens: Tensor, heads: Tensor, tiling: Tiling, real_tokens: int, wanted: Collection[str]) -> Reordered:
    """From [batch, tokens, heads, dim]. Tokens from `real_tokens` on count as padding."""
    order = slot_table(tiling).flatten().to(tokens.device)
    chosen = tokens[:, :real_tokens].index_select(2, heads).transpose(1, 2)
    results = stages.gather(chosen, order[None, None], tiling.volume, wanted)
    return Reordered(results, real_slots(order, real_tokens, tiling.volume), order)
