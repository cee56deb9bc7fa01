"""What an engine chose for each head, call by call."""

from __future__ import annotations

import torch
from torch import Tensor

Step = tuple[int, int, int]  # timestep, pipeline, layer


class Records:
    """CPU tensors [timesteps, pipelines, layers, heads]. Sparsities stay on their device until they are read."""

    def __init__(self, shape: tuple[int, int, int, int]) -> None:
        self.patterns = torch.zeros(shape, dtype=torch.int8, device="cpu")
        self.similarities = torch.zeros(shape, dtype=torch.float16, device="cpu")
        self._sparsities = torch.zeros_like(self.similarities)
        self._unread: list[tuple[Step, list[int], Tensor]] = []

    def add(self, step: Step, patterns: list[int], similarities: Tensor, sparsities: dict[int, Tensor]) -> None:
        """`patterns` and `similarities` are each head's, on the host. `sparsities` is each pattern's."""
        if step[0] >= len(self.patterns):  # A list of sparse timesteps may reach past the last.
            return
        self.patterns[step] = self.patterns.new_tensor(patterns)
        self.similarities[step] = similarities
        places = {pattern: place for place, pattern in enumerate(sparsities)}
        self._unread.append((step, [places[pattern] for pattern in patterns], torch.stack(list(sparsities.values()))))

    @property
    def sparsities(self) -> Tensor:
        for step, places, values in self._unread:
            self._sparsities[step] = values.cpu()[places]
        self._unread.clear()
        return self._sparsities

    def clear(self) -> None:
        self._unread.clear()
        for record in self.patterns, self.similarities, self._sparsities:
            record.zero_()
