"""Reads the step from a pipeline, where it is the pipeline that calls the model."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from blocksieve.integrations.controller import Controller


class Steps:
    """Shared by a pipeline's experts. With no pipeline it leaves the step to the controller."""

    def __init__(self, pipeline: Any, controller: Controller) -> None:
        self._pipeline = pipeline
        self._controller = controller
        self._timesteps: Tensor | None = None  # A scheduler makes a new tensor for each video.

    @property
    def has_count(self) -> bool:
        return all(hasattr(type(self._pipeline), name) for name in ("current_timestep", "num_timesteps"))

    def begin_forward(self, timestep: Tensor, model: str) -> None:
        timestep = timestep.detach().max().cpu()
        timesteps = step = steps = None
        if self._is_at(timestep):
            scheduler, steps = self._pipeline.scheduler, self._pipeline.num_timesteps
            timesteps = scheduler.timesteps
            if hasattr(scheduler, "step_index"):  # Video-to-video runs only the last of the scheduler's steps.
                step = 0 if scheduler.step_index is None else max(scheduler.step_index - len(timesteps) + steps, 0)
        new_video, self._timesteps = timesteps is not self._timesteps, timesteps
        self._controller.begin_forward(timestep, step=step, steps=steps, new_video=new_video, model=model)

    def _is_at(self, timestep: Tensor) -> bool:
        """The model may also be called directly or by another pipeline, and an interrupted one keeps its timestep."""
        current = getattr(self._pipeline, "current_timestep", None) if self.has_count else None
        return current is not None and bool(torch.as_tensor(current).to(timestep) == timestep)
