"""apply: makes the self-attention of a video model sparse, in whichever host it runs."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING

from blocksieve._arguments.defaults import DEFAULT_DENSITY
from blocksieve.arrays import type_text
from blocksieve.integrations import diffusers, original
from blocksieve.integrations.settings import Settings

if TYPE_CHECKING:
    from blocksieve.integrations.controller import Controller
    from blocksieve.integrations.report import Report

# controller.py says what a host must do. The original repositories come first, because their classes derive from those
# of diffusers.
_HOSTS = original, diffusers


class Handle:
    """What `apply` returns. Dropping it changes nothing. As a context manager it calls `remove` at the end."""

    def __init__(self, controller: Controller) -> None:
        """Private."""
        self._controller = controller

    def report(self) -> Report:
        """The self-attention calls of the latest video, also after `remove`. Waits for the GPU."""
        return self._controller.report()

    def save_call(self, path: str | os.PathLike[str], *, step: int, layer: int) -> None:
        """Has the next sparse call at this step and layer write its q, k and v for `blocksieve run`.

        Call it before the video. `path` ends in .safetensors. If no such call comes, or writing fails, it warns.
        """
        self._controller.save_call(path, step, layer)

    def remove(self) -> None:
        """Restores the model. A second call does nothing, nor does one after a later `apply` to the same model."""
        self._controller.remove()

    def __enter__(self) -> Handle:
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()


def apply(
    pipe_or_model: object,
    density: float = DEFAULT_DENSITY,
    *,
    dense_steps: float | None = None,
    dense_layers: int = 1,
    precision: str = "full",
    measure_error: bool | str = True,
) -> Handle:
    """Sends the self-attention of Wan or HunyuanVideo through `video_attention`, in place of any earlier `apply`.

    Args:
        pipe_or_model: a pipeline or a transformer, from diffusers or from the model's original repository.
        density: in (0, 1], the share of the video's blocks to keep, at any length. A prompt's tokens come on top.
        dense_steps: how many of each video's first steps keep the host's attention: an integer, or a share below 1,
            rounded up. By default 0.2; or, where no pipeline tells their number, those with a timestep above 950.
        dense_layers: how many of the first layers keep the host's attention in every step.
        precision: as in `video_attention`.
        measure_error: whether the report gives the error of as many calls as fit into 3% of the sparse calls' time.
            "all" measures every call, whatever that costs.
    """
    settings = Settings.checked(density, dense_steps, dense_layers, precision, measure_error)
    if hasattr(pipe_or_model, "__dict__"):
        for host in _HOSTS:
            if host.recognises(pipe_or_model):
                from blocksieve.integrations.controller import Controller

                controller = Controller(settings)
                controller.install(partial(host.install, pipe_or_model))
                return Handle(controller)
    raise TypeError(
        f"pipe_or_model is {type_text(type(pipe_or_model))}, expected a pipeline or a transformer of Wan2.1, Wan2.2 "
        "or HunyuanVideo, from diffusers or from the original repository"
    )
