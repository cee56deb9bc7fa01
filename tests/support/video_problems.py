"""Inputs for video_attention, and one call of a back end checked against the reference."""

from __future__ import annotations

import math

import torch

import blocksieve as bs
from formulas.video import assert_accurate, assert_accurate_gradients, assert_lawful
from support.problems import random_values, soil_free_memory

GRID = 3, 13, 17  # 663 tokens: 6 blocks of queries and 11 of keys, the last of each short


def clustered_qkv(device, dtype=torch.bfloat16, *, tokens=663, batch=1, heads=2, kv_heads=None, dim=64):
    """Each token is near one of four centres, at random. Queries have a mean, so keys are pooled unevenly."""
    kv_heads = heads if kv_heads is None else kv_heads
    kinds = torch.randint(4, (tokens,))
    keys, values = (torch.randn(batch, kv_heads, 4, dim)[:, :, kinds] for _ in range(2))
    centres = 0.4 * (keys.repeat_interleave(heads // kv_heads, 1) + torch.randn(dim)), 0.4 * keys, values
    return [(centre + torch.randn(centre.shape)).to(dtype).to(device) for centre in centres]


def correlated_qkv(device, dtype=torch.bfloat16, **sizes):
    """As in a trained model, a value depends on its key, and keys vary most along a few directions."""
    q, k, v = clustered_qkv("cpu", torch.float32, **sizes)
    dim = q.shape[3]
    directions = torch.randn(8, dim) / 8**0.5
    q, k = (0.7 * x + 0.5 * torch.randn(*x.shape[:3], 8) @ directions for x in (q, k))
    return [x.to(dtype).to(device) for x in (q, k, 0.5 * v + k @ torch.randn(dim, dim) / dim**0.5)]


def tokens_of(grid, text=0):
    return math.prod(grid) + text


def check_video(backend, q, k, v, grid=GRID, density=0.3, *, rows=None, **options):
    """Runs the back end, holds the choice to its rules and out to the accuracy rule, and gives both."""
    soil_free_memory(q)
    density = None if "top_p" in options else density
    out, choice = bs.video_attention(q, k, v, grid, density, return_choice=True, backend=backend.name, **options)
    densities = None if density is None else torch.as_tensor(density, dtype=torch.float64).view(-1).tolist()
    assert_lawful(choice, densities, options.get("tail", True))
    assert_accurate(out, q, k, v, choice, scale=options.get("scale"), tail=options.get("tail", True), rows=rows)
    return out, choice


def differentiate_video(q, k, v, d_out, grid=GRID, density=0.3, *, function=bs.video_attention, **options):
    """(out, choice, gradients)"""
    leaves = [tensor.detach().requires_grad_() for tensor in (q, k, v)]
    out, choice = function(*leaves, grid, density, return_choice=True, **options)
    return out.detach(), choice, torch.autograd.grad(out, leaves, d_out)


def check_video_gradients(backend, q, k, v, *arguments, **options):
    d_out = random_values(q.shape, q.dtype, q.device)
    out, choice, gradients = differentiate_video(q, k, v, d_out, *arguments, backend=backend.name, **options)
    formula = {"scale": options.get("scale"), "tail": options.get("tail", True)}
    assert_accurate(out, q, k, v, choice, **formula)
    assert_accurate_gradients(gradients, q, k, v, d_out, choice, **formula)
    return gradients


def arrays_of(out, choice):
    statistics = choice.probe, choice.variances, choice.slope, choice.reach
    return out, choice.q_order, choice.k_order, *statistics, choice.mask.to_dense()
