"""Which blocks a batch's heads attend to: the best by the user's scores, a sink, a band, and the text.

These are joined as words, with a bit for each block, which is an eighth of the work that bools would be.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

import blocksieve as bs
from blocksieve._api import stages
from spade._batches import Batch
from spade._blocking import Blocked
from spade._fixed import Size, corner_words, kept_words, padded_words
from spade._groups import Group
from spade._scores import estimate_scores


def choose_blocks(blocked: Blocked, batch: Batch, real_tokens: int) -> bs.BlockMask:
    """[1, the batch's heads, query blocks, key blocks]. Blocks past the end of a head's own scheme are off."""
    groups, place = batch.groups, blocked.place
    tilings = [(group.scheme.queries.tiling, group.scheme.keys.tiling) for group in groups]
    size = _largest((queries.blocks, keys.blocks) for queries, keys in tilings)
    block, (inter, threshold, _) = (tilings[0][0].volume, tilings[0][1].volume), groups[0].budget
    # Text blocks with no real token do not compete.
    ranked = [(queries.blocks_up_to(real_tokens), keys.blocks_up_to(real_tokens)) for queries, keys in tilings]
    words = None if inter is None else _best_words(_joined_scores(blocked, batch, ranked), groups)
    if words is None:
        words = blocked.q.new_zeros(stages.words_shape((1, len(batch.heads), *size)), dtype=torch.int32)
    else:
        words = padded_words(words, size)
        if len(set(ranked)) > 1:
            words.bitwise_and_(_by_head([corner_words(own, size, place) for own in ranked], groups))
    if threshold is not None:
        similarities = blocked.q_summaries[block[0]]["MeanSim"][:, :, : size[0]].index_select(1, batch.heads)
        words.masked_fill_((similarities.float() > threshold)[..., None], 0)
    words.bitwise_or_(_by_head([kept_words(group, real_tokens, size, place) for group in groups], groups))
    return stages.mask_of(words, size[1], block)


def _largest(sizes: Iterable[Size]) -> Size:
    rows, columns = zip(*sizes)
    return max(rows), max(columns)


def _by_head(words: Sequence[Tensor], groups: Sequence[Group]) -> Tensor:
    """From each group's [1, heads or 1, ...], what broadcasts to the heads of all."""
    if len(groups) == 1:
        return words[0]
    return torch.cat([own for own, group in zip(words, groups) for _ in range(len(group.heads) // own.shape[1])], 1)


def _joined_scores(blocked: Blocked, batch: Batch, ranked: Sequence[Size]) -> Tensor:
    """float32. The padding ranks below even the lowest score, because a tie goes to the lower index."""
    scores = (_corner(own, size) for own, size in zip(estimate_scores(blocked, batch.groups), ranked))
    if len(ranked) == 1:
        return next(scores).float()
    joined = blocked.q.new_full((1, len(batch.heads), *_largest(ranked)), -math.inf, dtype=torch.float32)
    parts = joined.split_with_sizes([len(group.heads) for group in batch.groups], 1)
    for part, size, own in zip(parts, ranked, scores):
        _corner(part, size).copy_(own.detach() if own.requires_grad else own)
    return joined


def _corner(scores: Tensor, size: Size) -> Tensor:
    return scores if scores.shape[2:] == size else scores[..., : size[0], : size[1]]


def _best_words(scores: Tensor, groups: Sequence[Group]) -> Tensor | None:
    """Blocksieve takes a count as a share of the row, and keeps at least one block."""
    columns = scores.shape[3]
    budget = _joined_budget(groups, columns, scores.device)
    words: Tensor | None = None
    if isinstance(budget, Tensor):
        ranked = stages.rank(scores, (budget.float() / columns).clamp_(1 / columns, 1))
        words = stages.words_of(ranked).masked_fill_((budget <= 0)[:, None, None], 0)
    elif isinstance(budget, float):
        words = stages.words_of(stages.rank(scores, budget, by_top_p=True))
    elif budget:
        words = stages.words_of(stages.rank(scores, min(budget / columns, 1)))
    return words


def _joined_budget(groups: Sequence[Group], columns: int, device: torch.device) -> int | float | Tensor | None:
    """The one that all groups have, or else a count for each head."""
    budgets = [group.budget.inter for group in groups]
    if len(groups) == 1 or (all(isinstance(budget, int) for budget in budgets) and len(set(budgets)) == 1):
        return budgets[0]
    return torch.cat([_counts(group, columns, device) for group in groups])


def _counts(group: Group, columns: int, device: torch.device) -> Tensor:
    if isinstance(inter := group.budget.inter, Tensor):
        return inter
    return torch.full((len(group.heads),), min(inter or 0, columns), dtype=torch.int32, device=device)
