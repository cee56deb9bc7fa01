"""The tail's terms of second order, by the method of src/video/stages/moments.hpp, which explains it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from blocksieve._backends.torch.video.layout import Layout
from blocksieve._backends.torch.video.pooling import BLOCK_KEYS, Pooling
from blocksieve._types.tuning import Tuning

_LARGEST_SLOPE = 65504


class Moments(NamedTuple):
    """As in a VideoChoice."""

    variances: Tensor
    slope: Tensor
    reach: Tensor


def find_moments(
    k: Tensor, v: Tensor, pooling: Pooling, probe: Tensor, offsets: Tensor, layouts: Sequence[Layout], tuning: Tuning
) -> tuple[Moments, Tensor]:
    """From k and v in their order. Also gives each block's spread, which is NaN if a token is not finite."""
    batch, heads, _, dim = k.shape
    values = pooling.pool(v)
    spreads = pooling.spreads(offsets.square().mean(2)).nan_to_num(1e30, 1e30) + (0 * pooling.keys + 0 * values).sum(3)
    moments = Moments(torch.empty_like(spreads), k.new_empty(batch, heads, dim, dim), spreads.new_empty(batch, heads))
    for sequence, layout in enumerate(layouts):
        blocks = torch.arange(layout.rivals.start, layout.rivals.stop, device=k.device)
        blocks = blocks[:: max(len(blocks) // tuning.enough_blocks, 1)]
        turns = torch.arange(len(blocks) * tuning.sampled_keys, device=k.device).view(-1, tuning.sampled_keys)
        places = blocks[:, None] * BLOCK_KEYS + turns % tuning.sampled_keys * (BLOCK_KEYS // tuning.sampled_keys)
        dk, dv = (
            tokens[sequence][:, places] - pooled[sequence][:, blocks, None]
            for tokens, pooled in ((k, pooling.keys), (v, values))
        )
        entropy, spread = (of_blocks[sequence][:, blocks, None] for of_blocks in (pooling.bias, spreads))
        weights = ((dk * probe[sequence, :, None, None]).sum(3) - entropy).clamp(max=0).exp()
        weights *= BLOCK_KEYS / tuning.sampled_keys

        scores = (dk * offsets[sequence][:, turns % offsets.shape[2]]).sum(3)
        full, by_channel = (
            (x / (spread + tuning.slight_spread)).sum((1, 2)) for x in (weights * scores.square(), spread)
        )
        gain = ((full + 1) / (by_channel + 1)).nan_to_num(0).clamp(0.25, 4)
        halves = (gain[:, None] * spreads[sequence] / 2).nan_to_num(0)
        moments.variances[sequence] = 1 / (1 / halves + 1 / math.log(BLOCK_KEYS))

        reach = ((weights * dv.square().sum(3)).sum((1, 2)) / weights.sum((1, 2))).sqrt().nan_to_num(0, 0)
        dv *= (weights * (1 + spread / tuning.wide_spread).rsqrt() / (len(blocks) * reach[:, None, None]))[..., None]
        is_odd = (turns // (tuning.sampled_keys * tuning.step_blocks) % 2)[..., None]
        even, odd = (dk.flatten(1, 2).mT @ (dv * half).flatten(1, 2) for half in (1 - is_odd, is_odd))
        credence = (4 * (even * odd).sum((1, 2)) / (even + odd).square().sum((1, 2))).clamp(0, 1)
        slope = (credence[:, None, None] * (even + odd)).nan_to_num(0, 0, 0)
        moments.slope[sequence], moments.reach[sequence] = slope.clamp(-_LARGEST_SLOPE, _LARGEST_SLOPE), reach
    return moments, spreads
