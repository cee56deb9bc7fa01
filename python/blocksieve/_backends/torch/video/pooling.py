"""Pools each block of a video's keys and values into one, with the weights that the probe gives them. In float32."""

from __future__ import annotations

import torch
from torch import Tensor

from blocksieve._abi.header import VIDEO_BLOCK
from blocksieve._backends.torch.common.tiling import ceil_div

BLOCK_KEYS = VIDEO_BLOCK[1]


class Pooling:
    """Of keys in their order. What belongs to a block is [batch, kv_heads, blocks, ...], and 0 if it has no key."""

    def __init__(self, k: Tensor, probe: Tensor, key_lengths: Tensor | None) -> None:
        batch, _, tokens, _ = k.shape
        blocks = ceil_div(tokens, BLOCK_KEYS)
        places = torch.arange(blocks * BLOCK_KEYS, device=k.device).view(blocks, BLOCK_KEYS, 1)
        self._is_hidden = (places >= tokens).expand(batch, 1, -1, -1, -1)
        if key_lengths is not None:
            self._is_hidden = self._is_hidden | (places >= key_lengths[:, None, None, None, None])
        self._k, self.probe, self._probe = k, probe, probe[:, :, None, None]
        scores = (self._cut(k) * self._probe).sum(4, keepdim=True)
        scores.masked_fill_(self._is_hidden, torch.finfo(torch.float32).min)
        self._weights = scores.softmax(3).masked_fill_(self._is_hidden, 0)
        self.key_counts = BLOCK_KEYS - self._is_hidden.sum((3, 4))  # [batch, 1, blocks]
        self.keys = self.pool(k)
        self.bias = -torch.xlogy(self._weights, self._weights).sum((3, 4))

    def pool(self, tokens: Tensor) -> Tensor:
        """Rounded to the tokens' dtype, as the kernels' are."""
        return self._cut(tokens).mul_(self._weights).sum(3).to(tokens.dtype).float()

    def spreads(self, offset_variances: Tensor) -> Tensor:
        """The variance of a block's scores, summed by channel."""
        squares = self._cut(self._k).sub_(self.keys[:, :, :, None]).square_().mul_(self._weights).sum(3)
        return squares.mul_(offset_variances[:, :, None]).sum(3)

    def differentiate(self, v: Tensor, d_keys: Tensor, d_values: Tensor, d_bias: Tensor) -> tuple[Tensor, Tensor]:
        """(dk, dv), from the gradients of `keys`, `pool(v)` and `bias`. The probe is a constant."""
        weights = self._weights
        d_weights = self._cut(self._k) @ d_keys[..., None] + self._cut(v) @ d_values[..., None]
        terms = weights * d_weights - d_bias[..., None, None] * torch.xlogy(weights, weights)
        d_scores = terms - weights * terms.sum(3, keepdim=True)
        dk = self._join((weights * d_keys[:, :, :, None]).addcmul_(d_scores, self._probe))
        return dk, self._join(weights * d_values[:, :, :, None])

    def _cut(self, tokens: Tensor) -> Tensor:
        """A new [batch, kv_heads, blocks, 64, dim], with zeros for what is past a length, which may hold NaN."""
        blocks = tokens.new_empty(
            (*tokens.shape[:2], *self._is_hidden.shape[2:4], tokens.shape[3]), dtype=torch.float32
        )
        blocks.flatten(2, 3)[:, :, : tokens.shape[2]] = tokens
        return blocks.masked_fill_(self._is_hidden, 0)

    def _join(self, blocks: Tensor) -> Tensor:
        return blocks.masked_fill_(self._is_hidden, 0).flatten(2, 3)[:, :, : self._k.shape[2]].to(self._k.dtype)
