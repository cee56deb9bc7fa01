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
_OTHER_STAGES = 0.05  # Ordering, pooling and the tail take at least as long as this much density, in 8 bits too.


class Machine(NamedTuple):
    workers: int
    rows: int  # to sample at least, in all heads together
    small_operations: int  # the time of a measurement's other work


class Shape(NamedTuple):
    heads: int  # of all sequences
    queries: int
    keys: int
    dim: int


def machine_of(device: torch.device) -> Machine:
    if device.type == "cpu":
        return Machine(torch.get_num_threads(), rows=1024, small_operations=1 << 16)
    return gpu(torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 128)


def gpu(multiprocessors: int) -> Machine:
    """More rows than on a CPU, since they go to multiprocessors that would be idle. The rest is 0.15 ms on Hopper."""
    return Machine(multiprocessors, rows=4096, small_operations=1 << 21)


def rows_of_a_head(machine: Machine, shape: Shape) -> int:
    return min(_TILE * math.ceil(machine.rows / (_TILE * shape.heads)), shape.queries)


def affordable_share(machine: Machine, shape: Shape, density: float) -> float:
    """The share of such calls that can be measured. It errs low, by taking the sparse call for quicker than it is."""
    walk = shape.keys * shape.dim
    tiles = shape.heads * math.ceil(rows_of_a_head(machine, shape) / _TILE)
    measuring = math.ceil(tiles / machine.workers) * walk + machine.small_operations
    dense = shape.heads * shape.queries / _TILE / machine.workers * walk
    sparse = dense * (density + _OTHER_STAGES) + machine.small_operations / 4
    return min(_BUDGET * sparse / measuring, 1)
