"""Results and gradients against the float64 formula, on sampled rows and keys."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple, Optional, Union

import numpy as np
from numpy.typing import NDArray

from blocksieve.arrays import Array
from blocksieve.arrays.numpy_kind import numpy_dtype
from blocksieve.cli.common.devices import Device
from blocksieve.cli.common.workloads import Workload

# Of a row's relative error on normal random input: a few times what rounding the weights and the result gives.
TOLERANCE = {"bfloat16": 1e-2, "float16": 2e-3, "float32": 1e-4}
_EIGHT_BIT_TOLERANCE = 0.08  # twice what a row errs by in the mean
_GRADIENT_TOLERANCES = 2

_RANDOM_ROWS = 22
_RANDOM_RUNS = 30
_RUN_KEYS = 64
_TINY = np.finfo(np.float64).tiny

Floats = NDArray[np.float64]
# bool [1, heads, q_blocks, kv_blocks] and the block's size, if there is a mask.
Mask = Optional[tuple[NDArray[np.bool_], tuple[int, int]]]
# A query head's dq at the sampled rows, and its part of dk and dv at the sampled runs of keys.
HeadGradients = tuple[Floats, Floats, Floats]
# From a head, what dropout multiplies the weights of its sampled rows by.
Factors = Callable[[int], Union[Floats, float]]


def no_dropout(head: int) -> float:
    return 1.0


class WrongResultError(Exception):
    pass


class SampledHead(NamedTuple):
    kv_head: int
    queries: Floats  # of the sampled rows
    keys: Floats
    values: Floats
    weights: Floats  # before the mask, and not yet divided by their sum
    top_scores: Floats  # [rows, 1]: those that have a weight of 1


class Reference:
    """Takes the scores of some rows of the first, middle and last head once, so that each mask is cheap to check."""

    def __init__(self, device: Device, q: Array, k: Array, v: Array, causal: bool = False) -> None:
        _, heads, q_tokens, dim = q.shape
        _, kv_heads, kv_tokens, _ = k.shape
        self.device = device
        self.rows = _sample(q_tokens, _RANDOM_ROWS)
        self.heads = {}
        for head in {0, heads // 2, heads - 1}:
            kv_head = head // (heads // kv_heads)
            queries = device.download_head(q, head)[self.rows].astype(np.float64)
            keys, values = (device.download_head(tensor, kv_head).astype(np.float64) for tensor in (k, v))
            scores = queries @ keys.T / math.sqrt(dim)
            top_scores = scores.max(-1, keepdims=True)
            weights = np.exp(scores - top_scores)
            if causal:
                weights *= np.arange(kv_tokens) <= self.rows[:, None] + kv_tokens - q_tokens
            self.heads[head] = SampledHead(kv_head, queries, keys, values, weights, top_scores)

    def weights(self, head: int, mask: Mask) -> Floats:
        """The softmax of the sampled rows. A row that sees no key is zeros."""
        weights = self.heads[head].weights
        if mask is not None:
            blocks, block = mask
            weights = weights * blocks[0, head, self.rows // block[0]].repeat(block[1], -1)[:, : weights.shape[1]]
        return np.asarray(weights / (weights.sum(-1, keepdims=True) + _TINY))

    def check(self, out: Array, mask: Mask = None, precision: str = "full", factors: Factors = no_dropout) -> float:
        """The largest relative error of a sampled row. Raises WrongResultError if it is too large, or NaN."""
        errors = []
        for index, head in self.heads.items():
            found = self.device.download_head(out, index)[self.rows]
            exact = (self.weights(index, mask) * factors(index)) @ head.values
            errors.append(worst_error(found, exact, f"row {{}} of head {index}", self.rows, precision=precision))
        return max(errors)


class GradientReference:
    """For a `d_out` that is zero outside the reference's rows: every key's gradient then follows from those alone."""

    def __init__(self, reference: Reference, workload: Workload) -> None:
        self._reference = reference
        rows, rng = reference.rows, np.random.default_rng(0)
        d_out = np.zeros(workload.q_shape, numpy_dtype(workload.dtype))
        for head in reference.heads:
            d_out[0, head, rows] = rng.standard_normal((len(rows), workload.dim))
        self.d_rows = {head: d_out[0, head, rows].astype(np.float64) for head in reference.heads}
        self.d_out = reference.device.upload(d_out)
        # One key's gradient has few terms, which may cancel. That of a run of keys has a steady size.
        first_keys = _sample(math.ceil(workload.kv_tokens / _RUN_KEYS), _RANDOM_RUNS) * _RUN_KEYS
        self.runs = np.minimum(first_keys[:, None] + np.arange(_RUN_KEYS), workload.kv_tokens - 1)

    def check(self, gradients: Sequence[Array], mask: Mask = None, factors: Factors = no_dropout) -> float:
        """As Reference.check, of (dq, dk, dv)."""

        def of_head(index: int) -> HeadGradients:
            head, weights, d_rows = (
                self._reference.heads[index],
                self._reference.weights(index, mask),
                self.d_rows[index],
            )
            d_weights = d_rows @ head.values.T * factors(index)
            d_scores = weights * (d_weights - (weights * d_weights).sum(-1, keepdims=True)) / math.sqrt(d_rows.shape[1])
            dv = (weights * factors(index)).T[self.runs] @ d_rows
            return d_scores @ head.keys, d_scores.T[self.runs] @ head.queries, dv

        return self.compare(gradients, of_head)

    def compare(self, gradients: Sequence[Array], of_head: Callable[[int], HeadGradients]) -> float:
        download, rows, runs = self._reference.device.download_head, self._reference.rows, self.runs
        errors = []
        sums: dict[int, Floats] = {}
        for index, head in self._reference.heads.items():
            dq, *shares = of_head(index)
            found = download(gradients[0], index)[rows]
            errors.append(worst_error(found, dq, f"dq at row {{}} of head {index}", rows, True))
            sums[head.kv_head] = sums.get(head.kv_head, 0) + np.stack(shares)
        for kv_head, both in sums.items():
            for name, gradient, exact in zip(("dk", "dv"), gradients[1:], both):
                where = f"{name} from key {{}} of head {kv_head}"
                errors.append(worst_error(download(gradient, kv_head)[runs], exact, where, runs[:, 0], True))
        return max(errors)


def _sample(count: int, draws: int) -> NDArray[np.int64]:
    """Some of range(count), with the first and the last."""
    return np.unique(np.append(np.random.default_rng(0).integers(count, size=draws), [0, count - 1]))


def worst_error(
    found: NDArray[Any],
    exact: Floats,
    where: str,
    tokens: NDArray[np.int64],
    is_gradient: bool = False,
    precision: str = "full",
) -> float:
    """The largest relative error along the first axis, whose entries start at `tokens`."""
    tolerance = TOLERANCE[found.dtype.name] if precision == "full" else _EIGHT_BIT_TOLERANCE
    distances, sizes = (
        np.linalg.norm(values.reshape(len(tokens), -1), axis=1) for values in (found.astype(np.float64) - exact, exact)
    )
    if is_gradient:
        # A row with one key has a dq of zero, which rounding need not hit.
        sizes, tolerance = np.maximum(sizes, np.median(sizes)), _GRADIENT_TOLERANCES * tolerance
    errors = distances / (sizes + _TINY)
    at = errors.argmax()  # picks a NaN first
    if not errors[at] <= tolerance:
        raise WrongResultError(
            f"{where.format(tokens[at])} has a relative error of {errors[at]:.2g}, allowed {tolerance}"
        )
    return float(errors[at])
