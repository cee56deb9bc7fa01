"""Train the model of small_wan.py by flow matching, for a given time, on nine clips. Each clip is a class.

Needs `pip install '.[capture]'` in the clone.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import small_wan
import torch
from small_wan import CLASSES, LAYER_MATRICES, PATCH, WIDTH, Grid, Weights
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from blocksieve.cli.common import outputs, terminal


class Stage(NamedTuple):
    end: float  # as a share of the time
    batch: int
    grids: Sequence[Grid]


# Small grids teach more in a second, and the last one teaches the long distances.
STAGES = (
    Stage(0.5, 16, [(16, 8, 16), (8, 16, 16), (4, 16, 32), (2, 32, 32), (16, 16, 8)]),
    Stage(0.72, 6, [(16, 16, 32), (8, 32, 32), (4, 32, 64), (16, 32, 16)]),
    Stage(1, 2, [small_wan.GRID]),
)
REHEARSAL = (Stage(1, 2, [(2, 4, 4)]),)
PACE = [0, 0.3, 0.5, 0.72, 1], [1, 1, 0.4, 0.15, 0.01]  # shares of the time, and of the learning rates
FRAME_SIZE = 312, 180


def decode(path: Path) -> Tensor:
    """uint8 RGB [frames, 3, height, width]"""
    source, frames = cv2.VideoCapture(str(path.resolve())), []
    while (frame := source.read()[1]) is not None:
        frames.append(cv2.resize(frame, FRAME_SIZE, interpolation=cv2.INTER_AREA)[..., ::-1])
    if len(frames) < 2:
        raise ValueError(f"cannot read {path}: it is not a video that OpenCV can decode")
    return torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)


class Clips:
    def __init__(self, paths: Sequence[Path], device: torch.device) -> None:
        with ThreadPoolExecutor() as pool:
            videos = list(pool.map(decode, paths))
        self._lengths = torch.tensor([len(video) for video in videos], device=device)
        self._starts, self._frames = self._lengths.cumsum(0) - self._lengths, torch.cat(videos).to(device)

    def batch(self, size: int, grid: Grid) -> tuple[Tensor, Tensor]:
        """Tokens and classes. A random zoom, pan, mirror, speed and tint keep them from being learnt by heart."""
        device = self._frames.device

        def between(low: float, high: float, *shape: int) -> Tensor:
            return low + (high - low) * torch.rand(size, *shape, device=device)

        label = torch.randint(CLASSES, (size,), device=device)
        clock = torch.arange(grid[0], device=device) - grid[0] / 2
        period = 2 * self._lengths[label, None] - 2
        index = (between(0, 1, 1) * period + between(-4, 4, 1) * clock).long() % period
        chosen = self._frames[(self._starts[label, None] + torch.minimum(index, period - index)).flatten()]
        half = between(0.55, 1, 1, 1) * torch.tensor([grid[2] / 52, grid[1] / 30], device=device)
        centre = between(-1, 1, 1, 2) * (1 - half).clamp(min=0) + between(-1, 1, 1, 2) ** 3 * 0.03 * clock[:, None]
        half = half * torch.exp(between(-1, 1, 1, 1) ** 3 * 0.015 * clock[:, None])
        half[..., 0] *= between(-1, 1, 1).sign()
        theta = torch.cat([torch.diag_embed(half), centre[..., None]], -1).flatten(0, 1)
        places = functional.affine_grid(theta, [len(theta), 3, grid[1] * PATCH, grid[2] * PATCH], align_corners=False)
        frames = functional.grid_sample(chosen / 127.5 - 1, places, padding_mode="reflection", align_corners=False)
        video = torch.unflatten(frames, 0, (size, -1))
        video = video * between(0.8, 1.2, 1, 3, 1, 1) + between(-0.15, 0.15, 1, 3, 1, 1)
        return small_wan.to_tokens(video.clamp(-1, 1)), label


@torch.no_grad()
def muon_step(name: str, matrices: Tensor, momentum: Tensor, rate: float) -> None:
    """Muon (Keller Jordan and others, 2024): Newton-Schulz steps bring the update near an orthogonal matrix."""
    assert matrices.grad is not None
    update = matrices.grad.lerp(momentum.lerp_(matrices.grad, 0.05), 0.95)
    update = update.view(-1, WIDTH, WIDTH) if name == "qkv" else update
    x = (update.mT if name == "up" else update).to(torch.bfloat16 if update.is_cuda else torch.float32)
    x = x / (torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    matrices.mul_(1 - 0.02 * rate).sub_((x.mT * 1.6 if name == "up" else x).reshape(matrices.shape), alpha=rate)
    matrices.grad = None


def train(clips: Clips, stages: Sequence[Stage], seconds: float, device: torch.device) -> Weights:
    """Gives a running average of the weights. The time starts after the first step, which compiles."""
    weights = {name: values.to(device).requires_grad_() for name, values in small_wan.untrained().items()}
    average = {name: values.detach().clone() for name, values in weights.items()}
    momenta = {name: torch.zeros_like(weights[name]) for name in LAYER_MATRICES}
    others, on_gpu = [values for name, values in weights.items() if name not in momenta], device.type == "cuda"
    adam = torch.optim.AdamW(others, betas=(0.9, 0.95), weight_decay=0, fused=on_gpu)
    turns = {grid: small_wan.rotation(grid, device) for stage in stages for grid in stage.grids}
    layer = torch.compile(small_wan.block, dynamic=False) if on_gpu else small_wan.block
    random, step, began, shown = np.random.default_rng(0), 0, 0.0, 0.0
    while (done := (time.monotonic() - began) / seconds if step else 0) < 1:
        stage = next(stage for stage in stages if done < stage.end)
        grid = stage.grids[int(random.integers(len(stage.grids)))]
        x, label = clips.batch(stage.batch, grid)
        even = (torch.arange(stage.batch, device=device) + torch.rand(stage.batch, device=device)) / stage.batch
        levels, noise = small_wan.shifted(even), torch.randn_like(x)
        with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION], set_priority=True):
            noisy, attend = x.lerp(noise, levels[:, None, None]), functional.scaled_dot_product_attention
            loss = functional.mse_loss(
                small_wan.velocity(weights, noisy, levels, label, turns[grid], attend, layer), noise - x
            )
        torch.autograd.backward(loss)
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.5)
        pace = min((step + 1) / 100, 1) * float(np.interp(done, *PACE))
        adam.param_groups[0]["lr"] = 1.5e-3 * pace
        adam.step()
        adam.zero_grad()
        for name, momentum in momenta.items():
            muon_step(name, weights[name], momentum, 0.008 * pace)
        torch._foreach_lerp_(list(average.values()), [values.detach() for values in weights.values()], 0.02)
        step, began = step + 1, began if step else time.monotonic()
        if on_gpu and step % 4 == 0:  # The schedule follows the clock, so the host must not run far ahead.
            torch.cuda.synchronize()
        if done >= shown:
            terminal.progress(f"{done:.0%}: step {step}, grid {grid}, loss {loss.item():.4f}")
            shown += 0.05
    return average


def execute(options: argparse.Namespace) -> int:
    if len(options.clips) != CLASSES:
        raise ValueError(f"there are {len(options.clips)} clips, expected {CLASSES}")
    if not options.seconds > 0:
        raise ValueError(f"--seconds is {options.seconds}, expected more than 0")
    if not (options.rehearse or torch.cuda.is_available()):
        raise ValueError("torch cannot use a GPU here, and only --rehearse runs without one")
    device = torch.device("cpu" if options.rehearse else "cuda")
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True
    with outputs.replacing(options.out, options.clips) as file:
        clips = Clips(sorted(options.clips, key=lambda path: path.name), device)
        file.write(small_wan.to_bytes(train(clips, REHEARSAL if options.rehearse else STAGES, options.seconds, device)))
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = terminal.Parser(prog="train_small_wan.py", description=__doc__)
    add = parser.add_argument
    add("clips", nargs="+", type=Path, metavar="CLIP", help="a video file")
    add("--out", type=Path, required=True, metavar="FILE", help="the weights, as safetensors")
    add("--seconds", type=float, default=340, help="default: %(default)s, which suits an H100 or H200")
    add("--rehearse", action="store_true", help="train on a tiny grid on the CPU, which gives no useful model")
    return terminal.execute(parser, execute, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
