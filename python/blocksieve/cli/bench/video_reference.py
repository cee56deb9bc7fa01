"""The result of video_attention against the float64 formula of its choice, on sampled rows."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from blocksieve._abi.header import VIDEO_BLOCK
from blocksieve._api.video_choice import VideoChoice
from blocksieve.arrays import Array
from blocksieve.cli.common.devices import DTYPES
from blocksieve.cli.common.reference import Floats, Reference, SampledHead, WrongResultError, worst_error

_QUERIES, _KEYS = VIDEO_BLOCK


class _Tail(NamedTuple):
    """For each block of 64 keys. A shorter one at the end is never pooled."""

    weights: Floats  # [rows, blocks], on the scale of the head's weights
    values: Floats


class VideoReference:
    def __init__(self, reference: Reference, dtype: str) -> None:
        self._reference, self._dtype = reference, DTYPES[dtype]
        # Pooling is most of a check's time, and the same order comes again.
        self._tails: dict[tuple[int, bytes, bytes], _Tail] = {}

    def check(self, out: Array, choice: VideoChoice, precision: str = "full") -> float:
        """As Reference.check."""
        download, rows = self._reference.device.download_head, self._reference.rows
        blocks, errors = choice.mask.to_dense(), []
        for index, head in self._reference.heads.items():
            k_order, probe = download(choice.k_order, head.kv_head), download(choice.probe, head.kv_head)
            q_places = _places(download(choice.q_order, index), f"q_order of head {index}")
            k_places = _places(k_order, f"k_order of head {head.kv_head}")
            pooling = index, k_order.tobytes(), probe.tobytes()
            if pooling not in self._tails:
                self._tails[pooling] = self._tail(head, k_order, probe)
            tail = self._tails[pooling]
            kept = download(blocks, index)[q_places[rows] // _QUERIES]
            variances, slope, reach = (
                download(array, head.kv_head).astype(np.float64)
                for array in (choice.variances, choice.slope, choice.reach)
            )
            weights = head.weights * kept[:, k_places // _KEYS]
            tail_weights = tail.weights * (np.exp(variances) * ~kept)[:, : len(tail.values)]
            u = (head.queries / math.sqrt(len(probe)) - probe) @ slope
            tilts = reach * u / np.sqrt(1 + np.square(u).sum(1, keepdims=True))
            exact = weights @ head.values + tail_weights @ tail.values + tail_weights.sum(1, keepdims=True) * tilts
            exact /= (weights.sum(1) + tail_weights.sum(1))[:, None]
            found = download(out, index)[rows]
            errors.append(worst_error(found, exact, f"row {{}} of head {index}", rows, precision=precision))
        return max(errors)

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
        return _Tail(np.exp(head.queries @ keys.T / math.sqrt(len(probe)) + entropies - head.top_scores), values)


def _places(order: NDArray[Any], name: str) -> NDArray[Any]:
    """Each token's place in the order."""
    places = np.argsort(order)
    if not np.array_equal(order[places], np.arange(len(order))):
        raise WrongResultError(f"{name} does not hold each token once")
    return places
