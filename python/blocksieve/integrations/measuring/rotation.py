"""Which calls are measured, when only a share of them can be."""

from __future__ import annotations


class Rotation:
    """Spreads the measurements evenly over the steps, and gives each layer one before any gets another.

    Taking every n-th call would not do: where n has a factor in common with the number of layers, some are never taken.
    """

    def __init__(self) -> None:
        self._credit = 1.0  # in measurements; the first is lent, so that the shortest run has one
        self._seen: set[int] = set()  # the layers of this round
        self._taken: set[int] = set()
        self._passed_over = 0

    def takes(self, layer: int, share: float) -> bool:
        """Asked once for each call, which earns that share of a measurement."""
        self._credit += share
        self._seen.add(layer)
        if self._credit < 1:
            return False
        if layer in self._taken:
            # The wait is bounded, because a layer may have stopped running.
            if self._taken != self._seen and self._passed_over < 2 * len(self._seen):
                self._passed_over += 1
                return False
            self._seen, self._taken = {layer}, set()
        self._taken.add(layer)
        self._credit -= 1
        self._passed_over = 0
        return True
