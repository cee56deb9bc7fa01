"""Puts every head's tokens in the slots of its own scheme and summarises the blocks, in one pass over each tensor."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from blocksieve._api import stages
from spade._groups import CHUNK, Group, Side
from spade._similarity import mean_cosines
from spade._tiling import EMPTY, Tiling, ceil_div, packed_order, real_slots

Summaries = dict[int, dict[str, Tensor]]  # by block volume and by name; each holds all heads


class Blocked(NamedTuple):
    """Tensors are [1, heads, slots, ...]. Empty slots fill a head up to the size of the largest scheme."""

    q: Tensor
    k: Tensor
    v: Tensor
    q_order: Tensor
    chunk_lengths: Tensor
    q_summaries: Summaries
    k_summaries: Summaries


def block_tokens(q: Tensor, k: Tensor, v: Tensor, groups: Sequence[Group], real_tokens: int) -> Blocked:
    """From [1, tokens, heads, dim]. Every head is in one group."""
    # A slot whose token is cut off here counts as empty.
    q, k, v = (tensor[:, :real_tokens].transpose(1, 2) for tensor in (q, k, v))
    queries, keys = [group.scheme.queries for group in groups], [group.scheme.keys for group in groups]
    q_tilings, k_tilings = [side.tiling for side in queries], [side.tiling for side in keys]
    q_order = _order(groups, q_tilings, q)
    k_order = q_order if k_tilings == q_tilings else _order(groups, k_tilings, k)
    has_intra = any(group.budget.threshold is not None for group in groups)
    q_slots, q_summaries = _gather(q, q_order, queries, {"cosines"} if has_intra else set())
    k_slots, k_summaries = _gather(k, k_order, keys, set())
    v_slots = stages.gather(v, k_order, CHUNK, ["slots"])["slots"]
    chunk_lengths = real_slots(k_order, real_tokens, CHUNK)
    return Blocked(q_slots, k_slots, v_slots, q_order, chunk_lengths, q_summaries, k_summaries)


def summary_of(summaries: Summaries, name: str, side: Side, heads: Tensor) -> Tensor:
    """A group's part: [1, heads, blocks, ...]."""
    return summaries[side.tiling.volume][name][:, :, : side.tiling.blocks].index_select(1, heads)


def _order(groups: Sequence[Group], tilings: Sequence[Tiling], tokens: Tensor) -> Tensor:
    tables = [packed_order(tiling, tokens.device) for tiling in tilings]
    unit = math.lcm(*(tiling.volume for tiling in tilings))
    order = tables[0].new_full((tokens.shape[1], ceil_div(max(map(len, tables)), unit) * unit), EMPTY)
    for group, table in zip(groups, tables):
        order[:, : len(table)].index_copy_(0, group.heads, table.expand(len(group.heads), -1))
    return order[None]


def _gather(tokens: Tensor, order: Tensor, sides: Sequence[Side], others: set[str]) -> tuple[Tensor, Summaries]:
    """Schemes of a second volume take a second pass, for their summaries alone."""
    wanted: dict[int, set[str]] = {side.tiling.volume: set(others) for side in sides}
    for side in sides:
        wanted[side.tiling.volume].update(side.summaries.values())
    first = sides[0].tiling.volume
    wanted[first].add("slots")
    summaries = {volume: stages.gather(tokens, order, volume, names) for volume, names in wanted.items()}
    slots = summaries[first].pop("slots")
    for volume, found in summaries.items():
        _translate(found, real_slots(order, tokens.shape[2], volume), volume, tokens.dtype)
    return slots, summaries


def _translate(found: dict[str, Tensor], counts: Tensor, volume: int, dtype: torch.dtype) -> None:
    """Blocksieve's summaries into SPADE's, whose extremes count the zeros of empty slots."""
    is_full = (counts == volume)[..., None]
    if "maximum" in found:
        found["maximum"] = torch.where(is_full, found["maximum"], found["maximum"].clamp(min=0))
    if "minimum" in found:
        found["minimum"] = torch.where(is_full, found["minimum"], found["minimum"].clamp(max=0))
    if "cosines" in found:
        found["MeanSim"] = mean_cosines(found.pop("cosines"), counts).to(dtype)
