"""Trains a small transformer twice from one seed: with block-sparse attention, and with masked dense attention.

The task is recall. The first half of a sequence pairs names with random labels. The second half repeats each block's
names, shuffled, and the model must give their labels. Only attention can carry those across: without it, the loss
stays at that of a guess, ln(LABELS).
"""

from __future__ import annotations

import argparse
import math
from functools import partial
from typing import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

import blocksieve as bs

BLOCK, PAIR_BLOCKS, LABELS = 64, 2, 16
NAMES = PAIR_BLOCKS * BLOCK
BATCH, WIDTH, HEADS, LAYERS = 8, 64, 2, 2
STEPS, REPORT_STEPS = 160, 20

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]


class Layer(nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.attend = attend
        self.project_in = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.project_out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Linear(WIDTH, WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.project_in(x).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.project_out(self.attend(q, k, v).transpose(1, 2).flatten(2))
        result: Tensor = x + self.mlp(x)
        return result


class Transformer(nn.Module):
    def __init__(self, attend: Attend) -> None:
        super().__init__()
        self.names, self.labels = nn.Embedding(NAMES, WIDTH), nn.Embedding(LABELS + 1, WIDTH)
        self.layers = nn.Sequential(*(Layer(attend) for _ in range(LAYERS)))
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, LABELS))

    def forward(self, names: Tensor, labels: Tensor) -> Tensor:
        logits: Tensor = self.head(self.layers(self.names(names) + self.labels(labels))[:, NAMES:])
        return logits


def draw_batch() -> tuple[Tensor, Tensor, Tensor]:
    """Names and labels [BATCH, 2 * NAMES], and the labels that the second half leaves blank."""
    names, labels = torch.rand(BATCH, NAMES).argsort(), torch.randint(LABELS, (BATCH, NAMES))
    asked = (torch.arange(NAMES) // BLOCK + torch.rand(BATCH, NAMES) / 2).argsort()
    blanks = torch.full_like(labels, LABELS)
    return torch.cat([names, names.gather(1, asked)], 1), torch.cat([labels, blanks], 1), labels.gather(1, asked)


def train(attend: Attend, device: torch.device) -> list[float]:
    """The mean loss of every REPORT_STEPS steps."""
    torch.manual_seed(0)
    model = Transformer(attend).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    in_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    losses = []
    for _ in range(STEPS):
        names, labels, answers = (tensor.to(device) for tensor in draw_batch())
        with torch.autocast("cuda", torch.bfloat16, enabled=in_bfloat16):
            loss = functional.cross_entropy(model(names, labels).flatten(0, 1), answers.flatten())
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).view(-1, REPORT_STEPS).mean(1).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    device = parser.parse_args().device

    # A block attends to itself, and to the one that holds the answers to its questions.
    index = torch.arange(2 * PAIR_BLOCKS, device=device)
    blocks = (index[:, None] == index) | (index[:, None] == index + PAIR_BLOCKS)
    mask = bs.BlockMask.from_dense(blocks[None, None], (BLOCK, BLOCK))
    token_mask = blocks.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)

    sparse = train(partial(bs.attention, mask=mask), device)
    dense = train(partial(functional.scaled_dot_product_attention, attn_mask=token_mask), device)

    print(f"On {device}, with {mask.density():.0%} of the blocks. A guess has a loss of {math.log(LABELS):.2f}.")
    print("step  block-sparse  masked dense")
    for report, (ours, theirs) in enumerate(zip(sparse, dense), start=1):
        print(f"{report * REPORT_STEPS:4}  {ours:12.4f}  {theirs:12.4f}")


if __name__ == "__main__":
    main()
