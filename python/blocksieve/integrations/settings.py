"""The arguments of `apply`, checked."""

from __future__ import annotations

from dataclasses import dataclass

from blocksieve._arguments import scalars
from blocksieve._arguments.defaults import DEFAULT_DENSITY
from blocksieve._arguments.options import checked_options
from blocksieve._arguments.video import checked_share
from blocksieve.integrations.schedule import Schedule


@dataclass(frozen=True)
class Settings:
    density: float
    schedule: Schedule
    precision: str

    @classmethod
    def checked(
        cls,
        density: float = DEFAULT_DENSITY,
        dense_steps: float | None = None,
        dense_layers: int = 1,
        precision: str = "full",
    ) -> Settings:
        checked_options(None, False, None, None, precision)
        density = checked_share(scalars.real(density, "density"), "density")
        return cls(density, Schedule.checked(dense_steps, dense_layers), precision)
