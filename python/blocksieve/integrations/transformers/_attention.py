"""The function that every attention layer of a model calls."""

from __future__ import annotations

import warnings
from typing import Any

import torch
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from blocksieve.integrations.recording import Log, Record, Stopwatch
from blocksieve.integrations.report import Call
from blocksieve.integrations.transformers import _prefill
from blocksieve.integrations.transformers._masks import Plan, is_long

# Keywords by which a model changes what attention computes. Most implementations pass over those they do not know.
_REFUSED = {
    "softcap": "a cap on the scores",
    "s_aux": "attention sinks",
    "sinks": "attention sinks",
    "position_bias": "a bias on the scores",
    "indices": "the model's own choice of keys",
    "block_indices": "the model's own choice of keys",
    "output_attentions": "returning the attention weights",
}
_ALL = slice(None)


class Attention:
    """What `register` returns."""

    def __init__(self, settings: _prefill.Settings) -> None:
        """Private."""
        self._settings = settings
        self._log = Log()
        self._latest: Record | None = None

    def take_calls(self) -> tuple[Call, ...]:
        """The calls on long prompts since `register` or the last `take_calls`, in order. Waits for the GPU."""
        log, self._log, self._latest = self._log, Log(), None
        return log.read()

    def _forward(
        self,
        module: torch.nn.Module,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attention_mask: Plan | torch.Tensor | None,
        **keywords: Any,
    ) -> tuple[torch.Tensor, None]:
        plan = attention_mask
        if not isinstance(plan, Plan):
            plan = _plan_of_foreign_mask(plan, module, query, key, keywords)
        _refuse_what_would_be_lost(module, plan, keywords)
        if plan.runs is None and not is_long(query.shape[2], key.shape[2], self._settings.min_tokens):
            return _sdpa(module, query, key, value, plan, keywords), None
        return self._prefill(module, query, key, value, plan, keywords), None

    @torch.compiler.disable  # type: ignore[untyped-decorator]  # Each padding would be compiled anew.
    def _prefill(
        self,
        module: torch.nn.Module,
        q: torch.Tensor,
        k: torch.Tensor,
        v: torch.Tensor,
        plan: Plan,
        keywords: dict[str, Any],
    ) -> torch.Tensor:
        stopwatch = Stopwatch(q.device)
        if plan.runs is None:
            warnings.warn(f"blocksieve leaves {type(module).__name__} dense: {plan.obstacle}", stacklevel=1)
            outcome = _prefill.Outcome(_sdpa(module, q, k, v, plan, keywords), None, plan.obstacle)
        else:
            scale, dropout = keywords.get("scaling"), keywords.get("dropout", 0.0)
            outcome = _prefill.attend(q, k, v, plan.runs, self._settings, scale, dropout)
        stopwatch.stop()
        layer = getattr(module, "layer_idx", None) or 0
        step = 0 if self._latest is None else self._latest.step + (layer <= self._latest.layer)
        self._latest = Record(step, layer, "", outcome.dense_reason, outcome.pairs, stopwatch)
        self._log.add(self._latest)
        return outcome.out


def _plan_of_foreign_mask(
    mask: torch.Tensor | None, module: torch.nn.Module, q: torch.Tensor, k: torch.Tensor, keywords: dict[str, Any]
) -> Plan:
    if mask is not None:
        if not isinstance(mask, torch.Tensor):
            raise TypeError(f"attention_mask is a {type(mask).__name__}, expected a tensor or None")
        return Plan(sdpa_mask=mask, obstacle="it has a custom mask")
    causal = keywords.get("is_causal")
    if not (getattr(module, "is_causal", True) if causal is None else causal) or q.shape[2] != k.shape[2]:
        return Plan(obstacle="it is not causal self-attention")
    return Plan(runs=(_prefill.Run(_ALL, _ALL, _ALL, keywords.get("sliding_window")),))


def _refuse_what_would_be_lost(module: torch.nn.Module, plan: Plan, keywords: dict[str, Any]) -> None:
    for keyword, feature in _REFUSED.items():
        if keywords.get(keyword) is not None and keywords[keyword] is not False:
            raise ValueError(
                f'{type(module).__name__} asks for {feature} ({keyword}), which attn_implementation="blocksieve" does '
                'not support: it computes plain softmax attention, with masks and windows. Use "eager"'
            )
    starts = keywords.get("cu_seq_lens_q")
    if starts is not None and len(starts) > 2 and not plan.separates_sequences:
        raise ValueError(
            'attn_implementation="blocksieve" does not read cu_seq_lens_q. For packed sequences, pass position_ids '
            "that start again with each, no attention_mask, and use_cache=False. Continuous batching is not supported"
        )


def _sdpa(
    module: torch.nn.Module, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, plan: Plan, keywords: dict[str, Any]
) -> torch.Tensor:
    mask = None if plan.sdpa_mask is None else plan.sdpa_mask.to(q.device)
    return sdpa_attention_forward(module, q, k, v, mask, **keywords)[0]
