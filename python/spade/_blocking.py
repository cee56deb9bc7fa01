"""Puts every head's tokens in the slots of its own scheme and summarises the blocks, in one pass over each tensor."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from blocksieve._api import stages
from spade._groups import CHUNK, Group, Side
from spade._places import Place
from spade._similarity import mean_cosines
from spade._slots import Slots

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
    place: Place


def block_tokens(q: Tensor, k: Tensor, v: Tensor, groups: Sequence[Group], real_tokens: int) -> Blocked:
    """From [1, tokens, heads, dim]. Every head is in one group."""
    # A slot whose token is cut off here counts as empty.
    q, k, v = (tensor[:, :real_tokens].transpose(1, 2) for tensor in (q, k, v))
    queries, keys = [group.scheme.queries for group in groups], [group.scheme.keys for group in groups]
    q_tilings, k_tilings = [side.tiling for side in queries], [side.tiling for side in keys]
    group_of = {head: index for index, group in enumerate(groups) for head in group.heads}
    choices, place = [group_of[head] for head in range(len(group_of))], Place.current(q.device)
    of_queries = Slots(q_tilings, choices, real_tokens, place)
    of_keys = of_queries if k_tilings == q_tilings else Slots(k_tilings, choices, real_tokens, place)
    has_intra = any(group.budget.threshold is not None for group in groups)
    q, q_summaries = _gather(q, of_queries, queries, {"cosines"} if has_intra else set())
    k, k_summaries = _gather(k, of_keys, keys, set())
    v = stages.gather(v, of_keys.order(), CHUNK, ["slots"])["slots"]
    return Blocked(q, k, v, of_queries.order(), of_keys.counts(CHUNK), q_summaries, k_summaries, place)


def _gather(tokens: Tensor, slots: Slots, sides: Sequence[Side], others: set[str]) -> tuple[Tensor, Summaries]:
    """Schemes of a second volume take a second pass, for their summaries alone."""
    wanted: dict[int, set[str]] = {}
    for side in sides:
        wanted.setdefault(side.tiling.volume, set(others)).update(side.summaries.values())
    first = sides[0].tiling.volume
    wanted[first].add("slots")
    summaries = {volume: stages.gather(tokens, slots.order(), volume, names) for volume, names in wanted.items()}
    gathered = summaries[first].pop("slots")
    for volume, found in summaries.items():
        _translate(found, slots, volume, tokens.dtype)
    return gathered, summaries


def _translate(found: dict[str, Tensor], slots: Slots, volume: int, dtype: torch.dtype) -> None:
    """Blocksieve's summaries into SPADE's, whose extremes count the zeros of empty slots."""
    if "maximum" in found:
        found["maximum"].clamp_min_(slots.bounds(volume)[0])
    if "minimum" in found:
        found["minimum"].clamp_max_(slots.bounds(volume)[1])
    if "cosines" in found:
        found["MeanSim"] = mean_cosines(found.pop("cosines"), slots.counts(volume)).to(dtype)
