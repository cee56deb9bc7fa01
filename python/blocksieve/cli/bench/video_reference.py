"""The result and the gradients of video_attention against the float64 formula of its choice, on sampled rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksieve._abi.header import VIDEO_BLOCK
from blocksieve._api.video_choice import VideoChoice
from blocksieve.arrays import Array
from blocksieve.arrays.numpy_kind import numpy_dtype
from blocksieve.cli.common.reference import (
    Floats,
    GradientReference,
    HeadGradients,
    Reference,
    SampledHead,
    WrongResultError,
    worst_error,
)

_QUERIES, _KEYS = VIDEO_BLOCK


class _Tail(NamedTuple):
    """For each block of 64 keys. A shorter one at the end is never pooled."""

    members: NDArray[Any]  # [blocks, 64]: its tokens
    log_shares: Floats  # likewise, of their weights in the block
    keys: Floats
    values: Floats
    weights: Floats  # [rows, blocks], on the scale of the head's weights


class _Softmax(NamedTuple):
    """Of a head's sampled rows. The letters are blocksieve.h's."""

    weights: Floats  # by token
    tail_weights: Floats
    tail: _Tail
    u: Floats
    probe: Floats
    slope: Floats
    reach: Floats

    @property
    def shrinking(self) -> Floats:
        return np.asarray(1 / np.sqrt(1 + np.square(self.u).sum(1, keepdims=True)))

    @property
    def tail_share(self) -> Floats:
        return np.asarray(self.tail_weights.sum(1, keepdims=True))

    def out(self, values: Floats) -> Floats:
        tilts = self.reach * self.shrinking * self.u
        return np.asarray(self.weights @ values + self.tail_weights @ self.tail.values + self.tail_share * tilts)


class VideoReference:
    def __init__(self, reference: Reference, dtype: str) -> None:
        self._reference, self._dtype = reference, numpy_dtype(dtype)
        # Pooling is most of a check's time, and the same order comes again.
        self._tails: dict[tuple[int, bytes, bytes], _Tail] = {}

    def check(self, out: Array, choice: VideoChoice, precision: str = "full") -> float:
        """As Reference.check."""
        download, rows = self._reference.device.download_head, self._reference.rows
        errors = []
        for index, head in self._reference.heads.items():
            found, exact = download(out, index)[rows], self._softmax(index, choice).out(head.values)
            errors.append(worst_error(found, exact, f"row {{}} of head {index}", rows, precision=precision))
        return max(errors)

    def check_gradients(self, found: Sequence[Array], choice: VideoChoice, gradients: GradientReference) -> float:
        """As GradientReference.check."""
        return gradients.compare(found, lambda index: self._gradients(index, choice, gradients))

    def _gradients(self, index: int, choice: VideoChoice, gradients: GradientReference) -> HeadGradients:
        head, softmax, d_rows = self._reference.heads[index], self._softmax(index, choice), gradients.d_rows[index]
        tail, scale, shrinking = softmax.tail, d_rows.shape[1] ** -0.5, softmax.shrinking
        delta = (d_rows * softmax.out(head.values)).sum(1, keepdims=True)
        along_u = (d_rows * softmax.u).sum(1, keepdims=True)
        d_scores = softmax.weights * (d_rows @ head.values.T - delta)
        d_tail_scores = softmax.tail_weights * (d_rows @ tail.values.T + softmax.reach * shrinking * along_u - delta)
        d_u = softmax.tail_share * softmax.reach * shrinking * (d_rows - shrinking**2 * along_u * softmax.u)
        dq = scale * (d_scores @ head.keys + d_tail_scores @ tail.keys + d_u @ softmax.slope.T)

        dk, dv = scale * d_scores.T @ head.queries, softmax.weights.T @ d_rows
        d_keys, d_values = (scale * d_tail_scores.T @ head.queries)[:, None], (softmax.tail_weights.T @ d_rows)[:, None]
        shares = np.exp(tail.log_shares)[..., None]
        d_shares = (head.keys[tail.members] * d_keys + head.values[tail.members] * d_values).sum(2, keepdims=True)
        d_shares -= (d_tail_scores.sum(0)[:, None] * tail.log_shares)[..., None]
        dk[tail.members] += shares * (d_keys + (d_shares - (shares * d_shares).sum(1, keepdims=True)) * softmax.probe)
        dv[tail.members] += shares * d_values
        return dq, dk[gradients.runs], dv[gradients.runs]

    def _softmax(self, index: int, choice: VideoChoice) -> _Softmax:
        download, head = self._reference.device.download_head, self._reference.heads[index]
        k_order, probe = download(choice.k_order, head.kv_head), download(choice.probe, head.kv_head)
        q_places = _places(download(choice.q_order, index), f"q_order of head {index}")
        k_places = _places(k_order, f"k_order of head {head.kv_head}")
        pooling = index, k_order.tobytes(), probe.tobytes()
        if pooling not in self._tails:
            self._tails[pooling] = self._tail(head, k_order, probe)
        tail = self._tails[pooling]
        kept = download(choice.mask.to_dense(), index)[q_places[self._reference.rows] // _QUERIES]
        variances, slope, reach = (
            download(array, head.kv_head).astype(np.float64) for array in (choice.variances, choice.slope, choice.reach)
        )
        weights = head.weights * kept[:, k_places // _KEYS]
        tail_weights = tail.weights * (np.exp(variances) * ~kept)[:, : len(tail.values)]
        totals = (weights.sum(1) + tail_weights.sum(1))[:, None]
        u = (head.queries / math.sqrt(len(probe)) - probe) @ slope
        return _Softmax(weights / totals, tail_weights / totals, tail, u, probe, slope, reach)

    def _tail(self, head: SampledHead, k_order: NDArray[Any], probe: NDArray[Any]) -> _Tail:
        members = k_order[: len(k_order) // _KEYS * _KEYS].reshape(-1, _KEYS)
        scores = (head.keys @ probe.astype(np.float64))[members]
        logs = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
        shares = np.exp(logs)
        keys, values = (
            sum(shares[:, place, None] * tokens[members[:, place]] for place in range(_KEYS))
            for tokens in (head.keys, head.values)
        )
        keys, values = (np.asarray(pooled).astype(self._dtype).astype(np.float64) for pooled in (keys, values))
        entropies = -(shares * logs).sum(1)
        weights = np.exp(head.queries @ keys.T / math.sqrt(len(probe)) + entropies - head.top_scores)
        return _Tail(members, logs, keys, values, weights)


def _places(order: NDArray[Any], name: str) -> NDArray[Any]:
    """Each token's place in the order."""
    places = np.argsort(order)
    if not np.array_equal(order[places], np.arange(len(order))):
        raise WrongResultError(f"{name} does not hold each token once")
    return places
