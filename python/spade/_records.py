"""What an engine chose for each head, call by call."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from spade._batches import Batch
from spade._groups import Group

Step = tuple[int, int, int]  # timestep, pipeline, layer


def block_total(group: Group) -> int:
    """In the masks of all its heads."""
    return len(group.heads) * group.scheme.queries.tiling.blocks * group.scheme.keys.tiling.blocks


def sparsity(kept: Tensor, total: int) -> Tensor:
    """From the blocks that each head of a group keeps, the share that are off, as a float32 on their device."""
    return 1 - kept.sum().float() / total


class Records:
    """CPU tensors [timesteps, pipelines, layers, heads]. Counts of blocks stay on their device until they are read."""

    def __init__(self, shape: tuple[int, int, int, int]) -> None:
        self.patterns = torch.zeros(shape, dtype=torch.int8, device="cpu")
        self.similarities = torch.zeros(shape, dtype=torch.float16, device="cpu")
        self._sparsities = torch.zeros_like(self.similarities)
        self._unread: list[tuple[Step, list[tuple[Sequence[int], int]], Tensor]] = []  # each group's heads and total

    def add(self, step: Step, patterns: list[int], similarities: Tensor, kept: Iterable[tuple[Batch, Tensor]]) -> None:
        """`patterns` and `similarities` are each head's, on the host. `kept` has the blocks of each batch's heads."""
        if step[0] >= len(self.patterns):  # A list of sparse timesteps may reach past the last.
            return
        self.patterns[step] = self.patterns.new_tensor(patterns)
        self.similarities[step] = similarities
        for batch, counts in kept:
            self._unread.append((step, [(group.heads, block_total(group)) for group in batch.groups], counts))

    @property
    def sparsities(self) -> Tensor:
        for step, groups, counts in self._unread:
            parts = counts.cpu().split_with_sizes([len(heads) for heads, _ in groups], 1)
            for (heads, total), kept in zip(groups, parts):
                self._sparsities[step][list(heads)] = sparsity(kept, total).half()
        self._unread.clear()
        return self._sparsities

    def clear(self) -> None:
        self._unread.clear()
        for record in self.patterns, self.similarities, self._sparsities:
            record.zero_()
