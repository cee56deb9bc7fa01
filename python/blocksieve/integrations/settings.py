"""The arguments of `apply`, checked."""

from __future__ import annotations

from dataclasses import dataclass

from blocksieve import _arguments
from blocksieve._options import checked_options
from blocksieve._select import DEFAULT_DENSITY
from blocksieve._video_options import checked_share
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
        density = checked_share(_arguments.real(density, "density"), "density")
        return cls(density, Schedule.checked(dense_steps, dense_layers), precision)
