"""The arguments of `apply`, checked."""

from __future__ import annotations

from dataclasses import dataclass

from blocksieve._arguments import scalars
from blocksieve._arguments.defaults import DEFAULT_DENSITY
from blocksieve._arguments.options import checked_options
from blocksieve._arguments.video import checked_share
from blocksieve.integrations.schedule import Schedule

EVERY_CALL = "all"


@dataclass(frozen=True)
class Settings:
    density: float
    schedule: Schedule
    precision: str
    measure_error: bool | str = True

    @classmethod
    def checked(
        cls,
        density: float = DEFAULT_DENSITY,
        dense_steps: float | None = None,
        dense_layers: int = 1,
        precision: str = "full",
        measure_error: bool | str = True,
    ) -> Settings:
        checked_options(None, False, None, None, precision)
        density = checked_share(scalars.real(density, "density"), "density")
        return cls(density, Schedule.checked(dense_steps, dense_layers), precision, _checked_measuring(measure_error))


def _checked_measuring(value: object) -> bool | str:
    if not isinstance(value, str):
        return scalars.flag(value, "measure_error")
    if value != EVERY_CALL:
        raise ValueError(f"measure_error is {value!r}, expected True, False or {EVERY_CALL!r}")
    return value
