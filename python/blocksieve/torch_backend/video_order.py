"""The order of a video's tokens, by the method of src/select/ordering.hpp, which explains it, but in floats."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn.functional import normalize

from blocksieve._video_options import BLOCK
from blocksieve.torch_backend.strays import replace_strays
from blocksieve.torch_backend.tiling import ceil_div

_SAMPLES = 256
_FEATURES = 32
_POWER_STEPS = 4
_LEAST_NOVELTY = 1e-3
_LARGEST_FEATURE = 1.27  # of the largest in the sample


def choose_orders(
    q: Tensor, k: Tensor, grid: range, key_lengths: Tensor | None, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    """(q_order, k_order, probe). Waits for the lengths."""
    batch, heads, tokens, dim = q.shape
    places = torch.arange(tokens, dtype=torch.int32, device=q.device)
    q_order, k_order = places.repeat(batch, heads, 1), places.repeat(batch, k.shape[1], 1)
    probe = q.new_zeros((batch, k.shape[1], dim), dtype=torch.float32)
    for sequence, length in enumerate([tokens] * batch if key_lengths is None else key_lengths.tolist()):
        moving = slice(grid.start, min(grid.stop, length))
        if moving.start >= moving.stop or heads == 0:
            continue
        queries, keys, group = q[sequence, :, moving], k[sequence, :, moving], heads // k.shape[1]
        turns = torch.arange(_SAMPLES, device=q.device)
        group_sample = torch.unflatten(_sample(queries), 0, (-1, group))[:, turns % group, turns]
        group_sample = replace_strays(group_sample)
        probe[sequence] = scale * group_sample.mean(1)
        query_features = _features(queries, replace_strays(_sample(keys)).repeat_interleave(group, 0))
        q_order[sequence, :, moving] = _bisect(query_features, moving, BLOCK[0])
        k_order[sequence, :, moving] = _bisect(_features(keys, group_sample), moving, BLOCK[1])
    return q_order, k_order, probe


def to_places(tokens: Tensor, order: Tensor) -> Tensor:
    """A new contiguous tensor, with each head's tokens in its order."""
    return tokens.gather(2, order.long()[..., None].expand_as(tokens)).contiguous()


def to_tokens(places: Tensor, order: Tensor, like: Tensor) -> Tensor:
    """The reverse of `to_places`, laid out as `like`."""
    return torch.empty_like(like).scatter_(2, order.long()[..., None].expand_as(places), places)


def _sample(tokens: Tensor) -> Tensor:
    """From [heads, tokens, dim], float32 [heads, samples, dim]."""
    parts = torch.arange(_SAMPLES, device=tokens.device)
    places = (parts * 65536 + (parts * 40503 + 32768) % 65536) * tokens.shape[1] // (_SAMPLES * 65536)
    return tokens[:, places].float().contiguous()


def _features(tokens: Tensor, other_sample: Tensor) -> Tensor:
    """[heads, tokens, features], always finite."""
    sample, others = replace_strays(_sample(tokens)), other_sample - other_sample.mean(1, keepdim=True)
    mean = sample.mean(1, keepdim=True)
    rows = (sample[:, :: _SAMPLES // _FEATURES] - mean) @ others.mT
    least = _LEAST_NOVELTY * torch.linalg.vector_norm(rows, dim=2, keepdim=True).amax(1, keepdim=True)
    for index in range(_FEATURES):
        row, later = rows[:, index : index + 1], rows[:, index + 1 :]
        length = torch.linalg.vector_norm(row, dim=2, keepdim=True)
        row.div_(length).masked_fill_(length <= least, 0)
        later -= (later @ row.mT) * row
    basis = (rows @ others).mT
    features = (tokens.contiguous() - mean) @ basis
    peak = ((sample - mean) @ basis).abs().amax((1, 2), keepdim=True)
    return features.div_(peak).nan_to_num_(0).clamp_(-_LARGEST_FEATURE, _LARGEST_FEATURE)


def _bisect(features: Tensor, moving: slice, block: int) -> Tensor:
    """The token at each moving place. All runs of a level are sorted at once, each along its own direction."""
    heads, tokens, _ = features.shape
    places = torch.arange(tokens, device=features.device)
    order = places.expand(heads, -1)
    edges = [moving.start // block, ceil_div(moving.stop, block)]
    while middles := [(first + end) // 2 for first, end in zip(edges, edges[1:]) if end - first > 1]:
        bounds = (places.new_tensor(edges) * block - moving.start).clamp(0, tokens)
        sizes = bounds.diff()
        runs = torch.repeat_interleave(sizes, output_size=tokens)
        samples = min(_SAMPLES, int(sizes.max()))
        directions = _principal_directions(
            features[:, bounds[:-1, None] + places[:samples] * sizes[:, None] // samples]
        )
        by_rank = (features * directions[:, runs]).sum(2).argsort(dim=1, stable=True)
        moves = by_rank.gather(1, runs[by_rank].argsort(dim=1, stable=True))
        order, features = order.gather(1, moves), features.gather(1, moves[..., None].expand_as(features))
        edges = sorted(edges + middles)
    return order + int(moving.start)


def _principal_directions(samples: Tensor) -> Tensor:
    """From [heads, runs, samples, features], [heads, runs, features]. It starts from the farthest sample."""
    samples = samples - samples.mean(2, keepdim=True)
    direction = samples.take_along_dim(samples.square().sum(3, keepdim=True).argmax(2, keepdim=True), 2)
    for _ in range(_POWER_STEPS):
        direction = normalize(direction @ samples.mT @ samples, dim=3)
    return direction[:, :, 0]
