"""What happens in the forward passes of one model. None of it is traced."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor, nn

from blocksieve.arrays.torch_private import function_modes_disabled, is_in_backward_pass
from blocksieve.integrations.controller import Controller
from blocksieve.integrations.interception.attending import Masks, prepared
from blocksieve.integrations.interception.entry import Entry
from blocksieve.integrations.interception.layers import missed_among, parts_of
from blocksieve.integrations.interception.operators import Pass
from blocksieve.integrations.interception.request import Request
from blocksieve.integrations.interception.scope import Scope, thread
from blocksieve.integrations.interception.video_keys import VideoKeys
from blocksieve.integrations.interception.wrapping import Wrappers
from blocksieve.integrations.rows import row_of
from blocksieve.integrations.steps.caller import arguments_of_caller
from blocksieve.integrations.steps.timesteps import Progress


class SparseModel:
    """The model is sparse while `wrappers` are on, and its host's functions are redirected."""

    def __init__(
        self, module: nn.Module, controller: Controller, progress: Callable[[], Progress], name: str = ""
    ) -> None:
        self.controller = controller
        self._module, self._progress, self._name = module, progress, name
        row, parts = row_of(module), parts_of(module)
        entry = self._entry = Entry(self, module, row, controller.settings.min_tokens)
        self._is_bypassed = row.is_bypassed
        controller.verdict.in_chunks |= row.in_chunks
        places = {layer: place for place, layer in enumerate(dict.fromkeys(part.layer for part in parts))}
        scopes = {layer: Scope(None if layer is None else entry, place) for layer, place in places.items()}
        self.wrappers = Wrappers(module, {part.module: scopes[part.layer] for part in parts}, entry)
        branch = {} if row.branch is None else row.branch(module)
        self._branch_layers = {place: branch[layer] for layer, place in places.items() if layer in branch}
        self._layers: dict[int, int] = {}  # by place, in the order of their first long call
        self._places, self._passes = places, 0
        self._video = VideoKeys()
        self._differentiated: dict[int, tuple[VideoKeys, str | None]] = {}  # by the number of keys
        self._masks = Masks()
        self._is_announced = self._has_been_called = self._has_gradients = False
        self._last_layer: int | None = None

    def begin(self, forward_pass: Pass) -> None:
        """The hook and the wrappers all announce a pass, since each can be bypassed. The first counts."""
        if self._is_announced and not forward_pass.by_hook:
            return
        self._is_announced = self._has_been_called = True
        self._video = VideoKeys(forward_pass.video_edges, forward_pass.video_indices)
        self._begin(forward_pass.timestep, forward_pass.has_gradients)

    def attend(self, place: int, request: Request, dense: Callable[[], Any], in_graph: bool) -> Any:
        keys = request.tokens()[1]
        if self._has_been_called and keys < self._plan_for(keys)[0].least_keys():  # as in a prompt's refiner
            return _outside_scope(dense)
        layer, settings = self._enter_layer(place), self.controller.settings
        engine, read = functools.partial(self.controller.sparse, layer), functools.partial(self._masks.hiding, in_graph)
        video, step_reason = self._plan_for(keys)
        reason = step_reason or settings.schedule.layer_reason(layer)
        sparse = reason or prepared(request, video.exact, read, settings)
        if not isinstance(sparse, str):
            return request.result(sparse(engine))
        with self.controller.dense(layer, sparse, request.q.device):
            return _outside_scope(dense)

    def note_dense_call(self, place: int, reason: str) -> None:
        """Of a call that a compiled graph makes by itself, and whose time is therefore unknown."""
        layer = self._enter_layer(place)
        with self.controller.dense(layer, self.controller.dense_reason(layer) or reason, torch.device("meta")):
            pass

    def note_short_call(self, queries: int, keys: int) -> None:
        self._is_announced = False
        self.controller.verdict.note_short_call(queries, keys)

    def _begin(self, timestep: Tensor | None, has_gradients: bool, timestep_of_caller: object = None) -> None:
        self.wrappers.mend()
        self._masks.forget()
        self._passes += 1
        if self._passes == 3:  # One pass may skip layers for guidance, or be interrupted.
            served = {layer for layer, place in self._places.items() if place in self._layers}
            self.controller.verdict.note_missed(list(missed_among(self._module, served)))
        told, module = self._progress(), self._module
        self._has_gradients = has_gradients
        is_training = has_gradients and _has_trained_parameter(module)
        is_training |= module.training and self.controller.is_training  # such as a reference pass, with no gradient
        known = next((it for it in (timestep, told.timestep) if it is not None), timestep_of_caller)
        self.controller.begin_forward(known, told, model=self._name, is_training=is_training)

    def _enter_layer(self, place: int) -> int:
        self._is_announced = False
        if place in self._branch_layers:
            return self._branch_layers[place]
        layer = self._layers.setdefault(place, len(self._layers))
        # Some pipelines call the blocks themselves, and never the model. A pass then starts with the first layer.
        if not self._has_been_called and not is_in_backward_pass():
            if layer == 0 and (self._last_layer != 0 or len(self._layers) == 1):
                self._begin_unannounced()
            self._last_layer = layer
        return layer

    def _begin_unannounced(self) -> None:
        arguments = arguments_of_caller(self._module)
        if self._is_bypassed:  # Other rows would misread a function that is not the model's forward.
            self._video = VideoKeys(*self._entry.read(self._module, arguments)[1:])
        self._begin(None, torch.is_grad_enabled(), arguments.get("timestep"))

    def _plan_for(self, keys: int) -> tuple[VideoKeys, str | None]:
        """The video, and why the step is dense. Checkpointing may repeat a call after other passes have run."""
        plan = self._video, self.controller.step_reason
        if is_in_backward_pass():
            return self._differentiated.get(keys, plan)
        if self._has_gradients:
            self._differentiated[keys] = plan
        return plan


def _has_trained_parameter(module: nn.Module) -> bool:
    with function_modes_disabled():  # The scope's mode would be called for each parameter.
        return any(it.requires_grad for it in module.parameters())


def _outside_scope(call: Callable[[], Any]) -> Any:
    """A compiled block may run within the scope of its model, which would catch the call again further down."""
    scope, thread.scope = thread.scope, None
    try:
        return call()
    finally:
        thread.scope = scope
