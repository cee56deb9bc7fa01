"""Requests to save a call: each ends in a file, or in a warning that says why not."""

from __future__ import annotations

import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Callable

from blocksieve._arguments import scalars
from blocksieve.arrays import kind_of
from blocksieve.integrations.saving import call_file
from blocksieve.integrations.schedule import Position
from blocksieve.integrations.settings import Settings
from blocksieve.integrations.sparse_call import SparseCall


@dataclass(eq=False)
class _Request:
    path: Path
    step: int
    layer: int
    is_awaited: bool = False  # whether a video has run, at its step or before, since it was made

    def warn(self, cause: str) -> None:
        message = f"blocksieve has not saved step {self.step}, layer {self.layer} to {self.path}: {cause}"
        warnings.warn(message, stacklevel=2)


class Saver:
    """Once the model runs it only warns: an error would cost the video, and leave other processes waiting."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._requests: list[_Request] = []

    def request(self, path: str | os.PathLike[str], step: int, layer: int) -> None:
        step, layer = scalars.reach(step, "step"), scalars.reach(layer, "layer")
        self._requests.append(_Request(call_file.checked_path(path), step, layer))

    def begin_forward(self, position: Position, new_video: bool) -> None:
        for request in self._take(lambda it: it.is_awaited and (new_video or it.step < position.step)):
            request.warn("the model made no such call (steps and layers count from 0, and a step cache skips some)")
        for request in self._take(lambda it: position.steps is not None and it.step >= position.steps):
            request.warn(f"the video has {position.steps} steps, which count from 0")
        for request in self._requests:
            request.is_awaited = request.step >= position.step

    def dense_call(self, step: int, layer: int, reason: str) -> None:
        for request in self._take(lambda it: (it.step, it.layer) == (step, layer)):
            request.warn(f"that call was dense ({reason}), and only a sparse one can be saved")

    def sparse_call(self, step: int, layer: int, model: str, call: SparseCall) -> None:
        for request in self._take(lambda it: (it.step, it.layer) == (step, layer)):
            if kind_of(call.q, "q").is_capturing(call.q):
                request.warn("that call was captured in a CUDA graph")
                continue
            try:
                description = f"step {step}, layer {layer}" + f" of {model}" * bool(model)
                call_file.write(request.path, call, self._settings, description)
            except ValueError as error:
                request.warn(str(error))

    def remind(self) -> None:
        for request in self._requests:
            request.warn("no such call has come since save_call")

    def close(self) -> None:
        for request in self._take(lambda it: True):
            request.warn("no such call came between save_call and remove")

    def _take(self, is_due: Callable[[_Request], bool]) -> list[_Request]:
        due = list(filter(is_due, self._requests))
        self._requests = [request for request in self._requests if request not in due]
        return due
