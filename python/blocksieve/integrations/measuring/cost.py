"""How many rows and calls can be measured in the time allowed, from shapes alone: timing would wait for the device.

The unit of time is what one worker, a multiprocessor or a thread, takes for one element of k with a tile of queries.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from blocksieve._abi.header import VIDEO_BLOCK

_BUDGET = 0.025  # of the sparse calls' time
_TILE = VIDEO_BLOCK[0]  # Fewer queries take a worker just as long.
_LEAST_TILES = 8  # in all heads together
# As shares of dense attention's time, on Hopper in 8 bits, where a sparse call is quickest.
_KEPT_BLOCKS, _OTHER_STAGES = 0.7, 0.05


class Machine(NamedTuple):
    workers: int
    small_operations: int  # the time of a measurement's other work


class Shape(NamedTuple):
    heads: int  # of all sequences
    queries: int
    keys: int
    dim: int


def machine_of(device: torch.device) -> Machine:
    if device.type == "cpu":
        return Machine(torch.get_num_threads(), small_operations=1 << 16)
    return gpu(torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 128)


def gpu(multiprocessors: int) -> Machine:
    return Machine(multiprocessors, small_operations=1 << 21)  # 0.2 ms on Hopper


def rows_of_a_head(machine: Machine, shape: Shape) -> int:
    """Enough to leave no worker idle: that takes hardly longer, and a few rows may hold most of the error."""
    tiles = max(machine.workers // shape.heads, math.ceil(_LEAST_TILES / shape.heads))
    return min(_TILE * tiles, shape.queries)


def affordable_share(machine: Machine, shape: Shape, density: float) -> float:
    """The share of such calls that can be measured. It errs low, by taking the sparse call for quicker than it is."""
    walk = shape.keys * shape.dim
    tiles = shape.heads * math.ceil(rows_of_a_head(machine, shape) / _TILE)
    measuring = math.ceil(tiles / machine.workers) * walk + machine.small_operations
    dense = shape.heads * shape.queries / _TILE / machine.workers * walk
    sparse = dense * (_KEPT_BLOCKS * density + _OTHER_STAGES) + machine.small_operations / 4
    return min(_BUDGET * sparse / measuring, 1)
