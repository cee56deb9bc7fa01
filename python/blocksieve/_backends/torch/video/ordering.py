"""The order of a video's tokens, by the method of src/video/stages/ordering.hpp, which explains it, but in floats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from blocksieve._abi.header import VIDEO_BLOCK
from blocksieve._backends.torch.common.tiling import ceil_div
from blocksieve._backends.torch.select.strays import replace_strays
from blocksieve._backends.torch.video.layout import Layout
from blocksieve._types.tuning import Tuning


class Orders(NamedTuple):
    """As in the native Ordering."""

    q_order: Tensor
    k_order: Tensor
    probe: Tensor
    key_mean: Tensor
    offsets: Tensor


def choose_orders(q: Tensor, k: Tensor, layouts: Sequence[Layout], scale: float, tuning: Tuning) -> Orders:
    (batch, heads, _, dim), kv_heads = q.shape, k.shape[1]
    q_order, k_order = (q.new_zeros(tokens.shape[:3], dtype=torch.int32) for tokens in (q, k))
    probe, key_mean = (q.new_zeros((batch, kv_heads, dim), dtype=torch.float32) for _ in range(2))
    offsets = probe.new_zeros((batch, kv_heads, tuning.samples, dim))
    for sequence, (of_queries, of_keys, _) in enumerate(layouts if heads else ()):
        group, turns = heads // kv_heads, torch.arange(tuning.samples, device=q.device)
        queries, keys = (
            x[sequence][:, side.tokens[side.moving.start : side.moving.stop]]
            for x, side in ((q, of_queries), (k, of_keys))
        )
        group_sample = replace_strays(
            torch.unflatten(_sample(queries, tuning), 0, (-1, group))[:, turns % group, turns]
        )
        key_sample = replace_strays(_sample(keys, tuning))
        probe[sequence], key_mean[sequence] = scale * group_sample.mean(1), key_sample.mean(1)
        offsets[sequence] = _drawn_in(scale * group_sample - probe[sequence, :, None], group, tuning)
        sides = (
            (q_order, of_queries, queries, key_sample.repeat_interleave(group, 0)),
            (k_order, of_keys, keys, group_sample),
        )
        for (order, (tokens, _, moving), own, other_sample), block in zip(sides, VIDEO_BLOCK):
            order[sequence] = tokens
            if moving:
                order[sequence, :, moving.start : moving.stop] = tokens[
                    _bisect(_features(own, other_sample, tuning), moving, block, tuning)
                ]
    return Orders(q_order, k_order, probe, key_mean, offsets)


def to_places(tokens: Tensor, order: Tensor) -> Tensor:
    """A new contiguous tensor, with each head's tokens in its order."""
    return tokens.gather(2, order.long()[..., None].expand_as(tokens)).contiguous()


def to_tokens(places: Tensor, order: Tensor, like: Tensor) -> Tensor:
    """The reverse of `to_places`, laid out as `like`."""
    return torch.empty_like(like).scatter_(2, order.long()[..., None].expand_as(places), places)


def _sample(tokens: Tensor, tuning: Tuning) -> Tensor:
    """From [heads, tokens, dim], float32 [heads, samples, dim]; zeros if there is no token."""
    if tokens.shape[1] == 0:
        return tokens.new_zeros((tokens.shape[0], tuning.samples, tokens.shape[2]), dtype=torch.float32)
    parts = torch.arange(tuning.samples, device=tokens.device)
    places = (parts * 65536 + (parts * 40503 + 32768) % 65536) * tokens.shape[1] // (tuning.samples * 65536)
    return tokens[:, places].float().contiguous()


def _drawn_in(offsets: Tensor, group: int, tuning: Tuning) -> Tensor:
    """Each times the native offset_factor."""
    distances = torch.linalg.vector_norm(offsets, dim=2, keepdim=True)
    least = torch.stack([distances[:, head::group].mean(1, keepdim=True) for head in range(min(group, tuning.samples))])
    factors: Tensor = tuning.farthest * least.amin(0) / distances
    return offsets * factors.nan_to_num(1).clamp(max=1)


def _features(tokens: Tensor, other_sample: Tensor, tuning: Tuning) -> Tensor:
    """[heads, tokens, features], always finite."""
    sample, others = replace_strays(_sample(tokens, tuning)), other_sample - other_sample.mean(1, keepdim=True)
    mean = sample.mean(1, keepdim=True)
    rows = (sample[:, :: tuning.samples // tuning.features] - mean) @ others.mT
    least = tuning.least_novelty * torch.linalg.vector_norm(rows, dim=2, keepdim=True).amax(1, keepdim=True)
    for index in range(tuning.features):
        row, later = rows[:, index : index + 1], rows[:, index + 1 :]
        length = torch.linalg.vector_norm(row, dim=2, keepdim=True)
        row.div_(length).masked_fill_(length <= least, 0)
        later -= (later @ row.mT) * row
    basis = (rows @ others).mT
    features = (tokens.contiguous() - mean) @ basis
    peak = ((sample - mean) @ basis).abs().amax((1, 2), keepdim=True)
    largest = tuning.largest_feature / tuning.sample_peak
    return features.div_(peak).nan_to_num_(0).clamp_(-largest, largest)


def _bisect(features: Tensor, moving: range, block: int, tuning: Tuning) -> Tensor:
    """For each moving place, the one that its token comes from.

    All runs of a level are sorted at once, each along its own direction.
    """
    heads, tokens, _ = features.shape
    places = torch.arange(tokens, device=features.device)
    order = places.expand(heads, -1)
    edges = [moving.start // block, ceil_div(moving.stop, block)]
    while middles := [(first + end) // 2 for first, end in zip(edges, edges[1:]) if end - first > 1]:
        bounds = (places.new_tensor(edges) * block - moving.start).clamp(0, tokens)
        sizes = bounds.diff()
        runs = torch.repeat_interleave(sizes, output_size=tokens)
        samples = min(tuning.samples, int(sizes.max()))
        directions = _principal_directions(
            features[:, bounds[:-1, None] + places[:samples] * sizes[:, None] // samples], tuning
        )
        by_rank = (features * directions[:, runs]).sum(2).argsort(dim=1, stable=True)
        moves = by_rank.gather(1, runs[by_rank].argsort(dim=1, stable=True))
        order, features = order.gather(1, moves), features.gather(1, moves[..., None].expand_as(features))
        edges = sorted(edges + middles)
    return order + moving.start


def _principal_directions(samples: Tensor, tuning: Tuning) -> Tensor:
    """From [heads, runs, samples, features], [heads, runs, features]. It starts from the farthest sample."""
    samples = samples - samples.mean(2, keepdim=True)
    direction = samples.take_along_dim(samples.square().sum(3, keepdim=True).argmax(2, keepdim=True), 2)
    for _ in range(tuning.power_steps):
        direction = normalize(direction @ samples.mT @ samples, dim=3)
    return direction[:, :, 0]
