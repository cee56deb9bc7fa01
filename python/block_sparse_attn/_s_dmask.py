"""S_dmask: the unnormalised weights, negative where they were dropped. The kernels never store them."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

import blocksieve as bs
from block_sparse_attn._packing import Packing, spread
from block_sparse_attn._rules import Rules
from block_sparse_attn._visibility import visible_pairs

_TILE_ROWS = 128  # Both axes are rounded up to this.
_SLICE_ELEMENTS = 1 << 25


def _get_block_size(device: object, head_dim: int, is_dropout: bool, is_causal: bool) -> tuple[int, int]:
    """The rows and columns of a tile of S_dmask."""
    return _TILE_ROWS, 128 if head_dim <= 32 else 64 if head_dim <= 96 else 32


def round_multiple(x: int, m: int) -> int:
    return (x + m - 1) // m * m


def make_s_dmask(q: Tensor, k: Tensor, packing: Packing | None, rules: Rules, dropout: bs.Dropout) -> Tensor:
    q, q_lengths = _padded(q, None if packing is None else (packing.cu_seqlens_q, packing.max_seqlen_q))
    k, k_lengths = _padded(k, None if packing is None else (packing.cu_seqlens_k, packing.max_seqlen_k))
    (batch, heads, queries, dim), keys = q.shape, k.shape[2]
    result = q.new_empty(batch, heads, queries, keys)
    if result.numel() == 0:
        return result
    kept = dropout.kept(batch, heads, queries, keys)
    k = k.float().repeat_interleave(heads // k.shape[1], 1)
    tile_columns = _get_block_size(q.device, dim, True, rules.causal)[1]
    # A dropped weight must not round to -0.0, which reads as kept.
    least = max(torch.finfo(q.dtype).tiny * torch.finfo(q.dtype).eps, torch.finfo(torch.float32).tiny)
    j, shift = torch.arange(keys, device=q.device), (k_lengths - q_lengths)[:, None, None, None]
    step = max(_SLICE_ELEMENTS // (batch * heads * keys * _TILE_ROWS), 1) * _TILE_ROWS
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        i = torch.arange(start, min(start + step, queries), device=q.device)[:, None]
        scores = (q[:, :, rows].float() * (dim**-0.5 if rules.scale is None else rules.scale)) @ k.mT
        if rules.alibi_slopes is not None:
            scores -= rules.alibi_slopes[:, :, None, None] * (i + shift - j).abs()
        hidden = ~visible_pairs(i, j, q_lengths, k_lengths, rules)
        weights = _weights(scores.masked_fill_(hidden, -math.inf), tile_columns)
        signed = torch.where(kept[:, :, rows], weights, -weights.clamp(min=least)).to(q.dtype)
        result[:, :, rows] = _scrambled(signed.masked_fill_(hidden, 0), tile_columns)
    return result


def _padded(tensor: Tensor, packed: tuple[Tensor, int] | None) -> tuple[Tensor, Tensor]:
    """As [batch, heads, whole tiles of tokens, dim], with each sequence's length."""
    if packed is None:
        lengths = torch.full(tensor.shape[:1], tensor.shape[2], device=tensor.device)
    else:
        tensor, lengths = spread(tensor, *packed, fill=0)
        tensor = tensor.transpose(1, 2)
    return pad(tensor, (0, 0, 0, round_multiple(tensor.shape[2], _TILE_ROWS) - tensor.shape[2])), lengths


def _weights(scores: Tensor, tile_columns: int) -> Tensor:
    """exp(score - m), where m is the row's largest score in this tile and in those to its right."""
    tiles = torch.unflatten(scores, 3, (-1, tile_columns))
    largest = tiles.amax(4).flip(3).cummax(3).values.flip(3)
    return (tiles - largest[..., None]).exp_().flatten(3)


def _scrambled(matrix: Tensor, tile_columns: int) -> Tensor:
    """Each tile in the order in which a GPU's threads hold it: in squares of 16, down first, of 32 threads each."""
    down, across = matrix.shape[2] // _TILE_ROWS, matrix.shape[3] // tile_columns
    # Axes: planes and tiles down; square, half and thread down; tile, square, half and thread across; a pair.
    parts = matrix.reshape(-1, _TILE_ROWS // 16, 2, 8, across, tile_columns // 16, 2, 4, 2)
    tiles = parts.permute(0, 4, 5, 1, 3, 7, 6, 2, 8).reshape(-1, down, across, _TILE_ROWS, tile_columns)
    return tiles.transpose(2, 3).reshape(matrix.shape)
