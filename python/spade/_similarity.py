"""How alike the tokens that share a block are. A head takes the scheme that makes its queries most alike."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from blocksieve._api import stages
from spade._places import CACHED_TABLES, Place
from spade._tiling import EMPTY, Tiling, real_slots, slot_table

_PAIRS_FLOOR = 1e-8


def choose_schemes(q: Tensor, tilings: Sequence[Tiling], length: Tensor | None) -> tuple[list[int], Tensor, int]:
    """Each head's best tiling, the first among equals; its similarity; and int32 `length` [1], or else q's.

    All three come to the host in one transfer, which is a sparse call's only wait for the device.
    """
    best, winners = similarities(q, tilings)[0].max(1)
    heads = len(best)
    values = torch.cat([winners.int(), best.view(torch.int32), *([] if length is None else [length])]).cpu()
    real_tokens = q.shape[2] if length is None else int(values[-1])
    return values[:heads].tolist(), values[heads : 2 * heads].view(torch.float32), real_tokens


def similarities(tokens: Tensor, tilings: Sequence[Tiling]) -> Tensor:
    """From [batch, heads, tokens, dim], float32 [batch, heads, tilings]: the mean cosine within the video's blocks."""
    found: dict[Tiling, Tensor] = {}
    for volume in {tiling.volume for tiling in tilings}:
        # One launch serves them all, and a tiling that is given twice gets the same bits twice.
        alike = tuple(dict.fromkeys(tiling for tiling in tilings if tiling.volume == volume))
        order, pairs = _joined_orders(alike, Place.current(tokens.device))
        cosines = stages.gather(tokens, order, volume, ["cosines"])["cosines"]
        means: Tensor = cosines.unflatten(2, (len(alike), -1)).sum(3) / pairs
        if len(alike) == len(tilings):
            return means
        found.update(zip(alike, means.unbind(2)))
    return torch.stack([found[tiling] for tiling in tilings], 2)


def mean_cosines(cosines: Tensor, counts: Tensor) -> Tensor:
    """SPADE's MeanSim, from each block's sum of cosines and number of tokens."""
    return (cosines / (counts * (counts - 1))).masked_fill_(counts < 2, 0)


@lru_cache(CACHED_TABLES)
def _joined_orders(tilings: tuple[Tiling, ...], place: Place) -> tuple[Tensor, Tensor]:
    """The video's slots under each tiling, padded alike and end to end; and each one's number of pairs in a block."""
    tables = [slot_table(tiling._replace(text=0)).flatten() for tiling in tilings]
    orders = pad_sequence(tables, batch_first=True, padding_value=EMPTY)
    counts = real_slots(orders, max(tiling.tokens for tiling in tilings), tilings[0].volume).long()
    pairs = (counts * (counts - 1)).sum(1).float() + _PAIRS_FLOOR
    return orders.view(1, 1, -1).to(place.device), pairs.to(place.device)
