"""Chooses the blocks of a video by the votes of src/video/stages/voting.hpp, which explains them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from blocksieve._abi.header import VIDEO_BLOCK
from blocksieve._backends.torch.common.bits import pack_blocks
from blocksieve._backends.torch.common.tiling import ceil_div, row_slices
from blocksieve._backends.torch.select.ranking import Ranking, is_marked, marked
from blocksieve._backends.torch.video.layout import Layout
from blocksieve._types.tuning import Tuning

BLOCK_QUERIES, BLOCK_KEYS = VIDEO_BLOCK
_LEAST_VOTES = 1e-25
_LEAST_SPREAD = 1e-12
_BEST_OF_ROW = 1e38


class Ballot(NamedTuple):
    """What one head's queries vote on. Keys are in float32, and less their mean."""

    queries: Tensor  # in their order, times the scale
    own_keys: Tensor  # of those queries
    own_places: Tensor  # of those keys
    pooled_keys: Tensor
    biases: Tensor
    spreads: Tensor


def choose_blocks(
    ballot: Ballot, layout: Layout, share: float | Tensor, by_top_p: bool, has_tail: bool, tuning: Tuning
) -> Tensor:
    """The words of one head's mask, [q_blocks, words]."""
    tokens, blocks, device = len(ballot.queries), len(ballot.biases), ballot.queries.device
    rows, rivals, free = ceil_div(tokens, BLOCK_QUERIES), layout.rivals, layout.queries.free
    is_candidate = torch.arange(blocks, device=device) * BLOCK_KEYS < layout.length
    bits = pack_blocks(is_candidate).repeat(rows, 1)
    if rivals.start == rivals.stop:
        return bits
    groups, shares_budget = ceil_div(rows, tuning.group_members), has_tail and not by_top_p
    turns, every_rival = torch.arange(tuning.group_members, device=device), is_candidate[rivals]
    for some in row_slices(groups, tuning.group_members * tuning.most_rounds * tuning.voters * blocks):
        members = torch.arange(some.start, some.stop, device=device)[:, None] + groups * turns
        firsts = members * BLOCK_QUERIES
        votes = (members < rows) & (firsts >= free.start) & ((firsts + BLOCK_QUERIES).clamp(max=tokens) <= free.stop)
        totals = _count_votes(ballot, layout, is_candidate, firsts.clamp(max=tokens - 1), shares_budget, tuning)
        scores = totals.clamp(min=_LEAST_VOTES).log() + 0 * ballot.spreads
        scores = marked(scores / 2 + (ballot.spreads + _LEAST_SPREAD).log() if shares_budget else scores)[..., rivals]
        is_kept = is_candidate.repeat(*members.shape, 1)
        if not shares_budget or layout.queries.moving != free:
            ranking = Ranking(scores[None], every_rival, ~every_rival, share, by_top_p)
            is_kept[..., rivals] = ranking.best(scores[None])[0]
        if shares_budget:
            sharing = votes & (firsts < layout.queries.moving.stop)
            is_kept[..., rivals] = _share_budget(scores, sharing, share).where(sharing[..., None], is_kept[..., rivals])
        bits[members[votes]] = pack_blocks(is_kept[votes])
    return bits


def _count_votes(
    ballot: Ballot, layout: Layout, is_candidate: Tensor, firsts: Tensor, shares_budget: bool, tuning: Tuning
) -> Tensor:
    """[groups, members, blocks], from the members' first places."""
    tokens, firsts, first_padding = len(ballot.queries), firsts[..., None], layout.queries.moving.stop
    power, own_weight = (2, tuning.own_weight) if shares_budget else (1, 1)
    steps = torch.arange(BLOCK_QUERIES, device=firsts.device)
    sizes = (torch.where(firsts < first_padding, first_padding, tokens) - firsts).clamp(max=BLOCK_QUERIES)
    places = firsts + steps.minimum(sizes - 1)
    own_places = ballot.own_places[places]
    own = (ballot.queries[places] * ballot.own_keys[places]).sum(3).masked_fill_(own_places >= layout.length, -math.inf)

    rounds = min(max(tuning.blocks_of_one_round // ceil_div(layout.length, BLOCK_KEYS), 1), tuning.most_rounds)
    voters = (2 * steps[: rounds * tuning.voters] + 1) * sizes // (2 * rounds * tuning.voters)
    scores = ballot.queries[firsts + voters] @ ballot.pooled_keys.mT + ballot.biases
    scores.masked_fill_(~is_candidate | ballot.spreads.isnan(), -math.inf)
    denominators = scores.logsumexp(3).nan_to_num(torch.finfo(torch.float32).max)
    shares = (scores - torch.logaddexp(denominators, own.gather(2, voters))[..., None]).exp()
    totals = shares.nan_to_num(0).clamp(max=1).pow(power).mean(2) * sizes

    own_shares = (own - denominators[..., ::rounds].median(2, keepdim=True).values).sigmoid().nan_to_num(0)
    own_votes = own_weight * own_shares.pow(power) * (steps < sizes)
    # On a GPU, scatter_add would sum in any order.
    own_blocks = own_places // BLOCK_KEYS
    sums = ((own_blocks[..., None] == own_blocks[..., None, :]) * own_votes[..., None, :]).sum(3)
    return totals + torch.zeros_like(totals).scatter_(2, own_blocks, sums)


def _share_budget(scores: Tensor, sharing: Tensor, share: float | Tensor) -> Tensor:
    """Of the rivals' scores, [groups, members, rivals]."""
    is_best = torch.zeros_like(scores, dtype=torch.bool).scatter_(2, scores.argmax(2, keepdim=True), True)
    scores = scores.masked_fill(is_best & ~is_marked(scores), _BEST_OF_ROW).masked_fill(~sharing[..., None], -math.inf)
    members = sharing.sum(1, keepdim=True)
    # Other devices may have no float64.
    exact = torch.float64 if scores.is_cpu or scores.is_cuda else torch.float32
    shares = torch.as_tensor(share, dtype=exact, device=scores.device).nan_to_num(0).clamp(0, 1)
    target = (shares * members * scores.shape[2] + 0.5).floor().long().maximum(members).clamp(min=1)
    cut = scores.flatten(1).sort(1, descending=True).values.gather(1, target - 1)[..., None]
    is_above, is_tied = scores > cut, scores == cut
    kept_ties, ties = target - is_above.sum(2).sum(1, keepdim=True), is_tied.sum(2)
    ends, all_ties = ties.cumsum(1), ties.sum(1, keepdim=True)
    own_ties = kept_ties * ends // all_ties - kept_ties * (ends - ties) // all_ties
    return is_above | (is_tied & (is_tied.cumsum(2) <= own_ties[..., None])) | is_best | is_marked(scores)
