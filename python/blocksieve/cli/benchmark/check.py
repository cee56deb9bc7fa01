"""A result against the float64 formula, on sampled rows."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from blocksieve.arrays import Array
from blocksieve.cli.devices import Device

# Of a row's relative error on normal random input: a few times what rounding the weights and the result gives.
TOLERANCE = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-4}

_RANDOM_ROWS = 22


class WrongResultError(Exception):
    pass


class Reference:
    """Takes the scores of some rows of the first, middle and last head once, so that each mask is cheap to check."""

    def __init__(self, device: Device, q: Array, k: Array, v: Array, causal: bool = False) -> None:
        _, heads, q_tokens, dim = q.shape
        _, kv_heads, kv_tokens, _ = k.shape
        self._device = device
        self._rows = np.append(np.random.default_rng(0).integers(q_tokens, size=_RANDOM_ROWS), [0, q_tokens - 1])
        self._weights, self._values = {}, {}
        for head in {0, heads // 2, heads - 1}:
            kv_head = head // (heads // kv_heads)
            queries = device.download_head(q, head)[self._rows].astype(np.float64)
            scores = queries @ device.download_head(k, kv_head).astype(np.float64).T / math.sqrt(dim)
            self._weights[head] = np.exp(scores - scores.max(-1, keepdims=True))
            if causal:
                self._weights[head] *= np.arange(kv_tokens) <= self._rows[:, None] + kv_tokens - q_tokens
            self._values[head] = device.download_head(v, kv_head).astype(np.float64)

    def check(self, out: Array, blocks: NDArray[np.bool_] | None = None, block: tuple[int, int] = (128, 64)) -> float:
        """The largest relative error of a sampled row. Raises WrongResultError if it is too large, or NaN."""
        worst = 0.0
        for head, weights in self._weights.items():
            if blocks is not None:
                weights = weights * blocks[0, head, self._rows // block[0]].repeat(block[1], -1)[:, : weights.shape[1]]
            tiny = np.finfo(np.float64).tiny  # a row that sees no key is zeros
            exact = weights @ self._values[head] / (weights.sum(-1, keepdims=True) + tiny)
            found = self._device.download_head(out, head)[self._rows]
            distances = np.linalg.norm(found.astype(np.float64) - exact, axis=-1)
            errors = distances / (np.linalg.norm(exact, axis=-1) + tiny)
            at, tolerance = errors.argmax(), TOLERANCE[found.dtype.name]  # argmax picks a NaN first
            if not errors[at] <= tolerance:
                where = f"row {self._rows[at]} of head {head}"
                raise WrongResultError(f"{where} has a relative error of {errors[at]:.2g}, allowed {tolerance}")
            worst = max(worst, float(errors[at]))
        return worst
