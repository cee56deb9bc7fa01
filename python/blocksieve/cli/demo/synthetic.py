"""q, k and v of a generated clip: discs that drift over a still background.

Each token gets random Fourier features of its place, its time and what it shows, so that a score falls with the
distance between two tokens. Heads weigh those distances differently, as a video model's do.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from blocksieve.cli.run.inputs import Inputs

_GRID = 16, 24, 40
_DIM = 64
_DISCS = 3
_DISC_RADIUS = 4
_TOP_SCORE = 12
_NOISE = 0.25

# How far a head looks, in frames, rows and columns; and last, across things (below 1, it stays on its own thing).
_HEAD_REACH = (
    (1.5, 12, 20, 4),  # its own frame
    (30, 3, 6, 4),  # its own place, in all frames
    (4, 6, 10, 4),  # a neighbourhood in space and time
    (8, 7, 20, 0.7),  # its own thing, wherever that moves
)
_VALUE_REACH = 8, 8, 12, 1


def make_clip(seed: int = 0) -> Inputs:
    rng = np.random.default_rng(seed)
    places = np.indices(_GRID).reshape(3, -1).T
    tokens = np.column_stack([places, _things(rng, places)])

    def noisy(values: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(values + _NOISE * rng.standard_normal(values.shape), np.float32)[None]

    gain = math.sqrt(_TOP_SCORE / math.sqrt(_DIM))
    features = gain * np.stack([_features(rng, tokens / reach) for reach in _HEAD_REACH])
    values = np.stack([_features(rng, tokens / _VALUE_REACH) for _ in _HEAD_REACH])
    description = "{} frames of {} x {} tokens, generated: its error says nothing about a real model".format(*_GRID)
    return Inputs("synthetic clip", noisy(features), noisy(features), noisy(values), description, _GRID)


def _things(rng: np.random.Generator, places: NDArray[Any]) -> NDArray[Any]:
    """What each token shows: 0 for the background, or the number of a disc."""
    things = np.zeros(len(places))
    for disc in range(_DISCS):
        start, end = rng.uniform(0.1, 0.9, (2, 2)) * _GRID[1:]
        centres = start + (end - start) * places[:, :1] / _GRID[0]
        things[np.linalg.norm(places[:, 1:] - centres, axis=1) < _DISC_RADIUS] = disc + 1
    return things


def _features(rng: np.random.Generator, points: NDArray[Any]) -> NDArray[Any]:
    """[points, dim]. The product of two rows is about dim * exp(-distance^2 / 2)."""
    angles = points @ rng.standard_normal((points.shape[1], _DIM // 2))
    return np.asarray(math.sqrt(2) * np.concatenate([np.cos(angles), np.sin(angles)], axis=1))
