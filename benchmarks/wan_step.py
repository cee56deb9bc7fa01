"""Time a denoising step of diffusers' Wan2.1 1.3B transformer at 720p and 81 frames, stock and after blocksieve.apply.

The weights are random and the input is synthetic. A step here is one forward pass; guidance makes two, with the same
ratio. It is a sparse step, whose first layer stays dense as by default.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import diffusers
import torch
from diffusers.models.transformers.transformer_wan import WanTransformer3DModel
from torch import Tensor

import blocksieve as bs
from blocksieve.cli.common import terminal
from blocksieve.cli.common.devices import Cpu, Gpu, device_text
from blocksieve.cli.common.timing import Contender, time_bursts

# The model's sizes, and the latents' frames, rows and columns.
WAN = {"num_attention_heads": 12, "attention_head_dim": 128, "ffn_dim": 8960, "num_layers": 30}, (21, 90, 160)
REHEARSAL = {"num_attention_heads": 2, "attention_head_dim": 16, "ffn_dim": 32, "num_layers": 3}, (3, 32, 32)
PROMPT_TOKENS = 512
ROUNDS = 3


def make_model(sizes: dict[str, int]) -> Any:
    """In bfloat16, but for the parts that from_pretrained keeps in float32."""
    model: Any = WanTransformer3DModel(**sizes)
    for name, parameter in model.named_parameters():
        if set(name.split(".")).isdisjoint(model._keep_in_fp32_modules):
            parameter.data = parameter.data.bfloat16()
    return model.eval().requires_grad_(False)


def make_inputs(config: Any, latent_size: Sequence[int]) -> tuple[Tensor, Tensor, Tensor]:
    latents = torch.randn(1, config.in_channels, *latent_size, dtype=torch.bfloat16)
    return latents, torch.tensor([500]), torch.randn(1, PROMPT_TOKENS, config.text_dim, dtype=torch.bfloat16)


def execute(options: argparse.Namespace) -> int:
    sizes, latent_size = REHEARSAL if options.rehearse else WAN
    device = Cpu() if options.rehearse else Gpu()
    print(f"{device_text(device.describe())}; torch {torch.__version__}, diffusers {diffusers.__version__}")
    torch.manual_seed(0)
    with torch.device("cpu" if options.rehearse else "cuda"):
        model = make_model(sizes)
        inputs = make_inputs(model.config, latent_size)
    if options.compile:
        model.compile_repeated_blocks(fullgraph=True)
    handles = []

    @contextmanager
    def applied() -> Iterator[None]:
        with bs.apply(model, options.density, dense_steps=0, precision=options.precision) as handle:
            handles.append(handle)
            yield

    def step() -> Any:
        return model(*inputs).sample

    contenders = {
        "stock": Contender(step, device.seconds, repeats=1),
        "apply": Contender(step, device.seconds, applied, repeats=1),
    }
    stock, sparse = (contender.result().float() for contender in contenders.values())
    if not sparse.isfinite().all() or torch.equal(stock, sparse):
        terminal.progress("the sparse result is not finite, or is the stock one")
        return 1
    print(f"random weights, {model.num_parameters():,} parameters, synthetic latents of {latent_size}")
    print(f"relative difference of the results: {(sparse - stock).norm() / stock.norm():.4f}")
    timings = time_bursts(contenders, ROUNDS, 0)
    print(handles[-1].report())
    for name, timing in timings.items():
        print(f"{name}: {terminal.duration(timing.median)}, spread {timing.spread:.1%}")
    print(f"ratio: {timings['stock'].median / timings['apply'].median:.2f}")
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    parser = terminal.Parser(description=__doc__)
    parser.add_argument("--density", type=terminal.density_option, default=0.17, help="default: %(default)s")
    parser.add_argument("--precision", choices=("full", "8bit"), default="full", help="default: %(default)s")
    parser.add_argument("--compile", action="store_true", help="compile the blocks, for both")
    parser.add_argument("--rehearse", action="store_true", help="run a tiny model on the CPU, whose times mean nothing")
    return terminal.execute(parser, execute, arguments)


if __name__ == "__main__":
    raise SystemExit(main())
