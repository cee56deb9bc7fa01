"""What `apply` gives a host: the schedule, the attention, the log, and a list of changes to undo.

A host is a module with two functions.

`recognises(target) -> bool` says whether the target is this host's. It imports no host and changes nothing.

`install(target, controller) -> None` raises TypeError or ValueError, saying what is supported, or else:

1. calls `controller.claim(*models)` once, before it looks at anything that an earlier `apply` may have changed;
2. makes each change by `controller.set_attribute`, or gives its inverse to `controller.on_remove`. If `install`
   raises, they are undone, and an earlier `apply` is put back;
3. arranges that each forward pass of a model first calls `controller.begin_forward`;
4. arranges that each self-attention over the video does this, and leaves cross-attention alone:

       reason = controller.dense_reason(layer) or a_reason_of_the_host
       if reason is None:
           return controller.sparse(layer, q, k, v, grid, key_lengths=lengths)
       with controller.dense(layer, reason, q.device):
           return the_attention_that_the_host_was_using(...)

None of this may be traced by torch.compile, which would compile anew for each step and layer. A host calls it under
`torch.compiler.disable`, or from an operator.

A host that does not go through `apply` makes a `Controller(Settings.checked(...))`, and needs only 3 and 4.
"""

from __future__ import annotations

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Callable, NoReturn

import torch
from torch import Tensor

from blocksieve._api.video import video_attention
from blocksieve._api.video_choice import chosen_pairs
from blocksieve.arrays import may_autocast
from blocksieve.integrations.measuring import Meter
from blocksieve.integrations.recording import Log, Record, Stopwatch
from blocksieve.integrations.report import Report
from blocksieve.integrations.saving import Saver
from blocksieve.integrations.schedule import Position, next_position
from blocksieve.integrations.settings import Settings
from blocksieve.integrations.sparse_call import SparseCall

UNKNOWN_STEP = "blocksieve does not know the step: call model(...), not its forward or one of its layers"
_CLAIM = "_blocksieve_claim"
_ABSENT = object()


class _Claim:
    """Marks a model as a controller's."""

    def __init__(self, owner: Controller) -> None:
        self.owner = owner

    def __reduce__(self) -> NoReturn:
        # The copy's changes could be neither reported nor undone.
        raise TypeError("a model cannot be copied or pickled while blocksieve is applied: first call handle.remove()")


