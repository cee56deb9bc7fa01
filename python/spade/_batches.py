"""Groups whose blocks are chosen together, since launching an operator takes longer than running it on one group."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from spade._groups import Group
from spade._uploads import upload

# Of a head. More keep a GPU busy for as long as the launches take, and padding them would only cost time and memory.
_MOST_SCORES = 1 << 19


class Batch(NamedTuple):
    """Its groups have the same block volumes, summaries, threshold and kind of budget."""

    groups: list[Group]
    heads: Tensor  # int64, group after group, on the tokens' device


def form_batches(groups: Iterable[Group], device: torch.device) -> list[Batch]:
    members: dict[Hashable, list[Group]] = {}
    for group in groups:
        members.setdefault(_kind(group), []).append(group)
    heads = [[head for group in alike for head in group.heads] for alike in members.values()]
    uploaded = upload(torch.tensor([head for some in heads for head in some], device="cpu"), device)
    return list(map(Batch, members.values(), uploaded.split_with_sizes(list(map(len, heads)))))


def _kind(group: Group) -> Hashable:
    (_, queries, keys), (inter, threshold, _) = group.scheme, group.budget
    # Every block has some weight in a top-p, so padding a row would move its end.
    if isinstance(inter, float) or queries.tiling.blocks * keys.tiling.blocks > _MOST_SCORES:
        return group.heads[0]
    return inter is None, threshold, *((side.tiling.volume, *side.summaries.items()) for side in (queries, keys))
