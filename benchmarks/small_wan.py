"""A small video diffusion transformer with Wan's block: 10 layers, 3 heads of 128, 3D rotary positions.

It denoises pixels, 4 x 4 to a token, so a video of 21 x 120 x 208 has wan-480p's grid. It stands in for large models in
video_quality.py, and train_small_wan.py makes its weights.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Callable

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

LAYERS, HEADS, DIM, HIDDEN, PATCH, CLASSES, FREQUENCIES = 10, 3, 128, 1024, 4, 9, 256
WIDTH, PIXELS = HEADS * DIM, 3 * PATCH * PATCH
GRID = 21, 30, 52
SHIFT = 5  # of the noise levels, toward the high ones

MATRICES = {
    "qkv": (LAYERS, 3 * WIDTH, WIDTH),
    "out": (LAYERS, WIDTH, WIDTH),
    "up": (LAYERS, HIDDEN, WIDTH),
    "down": (LAYERS, WIDTH, HIDDEN),
    "embed": (WIDTH, PIXELS),
    "time1": (WIDTH, FREQUENCIES),
    "time2": (WIDTH, WIDTH),
    "time3": (6 * WIDTH, WIDTH),
    "head": (PIXELS, WIDTH),
}
LAYER_MATRICES = "qkv", "out", "up", "down"
_OF_LAYERS = *LAYER_MATRICES, *(f"{name}_bias" for name in LAYER_MATRICES), "qk_gain", "modulation", "label"

Grid = tuple[int, int, int]
Weights = dict[str, Tensor]
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]  # each [batch, heads, tokens, dim]


def untrained() -> Weights:
    """Each block starts as the identity."""
    gains = {"out": 0, "down": 0, "head": 0, "time3": 0, "time2": 0.2}
    weights = {name: torch.randn(shape) * gains.get(name, 1) * shape[-1] ** -0.5 for name, shape in MATRICES.items()}
    weights |= {f"{name}_bias": torch.zeros(shape[:-1]) for name, shape in MATRICES.items()}
    weights["qk_gain"], weights["modulation"] = torch.ones(LAYERS, 2, WIDTH), torch.zeros(LAYERS, 6, WIDTH)
    weights["label"], weights["final"] = torch.zeros(LAYERS, CLASSES, WIDTH), torch.zeros(2, WIDTH)
    weights["modulation"][:, [2, 5]] = 1
    return weights


def to_bytes(weights: Weights) -> bytes:
    """Large matrices are stored as int8, with a step for each row."""
    stored = {name: values.detach().cpu() for name, values in weights.items()}
    for name in *LAYER_MATRICES, "time3":
        stored[f"{name}.step"] = stored[name].abs().amax(-1, keepdim=True).clamp(min=1e-12) / 127
        stored[name] = (stored[name] / stored[f"{name}.step"]).round().to(torch.int8)
    return safetensors.torch.save(stored)


def load(path: Path, device: str) -> Weights:
    try:
        stored = safetensors.torch.load_file(path, device=device)
    except safetensors.SafetensorError as error:
        raise ValueError(f"cannot read {path}: {error}") from error
    if missing := [name for name in (*MATRICES, *_OF_LAYERS) if name not in stored]:
        raise ValueError(f"{path} has no tensor {missing[0]!r}, expected what train_small_wan.py writes")
    return {name: x.float() * stored.get(f"{name}.step", 1) for name, x in stored.items() if not name.endswith(".step")}


def rotation(grid: Grid, device: torch.device) -> Tensor:
    """Cosines and sines, [2, tokens, 1, DIM / 2]."""
    places = torch.meshgrid(*(torch.arange(size, device=device) for size in grid), indexing="ij")
    rates = (10_000 ** -(torch.arange(0, dim, 2, device=device) / dim) for dim in (44, 42, 42))
    angles = torch.cat([place.reshape(-1, 1) * rate for place, rate in zip(places, rates)], 1)[:, None]
    return torch.stack([angles.cos(), angles.sin()])


def _linear(x: Tensor, weights: Weights, name: str) -> Tensor:
    return functional.linear(x, weights[name], weights[f"{name}_bias"])


def _modulated(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return functional.layer_norm(x, (WIDTH,), eps=1e-6) * (1 + scale) + shift


def block(x: Tensor, weights: Weights, time: Tensor, label: Tensor, turn: Tensor, attend: Attention) -> Tensor:
    def rotated(y: Tensor, gain: Tensor) -> Tensor:
        a, b = torch.unflatten(functional.rms_norm(y.float(), [WIDTH], gain, 1e-6), -1, (HEADS, -1, 2)).unbind(-1)
        return torch.stack([a * turn[0] - b * turn[1], a * turn[1] + b * turn[0]], -1).flatten(-2).to(y.dtype)

    shift, scale, gate, late_shift, late_scale, late_gate = (weights["modulation"] + time).chunk(6, 1)
    q, k, v = _linear(_modulated(x, shift, scale), weights, "qkv").chunk(3, -1)
    q, k, v = rotated(q, weights["qk_gain"][0]), rotated(k, weights["qk_gain"][1]), torch.unflatten(v, -1, (HEADS, -1))
    mixed = attend(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2).flatten(2)
    x = x + gate * _linear(mixed, weights, "out") + weights["label"][label][:, None]
    hidden = functional.gelu(_linear(_modulated(x, late_shift, late_scale), weights, "up"), approximate="tanh")
    return x + late_gate * _linear(hidden, weights, "down")


def velocity(
    weights: Weights,
    tokens: Tensor,
    noise_levels: Tensor,
    label: Tensor,
    turn: Tensor,
    attend: Attention,
    layer: Callable[..., Tensor] = block,
) -> Tensor:
    """Noise less video, for tokens [batch, tokens, PIXELS] at noise levels in (0, 1]."""
    half = FREQUENCIES // 2
    rates = torch.exp(-math.log(10_000) * torch.arange(half, device=tokens.device) / half)
    angles = 1000 * noise_levels[:, None] * rates
    embedded = functional.silu(_linear(torch.cat([angles.cos(), angles.sin()], 1), weights, "time1"))
    embedded = _linear(embedded, weights, "time2")
    time = torch.unflatten(_linear(functional.silu(embedded), weights, "time3"), 1, (6, WIDTH))
    x = _linear(tokens, weights, "embed")
    with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
        for of_layer in zip(*(weights[name].unbind() for name in _OF_LAYERS)):
            x = layer(x, dict(zip(_OF_LAYERS, of_layer)), time, label, turn, attend)
    return _linear(_modulated(x, *(weights["final"] + embedded[:, None]).chunk(2, 1)), weights, "head")


def shifted(even: Tensor) -> Tensor:
    return SHIFT * even / (1 + (SHIFT - 1) * even)


def to_tokens(video: Tensor) -> Tensor:
    """From [batch, frames, 3, height, width]."""
    batch, frames, _, height, width = video.shape
    patches = video.view(batch, frames, 3, height // PATCH, PATCH, width // PATCH, PATCH)
    return patches.permute(0, 1, 3, 5, 4, 6, 2).flatten(4).flatten(1, 3)


def to_video(tokens: Tensor, grid: Sequence[int]) -> Tensor:
    return tokens.view(-1, *grid, PATCH, PATCH, 3).permute(0, 1, 6, 2, 4, 3, 5).flatten(5, 6).flatten(3, 4)


@torch.no_grad()
def generate(weights: Weights, seed: int, attend: Attention, steps: int, grid: Grid = GRID) -> Tensor:
    """A video [frames, 3, height, width] in [-1, 1], by Euler steps. The seed also picks the class."""
    device = weights["embed"].device
    x = torch.randn(1, math.prod(grid), PIXELS, generator=torch.Generator().manual_seed(seed)).to(device)
    label, turn = torch.tensor([seed % CLASSES], device=device), rotation(grid, device)
    levels = shifted(torch.linspace(1, 0, steps + 1, device=device))
    for step in range(steps):
        x = x + (levels[step + 1] - levels[step]) * velocity(weights, x, levels[step, None], label, turn, attend)
    return to_video(x, grid)[0].clamp(-1, 1)