class Controller:
    """One for each `apply`. Both experts of a pipeline share it, so the steps count on from one to the other."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.position: Position | None = None
        self._model_name = ""
        self._log, self._meter, self._saver = Log(), Meter(settings), Saver(settings)
        self._changes = ExitStack()
        self._models: tuple[object, ...] = ()
        self._installer: Callable[[Controller], None] | None = None
        self._displaced: list[tuple[Controller, Callable[[Controller], None]]] = []

    def install(self, installer: Callable[[Controller], None]) -> None:
        """For `apply`: runs a host's `install`, wholly or not at all."""
        try:
            installer(self)
            self._installer = installer
        except BaseException:
            self.remove()
            for earlier, its_installer in self._displaced:
                earlier.install(its_installer)
            raise
        finally:
            self._displaced.clear()

    def claim(self, *models: object) -> None:
        """Takes the models over, and removes any earlier `apply` from them."""
        owners = {vars(model)[_CLAIM].owner for model in models if _CLAIM in vars(model)}
        if any(id(model) not in map(id, models) for owner in owners for model in owner._models):
            raise ValueError(
                "blocksieve is already applied to this model together with another, which would be left dense: "
                "apply to the pipeline again, or first call remove() on the earlier handle"
            )
        for owner in owners:
            self._displaced.append((owner, owner._installer))
            owner.remove()
        self._models = models
        for model in models:
            self.set_attribute(model, _CLAIM, _Claim(self))

    def set_attribute(self, owner: object, name: str, value: object) -> None:
        """Until `remove`. An attribute that the owner had only from its class is then deleted again."""
        before = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self.on_remove(lambda: delattr(owner, name) if before is _ABSENT else setattr(owner, name, before))

    def on_remove(self, undo: Callable[[], object]) -> None:
        """`remove` calls these once, the last first."""
        self._changes.callback(undo)

    def remove(self) -> None:
        self._models, self._installer = (), None
        self._changes.close()
        self._saver.close()

    def save_call(self, path: str | os.PathLike[str], step: int, layer: int) -> None:
        """For `Handle.save_call`."""
        if self._installer is None:
            raise ValueError("this handle was removed or replaced, and sees no calls: use that of a new apply")
        self._saver.request(path, step, layer)

    def begin_forward(
        self,
        timestep: Tensor | float,
        *,
        step: int | None = None,
        steps: int | None = None,
        new_video: bool = False,
        model: str = "",
    ) -> None:
        """Says where the calls that follow stand.

        Args:
            timestep: from 1000 down to 0. Of a tensor the largest counts, since conditioning frames have 0. Reading
                one on a GPU waits for it.
            step, steps: the step, from 0, and their number, if the host knows. Otherwise the step is derived from the
                timesteps seen: see `next_position`.
            new_video: true if the host knows that this pass is a video's first.
            model: the name in the report, where a pipeline has several.
        """
        value = float(timestep.detach().max() if isinstance(timestep, Tensor) else timestep)
        if math.isnan(value):
            raise ValueError("timestep is nan, expected a number")
        position = next_position(self.position, value, step, steps, new_video)
        if position.steps is None:
            self.settings.schedule.check_without_step_count()
        new_video = self.position is not None and position.video != self.position.video
        if new_video:
            self._log, self._meter = Log(), Meter(self.settings)
        self.position, self._model_name = position, model
        self._saver.begin_forward(position, new_video)

    def dense_reason(self, layer: int) -> str | None:
        """Why the schedule keeps this layer dense in this step, or None if it is sparse. Layers count from 0."""
        return self.settings.schedule.dense_reason(self._current(), layer)

    @contextmanager
    def dense(self, layer: int, reason: str, device: torch.device) -> Iterator[None]:
        """Records its block as a dense call. The reason is a few words for the report."""
        step, stopwatch = self._current().step, Stopwatch(device)
        yield
        stopwatch.stop()
        self._log.add(Record(step, layer, self._model_name, reason, None, stopwatch))
        self._saver.dense_call(step, layer, reason)

    def sparse(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        grid: Sequence[int],
        *,
        grid_start: int = 0,
        key_lengths: Tensor | Sequence[int] | None = None,
        scale: float | None = None,
    ) -> Tensor:
        """`video_attention` with the settings, recorded. q, k, v and the result are [batch, heads, tokens, dim]."""
        with self.sparse_block(layer, q.device) as attend:
            return attend(q, k, v, grid, grid_start=grid_start, key_lengths=key_lengths, scale=scale)

    @contextmanager
    def sparse_block(self, layer: int, device: torch.device) -> Iterator[Callable[..., Tensor]]:
        """`sparse` for a host with more to time, such as an exchange. Gives a `video_attention` to be called once.

        The call is measured and saved after the block, outside its time, so the block must not write to its tensors.
        """
        step, stopwatch, calls = self._current().step, Stopwatch(device), []
        density, precision = self.settings.density, self.settings.precision

        def attend(q: Tensor, k: Tensor, v: Tensor, grid: Sequence[int], **options: Any) -> Any:
            if may_autocast(q):  # Otherwise measuring would cast all of k and v a second time.
                from blocksieve._torch_ops import checked_autocast

                q, k, v = map(checked_autocast, (q, k, v), "qkv")
            out, choice = video_attention(q, k, v, grid, density, precision=precision, return_choice=True, **options)
            calls.append(SparseCall(q, k, v, options.get("scale"), out, choice))
            return out

        yield attend
        call = calls.pop()
        pairs = chosen_pairs(call.choice)
        stopwatch.stop()
        self._log.add(Record(step, layer, self._model_name, None, pairs, stopwatch, self._meter.measure(layer, call)))
        self._saver.sparse_call(step, layer, self._model_name, call)

    def report(self) -> Report:
        self._saver.remind()
        videos = 0 if self.position is None else self.position.video + 1
        return Report(self._log.read(), videos, self._log.forgotten)

    def _current(self) -> Position:
        if self.position is None:
            raise RuntimeError(UNKNOWN_STEP)
        return self.position
