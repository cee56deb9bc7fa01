"""Which steps and layers stay dense, and which step a forward pass belongs to."""

from __future__ import annotations

import math
import numbers
from dataclasses import dataclass
from typing import NamedTuple

from blocksieve._arguments import scalars

EARLY_STEP = "early step"
FIRST_LAYER = "first layer"
DEFAULT_DENSE_SHARE = 0.2
# Of 1000. A flow-matching sampler with a shift of 5 passes it after the default share of its steps, however many.
EARLY_TIMESTEP = 950


class Position(NamedTuple):
    """Where a forward pass stands. Videos and steps count from 0."""

    video: int
    step: int
    timestep: float
    steps: int | None = None  # of the whole video, if the host tells


def next_position(
    last: Position | None, timestep: float, step: int | None = None, steps: int | None = None, new_video: bool = False
) -> Position:
    """Unless the host tells the step, an equal timestep is the same step, a lower the next, a higher a new video."""
    if last is None:
        return Position(0, step or 0, timestep, steps)
    if new_video or (timestep > last.timestep if step is None else step < last.step):
        return Position(last.video + 1, step or 0, timestep, steps)
    return Position(last.video, last.step + (timestep < last.timestep) if step is None else step, timestep, steps)


@dataclass(frozen=True)
class Schedule:
    """The arguments of `apply` that have these names."""

    dense_steps: int | float | None = None
    dense_layers: int = 1

    @classmethod
    def checked(cls, dense_steps: object, dense_layers: object) -> Schedule:
        return cls(_checked_steps(dense_steps), scalars.reach(dense_layers, "dense_layers"))

    def check_without_step_count(self) -> None:
        """Raises if the schedule cannot be followed on a host that does not tell the number of steps."""
        if isinstance(self.dense_steps, float):
            raise ValueError(
                f"dense_steps is the share {self.dense_steps}, but a model on its own does not tell the number of "
                "steps: give a whole number of steps, or apply to the pipeline"
            )

    def dense_reason(self, position: Position, layer: int) -> str | None:
        if self._is_early(position):
            return EARLY_STEP
        return FIRST_LAYER if layer < self.dense_layers else None

    def _is_early(self, position: Position) -> bool:
        if isinstance(self.dense_steps, int):
            return position.step < self.dense_steps
        if position.steps is None:
            self.check_without_step_count()
            return position.timestep > EARLY_TIMESTEP
        share = DEFAULT_DENSE_SHARE if self.dense_steps is None else self.dense_steps
        return position.step < math.ceil(round(share * position.steps, 4))  # 0.14 * 50 is just over 7


def _checked_steps(dense_steps: object) -> int | float | None:
    if dense_steps is None:
        return None
    if isinstance(dense_steps, numbers.Integral) or not isinstance(dense_steps, numbers.Real):
        return scalars.reach(dense_steps, "dense_steps", ", or a share below 1")
    share = float(dense_steps)
    if not 0 <= share < 1:  # 1.0 could mean one step or all of them.
        raise ValueError(f"dense_steps is {share}, expected an integer, or a share from 0 to below 1")
    return share or 0
