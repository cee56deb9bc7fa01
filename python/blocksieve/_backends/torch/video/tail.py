"""The tail of video_attention: each skipped block as one key. In float32, and a few rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from blocksieve._abi.header import VIDEO_BLOCK
from blocksieve._backends.torch.attention.problem import CPU_STEP_BYTES, GPU_STEP_BYTES
from blocksieve._backends.torch.common.bits import unpack_blocks
from blocksieve._backends.torch.common.tiling import ceil_div, slices
from blocksieve._backends.torch.video.moments import Moments
from blocksieve._backends.torch.video.pooling import Pooling

BLOCK_QUERIES, BLOCK_KEYS = VIDEO_BLOCK


class TailGradients(NamedTuple):
    """Of the kept blocks' out and lse; and the tail's own part of those of q, k and v."""

    d_out: Tensor
    d_lse: Tensor
    dq: Tensor
    dk: Tensor
    dv: Tensor


class Tail:
    """Of contiguous tensors in the chosen orders. Only a block whose keys are all visible can be skipped."""

    def __init__(self, q: Tensor, pooling: Pooling, moments: Moments, v: Tensor, bits: Tensor, scale: float) -> None:
        self._q, self._pooling, self._v, self._bits, self._scale = q, pooling, v, bits, scale
        self._blocks = pooling.keys.shape[2]
        self._groups = v.shape[1], q.shape[1] // max(v.shape[1], 1)
        self._is_short = pooling.key_counts[:, :, None] < BLOCK_KEYS
        of_blocks = pooling.keys, pooling.pool(v), (pooling.bias + moments.variances)[..., None]
        of_heads = pooling.probe[:, :, None], moments.slope.float(), moments.reach[..., None, None]
        self._keys, self._values, self._bias, self._probe, self._slope, self._reach = (
            matrix[:, :, None].expand(-1, *self._groups, -1, -1).flatten(1, 2) for matrix in (*of_blocks, *of_heads)
        )

    def merge_into(self, out: Tensor, lse: Tensor) -> None:
        """Turns the out of the kept blocks, whose lse is given, into that of the whole softmax."""
        for rows, weights, kept_weight in self._steps(lse):
            plain = (weights @ self._values).addcmul_(out[:, :, rows], kept_weight)
            whole = plain.addcmul(self._tilt(rows)[0], self._reach * weights.sum(3, keepdim=True))
            out[:, :, rows] = torch.where(whole.abs() <= torch.finfo(out.dtype).max, whole, plain)

    def differentiate(self, out: Tensor, lse: Tensor, d_whole: Tensor) -> TailGradients:
        """The backward pass of `merge_into`, from its arguments and the gradient of its result."""
        d_out, d_lse, dq = d_whole.clone(), torch.zeros_like(lse), torch.zeros_like(self._q)
        d_keys, d_values, d_bias = map(torch.zeros_like, (self._keys, self._values, self._bias))
        for rows, weights, kept_weight in self._steps(lse):
            d_rows, kept_out = d_whole[:, :, rows].float(), out[:, :, rows]
            (tilt, shrinking), share = self._tilt(rows), weights.sum(3, keepdim=True)
            whole = (weights @ self._values).addcmul_(kept_out, kept_weight).addcmul_(tilt, self._reach * share)
            along_tilt = (d_rows * tilt).sum(3, keepdim=True)
            d_out[:, :, rows] = d_rows * kept_weight
            # From the rounded d_out, so that its product with out cancels in attention's backward pass.
            d_lse[:, :, rows] = ((kept_out - whole) * d_out[:, :, rows]).sum(3)
            d_values += weights.mT @ d_rows
            delta = (d_rows * whole).sum(3, keepdim=True) - self._reach * along_tilt
            d_scores = (d_rows @ self._values.mT).sub_(delta).mul_(weights)
            d_bias += d_scores.sum(2)[..., None]
            d_products = d_scores.mul_(self._scale)
            d_keys += d_products.mT @ self._q[:, :, rows].float()
            d_tilt = (d_rows - tilt * along_tilt) * (self._scale * self._reach * share * shrinking)
            dq[:, :, rows] = d_products @ self._keys + d_tilt @ self._slope.mT
        d_keys, d_values, d_bias = (torch.unflatten(d, 1, self._groups).sum(2) for d in (d_keys, d_values, d_bias))
        return TailGradients(d_out, d_lse, dq, *self._pooling.differentiate(self._v, d_keys, d_values, d_bias[..., 0]))

    def _tilt(self, rows: slice) -> tuple[Tensor, Tensor]:
        """u / sqrt(1 + |u|^2) for some queries, and that divisor's inverse."""
        u = (self._scale * self._q[:, :, rows].float() - self._probe) @ self._slope
        shrinking = (1 + u.square().sum(3, keepdim=True)).rsqrt()
        return u * shrinking, shrinking

    def _steps(self, lse: Tensor) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Some queries, their weights on each block of the tail, and on the kept blocks together."""
        batch, heads, tokens, dim = self._q.shape
        if batch * heads == 0:
            return
        step_bytes = (CPU_STEP_BYTES if self._q.is_cpu else GPU_STEP_BYTES)[1]
        row_bytes = 4 * 3 * batch * heads * BLOCK_QUERIES * (self._blocks + dim)
        for q_blocks in slices(ceil_div(tokens, BLOCK_QUERIES), step_bytes // row_bytes):
            rows = slice(q_blocks.start * BLOCK_QUERIES, q_blocks.stop * BLOCK_QUERIES)
            scores = (self._q[:, :, rows].float() @ self._keys.mT).mul_(self._scale).add_(self._bias.mT)
            is_out = unpack_blocks(self._bits[:, :, q_blocks], self._blocks) | self._is_short
            is_out = is_out[:, :, :, None].expand(-1, -1, -1, BLOCK_QUERIES, -1).flatten(2, 3)
            scores.masked_fill_(is_out[:, :, : scores.shape[2]], -math.inf)
            kept_lse = lse[:, :, rows, None]
            peak = scores.amax(3, keepdim=True).maximum(kept_lse).clamp_(min=torch.finfo(torch.float32).min)
            weights, kept_weight = scores.sub_(peak).exp_(), (kept_lse - peak).exp_()
            total = weights.sum(3, keepdim=True).add_(kept_weight).clamp_(min=1)  # only an empty row's is below 1
            yield rows, weights.div_(total), kept_weight.div_(total)
