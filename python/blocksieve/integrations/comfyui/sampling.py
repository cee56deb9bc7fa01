"""Follows a sampler: decides which steps are sparse, and says afterwards what was."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any, Callable, NamedTuple

from torch import Tensor

from blocksieve._arguments import scalars
from blocksieve.integrations.comfyui.layout import layout_of
from blocksieve.integrations.comfyui.override import ForwardPass
from blocksieve.integrations.controller import Controller
from blocksieve.integrations.report import Call, sums_of, worst_of
from blocksieve.integrations.report.table import error_sentences
from blocksieve.integrations.schedule import EARLY_STEP
from blocksieve.integrations.settings import Settings

_ROUNDING = 1 + 1e-6  # Sigmas are float32, and a step often lies just on an end of the range.
_logger = logging.getLogger("blocksieve")


class StepRange(NamedTuple):
    """Points of the whole denoising. Unlike a step's number, they mean the same when two samplers share the work."""

    start_percent: float
    end_percent: float

    @classmethod
    def checked(cls, start_percent: float, end_percent: float) -> StepRange:
        start, end = scalars.real(start_percent, "start_percent"), scalars.real(end_percent, "end_percent")
        if not 0 <= start < end <= 1:
            raise ValueError(
                f"start_percent is {start} and end_percent is {end}, expected 0 <= start_percent < end_percent <= 1"
            )
        return cls(start, end)

    def dense_reason(self, sigma: float, percent_to_sigma: Callable[[float], float]) -> str | None:
        if self.start_percent > 0 and sigma > percent_to_sigma(self.start_percent) * _ROUNDING:
            return EARLY_STEP
        if self.end_percent < 1 and sigma <= percent_to_sigma(self.end_percent) * _ROUNDING:
            return "late step"
        return None


class Sampling:
    """The wrappers of one node.

    The override is put in at each call of the model, and not into the model's options, where a later node would
    overwrite it. The shift of the sigmas is also read then. So the order of the nodes does not matter.
    """

    def __init__(self, settings: Settings, steps: StepRange) -> None:
        self.controller = Controller(settings)
        self._steps = steps

    def around_sampler(self, sample: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.controller = Controller(self.controller.settings)
        result = sample(*args, **kwargs)
        _log(self.controller.report().calls)
        return result

    def around_model(
        self,
        apply_model: Any,
        x: Tensor,
        t: Tensor,
        c_concat: Tensor | None,
        c_crossattn: Tensor,
        control: object,
        transformer_options: dict[str, Any],
        **conditions: Any,
    ) -> Any:
        model, sigma = apply_model.class_obj, float(t.max())
        is_first = self.controller.position is None
        # Some samplers go back to a higher sigma, which is no new video. So the step never falls.
        reached = int((transformer_options.get("sample_sigmas", t[:0])[1:] * _ROUNDING >= sigma).sum())
        step = max(reached, 0 if self.controller.position is None else self.controller.position.step)
        self.controller.begin_forward(1000 * sigma, step=step)
        forward_pass = ForwardPass(
            self.controller,
            layout_of(model.diffusion_model, x, c_crossattn, conditions),
            self._steps.dense_reason(sigma, model.model_sampling.percent_to_sigma),
        )
        options = forward_pass.added_to(transformer_options)
        out = apply_model(x, t, c_concat, c_crossattn, control, options, **conditions)
        if is_first and forward_pass.self_attention_calls == 0:  # A step cache may skip any pass but the first.
            raise RuntimeError(
                "the model's self-attention did not reach Blocksieve: either this ComfyUI has no attention override "
                "for this model, and needs an update, or another node has replaced the model's attention"
            )
        return out


def _log(calls: Sequence[Call]) -> None:
    sums = sums_of(calls)
    message = f"Blocksieve: {sums['sparse_calls']} of {len(calls)} self-attention calls were sparse"
    if sums["sparse_calls"]:
        message += f", at a mean density of {sums['sparse_density']:.2f}"
    if sums["dense_calls"]:
        message += ". Dense: " + ", ".join(f"{count} ({reason})" for reason, count in sums["dense_reasons"].items())
    if worst := worst_of(calls):
        message += ". " + " ".join(error_sentences(sums, worst))
    _logger.log(logging.INFO if sums["sparse_calls"] else logging.WARNING, message)
