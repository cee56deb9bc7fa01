"""One sparse call of SPADE in plain PyTorch and float64, with the corrections that docs/spade.md lists.

It shares no code with the package. It never reorders a token: it labels each with its block.
"""

from __future__ import annotations

import math
from fractions import Fraction
from typing import NamedTuple

import torch


class Blocks(NamedTuple):
    of_token: torch.Tensor  # [tokens]
    video: int
    total: int
    volume: int


class Choice(NamedTuple):
    """For one head."""

    slot: int
    sim: float
    mask: torch.Tensor  # [query blocks, key blocks]
    volumes: tuple[int, int]
    sparsity: float  # of its group
    visible: torch.Tensor  # [tokens, tokens], on the inputs' device


def label(grid, block, text=None):
    nf, nh, nw = (math.ceil(size / side) for size, side in zip(grid, block))
    f, h, w = torch.cartesian_prod(*map(torch.arange, grid)).T
    volume, text = math.prod(block), text or 0
    video = ((f // block[0]) * nh + h // block[1]) * nw + w // block[2]
    of_token = torch.cat([video, nf * nh * nw + torch.arange(text) // volume])
    return Blocks(of_token, nf * nh * nw, nf * nh * nw + math.ceil(text / volume), volume)


def members(x, blocks):
    """The tokens [heads, n, dim] of each block, from those that x [heads, real tokens, dim] has."""
    return [x[:, blocks.of_token[: x.shape[1]] == block] for block in range(blocks.total)]


def pair_cosines(x):
    units = x / (x.square().sum(2, keepdim=True) + 1e-8).sqrt()
    return ((units @ units.mT) * (1 - torch.eye(x.shape[1]))).sum((1, 2))


def pairs(x):
    return x.shape[1] * (x.shape[1] - 1)


def sim(x, grid, block):
    parts = members(x[:, : math.prod(grid)], label(grid, block))
    return sum(map(pair_cosines, parts)) / (sum(map(pairs, parts)) + 1e-8)


def summary(x, blocks, mode):
    def of(part):
        if mode == "MeanSim":
            return pair_cosines(part) / max(pairs(part), 1)
        if mode == "mean":
            return part.sum(1) / max(part.shape[1], 1)
        padded = torch.cat([part, part.new_zeros(len(part), blocks.volume - part.shape[1], part.shape[2])], 1)
        return padded.amax(1) if mode == "max" else padded.amin(1)

    return torch.stack([of(part) for part in members(x, blocks)], 1)


def best_columns(row, budget, is_top_k):
    falling = sorted(range(len(row)), key=lambda column: (-row[column], column))
    if is_top_k:
        return falling[: max(int(budget), 0)]
    mass = [math.exp(row[column] - max(row)) for column in falling]
    return [column for place, column in enumerate(falling) if sum(mass[:place]) < budget * sum(mass)]


def band(rows, columns, width, is_per_head):
    mask = torch.zeros(rows, columns, dtype=torch.bool)
    for i in range(rows):
        centre = Fraction(i * columns, rows)
        if not is_per_head:
            first, last = math.floor(centre) - width, math.floor(centre) + width
        elif width > 0:
            first, last = (math.floor(end + Fraction(1, 2)) for end in (centre - width, centre + width))
        else:
            continue
        mask[i] = torch.tensor([first <= j <= last for j in range(columns)])
    return mask


def group_masks(config, q, k, policy, device):
    """[heads, query blocks, key blocks], from the real tokens of a group's heads."""
    inter, threshold, width = policy
    rows = label(config.seqlen3d, config.block_size_q, config.context_length)
    columns = label(config.seqlen3d, config.block_size_kv, config.context_length)
    prompt = q.shape[1] - math.prod(config.seqlen3d)
    real_rows, real_columns = (side.video + math.ceil(prompt / side.volume) for side in (rows, columns))
    masks = torch.zeros(len(q), rows.total, columns.total, dtype=torch.bool)

    def labelled(x, blocks, modes):
        return {name: summary(x, blocks, mode)[None].to(device, config.attn_dtype) for name, mode in modes.items()}

    def of_head(value, head):
        return int(value.flatten()[head]) if torch.is_tensor(value) else value

    if config.inter_select_mode is not None:
        block_q = labelled(q, rows, config.q_inter_summarizer_mode or {})
        block_k = labelled(k, columns, config.k_inter_summarizer_mode or {})
        for head, scores in enumerate(config.symbol_inter_estimator(block_q, block_k)[0].tolist()):
            for i, row in enumerate(scores):
                kept = best_columns(row[:real_columns], of_head(inter, head), config.inter_select_mode == "topk")
                masks[head, i, kept] = True
    if config.intra_select_mode is not None and threshold < 0.99:
        masks[summary(q, rows, "MeanSim").to(config.attn_dtype).double() > threshold] = False
    for head, mask in enumerate(masks):
        mask[:, : config.fixed_sink_width] = True
        mask |= band(rows.total, columns.total, of_head(width, head), torch.is_tensor(width))
        mask[rows.video : real_rows] = True
        mask[:, columns.video : real_columns] = True
        mask[:, real_columns:] = False
        mask[real_rows:] = torch.arange(columns.total) == 0
    return masks, rows, columns


def choose(configs, policy, q, k, real_tokens):
    """A Choice for each head of q and k [1, tokens, heads, dim]. `policy` takes a group's sims."""
    device = q.device
    q, k = (x[0, :real_tokens].to(configs[0].attn_dtype).cpu().double().transpose(0, 1) for x in (q, k))
    sims = torch.stack([sim(q, config.seqlen3d, config.block_size_q) for config in configs], 1).tolist()
    winners = [of_head.index(max(of_head)) for of_head in sims]
    choices = {}
    for winner in dict.fromkeys(winners):
        heads = [head for head, its_winner in enumerate(winners) if its_winner == winner]
        budget = policy(torch.tensor([sims[head][winner] for head in heads]))
        masks, rows, columns = group_masks(configs[winner], q[heads], k[heads], budget, device)
        sparsity = 1 - masks.double().mean().item()
        for head, mask in zip(heads, masks):
            visible = mask[:, columns.of_token].to(device)[rows.of_token]
            visible[:, real_tokens:] = False
            volumes = rows.volume, columns.volume
            choices[head] = Choice(winner + 1, sims[head][winner], mask, volumes, sparsity, visible)
    return [choices[head] for head in range(len(q))]
